"""Decoding a turn of episodes: its prompts come from a `Memory`, and its completions go back there."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tunery.core.types import Ids
from tunery.models.batch import Indices
from tunery.sampling.cache import Cache
from tunery.sampling.generator import Request
from tunery.sampling.memory import Memory
from tunery.sampling.tree_decoder import TreeDecoder


class ResumingDecoder(TreeDecoder):
    def __init__(self, memory: Memory, prompts: Sequence[Ids], owners: Indices, episodes: Indices) -> None:
        """`episodes[row]` is the row's episode."""
        self.memory = memory
        asking = [episodes[owners == prompt].tolist() for prompt in range(len(prompts))]
        self._pasts, self._hidden = memory.read(prompts, asking)
        super().__init__(memory.network, prompts, owners)

    def _prefill(self, prompts: Sequence[Ids], part: slice) -> Tensor:
        if not part.start:  # nothing is computed, so all are copied at once
            places = self._tensor(np.stack([np.resize(past.places, self.longest) for past in self._pasts]))
            for pools in self.memory.pools:
                self.shared.append([pool[places].transpose(1, 2).contiguous() for pool in pools])
                self.own.append([x.new_empty(len(self.owners), x.shape[1], 0, x.shape[2]) for x in pools])
            states = zip(*(past.states for past in self._pasts), strict=True)
            self.states.buffers = [torch.stack(each) for each in states]
        return self._hidden[part]

    def remember(self, row: int, request: Request, answer: Ids) -> None:
        """The row has just drawn the last token of `answer`, and so has not read that one."""
        added = ([x[row, :, : self.steps].transpose(0, 1) for x in own] for own in self.own)
        self.memory.extend(
            request.episode,
            request.prompt,
            answer[:-1],
            added,
            [buffer[row] for buffer in self.states.buffers],
        )


def recall(
    cache: Cache,
    memory: Memory,
    prompts: Sequence[Ids],
    episodes: Sequence[Sequence[int]],
    starts: Sequence[int],
    holders: Sequence[int],
) -> None:
    """`Cache.fill` for a turn. A row's first step reads its prompt's last token, which no state may hold."""
    pasts, _ = memory.read([prompt[:-1] if cache.network.mixers else prompt for prompt in prompts], episodes)
    sources = memory.tensor(np.concatenate([past.places for past in pasts]))
    targets = np.concatenate([at + np.arange(len(past.ids)) for at, past in zip(starts, pasts, strict=True)])
    cache.load(
        memory.layers, ([pool[sources] for pool in pools] for pools in memory.pools), memory.tensor(targets)
    )
    for call, states in enumerate(zip(*(past.states for past in pasts), strict=True)):
        cache.states.keep(call, memory.tensor(np.array(holders)), torch.stack(states))
