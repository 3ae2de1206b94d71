"""The KV cache and recurrent states of each episode, so that its next turn reads only what is new.

Each layer has one pool of places, and an episode's past is a list of them. Episodes that start alike share
places. A decoder copies a turn's prompt from the pool, and gives back what its completion added.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
import torch
from torch import Tensor, nn

from tunery.core.types import Ids
from tunery.models.attention import Attention, Rule, Scoring
from tunery.models.batch import Indices, round_up, shared_length
from tunery.models.networks.causal import CausalNetwork
from tunery.sampling.cache import token_bytes
from tunery.sampling.reading import Blocks, Continuing


@dataclass(frozen=True, eq=False)
class Past:
    ids: Ids
    places: Indices
    states: Sequence[Tensor] = ()
    """After its last token, for each convolution and scan."""

    def start_of(self, prompt: Ids) -> "Past":
        """As much as `prompt` can use, which leaves it a token to read. A state cannot be wound back."""
        length = shared_length(self.ids, prompt[:-1])
        if length == len(self.ids):
            return self
        return _NOTHING if self.states else Past(self.ids[:length], self.places[:length])


_NOTHING = Past(np.empty(0, np.int32), np.empty(0, np.int64))


class Memory:
    """Of one network, while its weights do not change. Beyond `budget` bytes it forgets, and reads again."""

    def __init__(self, network: CausalNetwork, budget: float) -> None:
        self.network, self._most = network, int(budget // token_bytes(network))
        self.pasts: dict[int, Past] = {}
        """By episode."""
        self.pools: list[list[Tensor]] = []
        """Keys and values, [places, key heads, dim], for each call that a pass makes."""
        self.layers: list[nn.Module] = []
        self._size, self._free = 0, _NOTHING.places

    def read(self, prompts: Sequence[Ids], episodes: Sequence[Sequence[int]]) -> tuple[list[Past], Tensor]:
        """Each sorted prompt becomes the past of its episodes. Also returns their last hidden states."""
        known = [
            max((self.pasts.get(e, _NOTHING).start_of(prompt) for e in own), key=lambda past: len(past.ids))
            for prompt, own in zip(prompts, episodes, strict=True)
        ]
        pasts: list[Past] = []
        hidden = []
        for part in self._passes(prompts, known):
            read, last = self._read(prompts[part], known[part], pasts[-1:], [*known, *pasts])
            pasts += read
            hidden.append(last)
        self.pasts |= {episode: past for past, own in zip(pasts, episodes, strict=True) for episode in own}
        return pasts, torch.cat(hidden)

    def extend(
        self, episode: int, prompt: Ids, ids: Ids, added: Iterable[Sequence[Tensor]], states: Sequence[Tensor]
    ) -> None:
        """Add the `ids` that a decoder read after `prompt`, with keys and values [tokens, key heads, dim]."""
        past = self.pasts.get(episode, _NOTHING)
        if not len(ids) or not np.array_equal(past.ids, prompt):
            return
        places = self._take(len(ids), [past])
        at = self.tensor(places)
        for pools, new in zip(self.pools, added, strict=True):
            for pool, values in zip(pools, new, strict=True):
                pool[at] = values
        kept = [state.clone() for state in states]
        self.pasts[episode] = Past(np.r_[past.ids, ids], np.r_[past.places, places], kept)

    def clear(self) -> None:
        self.pasts, self.pools, self.layers, self._size, self._free = {}, [], [], 0, _NOTHING.places

    def tensor(self, array: np.ndarray) -> Tensor:
        return self.network.device.put(torch.from_numpy(array))

    def _passes(self, prompts: Sequence[Ids], known: Sequence[Past]) -> Iterator[slice]:
        start = added = 0
        for index, (prompt, past) in enumerate(zip(prompts, known, strict=True)):
            shared = shared_length(prompts[index - 1], prompt) if index and not self.network.mixers else 0
            new = len(prompt) - max(len(past.ids), shared)
            if index > start and added + new > self.network.device.micro_batch_tokens:
                yield slice(start, index)
                start, added = index, 0
            added += new
        yield slice(start, len(prompts))

    def _read(
        self, prompts: Sequence[Ids], known: Sequence[Past], before: list[Past], held: list[Past]
    ) -> tuple[list[Past], Tensor]:
        """One pass, in which a prompt may also extend the one before it."""
        shared = [0] * len(prompts)
        if not self.network.mixers:
            earlier = [before[0].ids if before else _NOTHING.ids, *prompts[:-1]]
            shared = [shared_length(a, b[:-1]) for a, b in zip(earlier, prompts, strict=True)]
        starts = [max(length, len(past.ids)) for length, past in zip(shared, known, strict=True)]
        new = [prompt[start:] for prompt, start in zip(prompts, starts, strict=True)]
        ends = np.cumsum([len(ids) for ids in new])
        places, pasts = self._take(ends[-1], held), list(before)
        for prompt, past, start, own in zip(prompts, known, starts, np.split(places, ends[:-1]), strict=True):
            source = past if start == len(past.ids) else pasts[-1]
            pasts.append(Past(prompt, np.r_[source.places[:start], own]))
        pasts = pasts[len(before) :]

        walk = Continuing(self.network, new, [past.states for past in known]) if self.network.mixers else None
        blocks, calls = Blocks(self.network.device, [past.places for past in pasts], starts), count()
        at = self.tensor(places)

        def bind(rule: Rule) -> Attention:
            inner = blocks.bind(rule)

            def attend(
                layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
            ) -> Tensor:
                if (call := next(calls)) == len(self.pools):
                    self.pools.append([x.new_empty(self._size, *x.shape[1::2]) for x in (key, value)])
                    self.layers.append(layer)
                for pool, states in zip(self.pools[call], (key, value), strict=True):
                    pool[at] = states[0].transpose(0, 1)[: len(at)]
                return inner(query, self.pools[call][0], self.pools[call][1], scoring)

            return attend

        depths = np.concatenate([np.arange(start, len(p)) for start, p in zip(starts, prompts, strict=True)])
        rows = [np.pad(row, (0, blocks.length - len(row)), "edge") for row in (np.concatenate(new), depths)]
        ids, positions = self.tensor(np.array(rows, np.int64)[:, None])
        with torch.compiler.set_stance("force_eager"):
            hidden = self.network.body(ids, positions, bind, walk)[0, self.tensor(ends - 1)]
        if walk:
            pasts = [replace(past, states=[x[row] for x in walk.kept]) for row, past in enumerate(pasts)]
        return pasts, hidden

    def _take(self, wanted: int, held: Sequence[Past]) -> Indices:
        """Places that no past has. Those that are `held` are in use, so the pools grow if they must."""
        if len(self._free) < wanted:
            self._sweep(held)
        if len(self._free) < wanted and self._size - len(self._free) + wanted > self._most:
            # The newest go first, as the oldest are the next to be answered.
            self.pasts = dict(list(self.pasts.items())[: len(self.pasts) // 2])
            self._sweep(held)
        if (lacking := wanted - len(self._free)) > 0:
            more = round_up(max(lacking, min(self._size, self._most - self._size)), 256)
            for pools in self.pools:
                pools[:] = [torch.cat([pool, pool.new_empty(more, *pool.shape[1:])]) for pool in pools]
            self._free, self._size = np.r_[self._free, self._size + np.arange(more)], self._size + more
        taken, self._free = self._free[:wanted], self._free[wanted:]
        return taken

    def _sweep(self, held: Sequence[Past]) -> None:
        free = np.ones(self._size, bool)
        for past in (*self.pasts.values(), *held):
            free[past.places] = False
        self._free = np.flatnonzero(free)
