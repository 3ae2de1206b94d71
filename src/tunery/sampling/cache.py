"""A static KV cache, and attention that reads it with one call of a fused kernel.

Each layer has one buffer of places. A prompt lies in it once, for all its rows, and each slot has a stretch
for the tokens that its row adds. A query attends to the two apart, and the results are weighed together.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tunery.core.types import Ids
from tunery.models.attention import Attention, Rule, Scoring, Window, reach_of
from tunery.models.batch import Batch, example_of, shared_length
from tunery.models.kernels.compiling import of_any_size
from tunery.models.kernels.fused import KERNELS, Call
from tunery.models.kernels.varlen import VarlenLayout
from tunery.models.networks.network import Network
from tunery.sampling.states import States

RUN = 8
"""Up to this many neighbouring slots with one prompt read it together."""


def token_bytes(network: Network) -> int:
    """What one token's keys and values take, over all layers."""
    config = network.stock.config.get_text_config()
    width = 0
    for layer in config.per_layer_config if config.is_heterogeneous else [config]:  # as in Gemma 4
        heads = getattr(layer, "num_attention_heads", None) or 1
        dim = getattr(layer, "head_dim", None) or getattr(layer, "hidden_size", 1024) // heads  # BLT has none
        width = max(width, dim * (getattr(layer, "num_key_value_heads", None) or heads))
    return 2 * max(len(network.blocks), 1) * width * network.device.dtype.itemsize


def passes(network: Network, prompts: Sequence[Ids]) -> Iterator[slice]:
    """Runs of sorted prompts that add at most a micro-batch of tokens to their first one."""
    start = added = 0
    for index in range(1, len(prompts)):
        added += len(prompts[index]) - shared_length(prompts[index - 1], prompts[index])
        if added > network.device.micro_batch_tokens:
            yield slice(start, index)
            start, added = index, 0
    yield slice(start, len(prompts))


def prompt_batch(network: Network, prompts: Sequence[Ids], share: bool = True) -> Batch:
    return Batch([example_of(ids, len(ids)) for ids in prompts], network.device.put, share=share)


@dataclass(frozen=True)
class Places:
    """Where each slot's keys lie in this step. All are int32 [slots]."""

    prompt_starts: Tensor
    prompt_counts: Tensor
    own_starts: Tensor
    own_counts: Tensor
    """Before this step's token."""
    run_ends: Tensor
    """At a run's last slot, its end; at the others, its start."""
    shifts: Tensor
    """See `Network.shift`."""


class Cache:
    """The buffers are attributes of the layers, so that one compiled graph finds each layer's own."""

    def __init__(self, network: Network, kernel: str, size: int, holders: int) -> None:
        """`holders` are the slots and then the prompts, each with a state in the layers that carry one."""
        self.network, self.kernel, self.size = network, kernel, size
        self.states = States(network.backend.scan, holders)
        self._layers: list[Any] = []

    def close(self) -> None:
        for layer in self._layers:
            del layer.decoding_cache

    def fill(self, prompts: Sequence[Ids], starts: Sequence[int], holders: Sequence[int]) -> None:
        """Read these prompts as a prefix tree, and keep each one's keys from its start on."""
        for part in passes(self.network, prompts):
            with torch.compiler.set_stance("force_eager"):  # too seldom to repay a graph of its own
                self._fill(prompt_batch(self.network, prompts[part]), starts[part], holders[part])

    def load(self, layers: Sequence[nn.Module], kept: Iterable[Sequence[Tensor]], places: Tensor) -> None:
        """Put each layer's keys and values, [tokens, key heads, dim], in these places."""
        for layer, states in zip(layers, kept, strict=True):
            buffers = self._buffers(layer, *(x.transpose(0, 1)[None] for x in states))
            for buffer, values in zip(buffers, states, strict=True):
                buffer[places] = values

    def stretch(self, layers: Sequence[Any], places: slice) -> Iterator[list[Tensor]]:
        """The reverse of `load`."""
        return ([buffer[places] for buffer in layer.decoding_cache] for layer in layers)

    def seat(self, slots: Sequence[int], holders: Sequence[int]) -> None:
        """Start each of these slots from its prompt's state."""
        if self.states.buffers and slots:
            targets, sources = self.network.device.put(torch.tensor([slots, holders]))
            for buffer in self.states.buffers:
                buffer[targets] = buffer[sources]

    def _fill(self, batch: Batch, starts: Sequence[int], holders: Sequence[int]) -> None:
        layout = batch.layout = VarlenLayout.of(batch, self.kernel, causal=True, rounded=False)
        places = [branch.places for branch in batch.branches]
        sources = batch.tensor(np.concatenate(places))
        targets = batch.tensor(
            np.concatenate([at + np.arange(len(p)) for at, p in zip(starts, places, strict=True)])
        )

        def bind(rule: Rule) -> Attention:
            inner = layout.bind(rule)

            def attend(
                layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
            ) -> Tensor:
                for buffer, states in zip(self._buffers(layer, key, value), (key, value), strict=True):
                    buffer[targets] = states[0].transpose(0, 1)[sources]
                return inner(layer, query, key, value, scoring)

            return attend

        # A prompt's last token is read again, as its rows' first step.
        walk = self.states.reading(batch, [len(p) - 1 for p in places], batch.tensor(np.array(holders)))
        self.network.read(batch, bind, walk)

    def _buffers(self, layer: Any, *states: Tensor) -> list[Tensor]:
        if not hasattr(layer, "decoding_cache"):
            layer.decoding_cache = [of_any_size(x.new_zeros(self.size, *x.shape[1::2]), 0) for x in states]
            self._layers.append(layer)
        return layer.decoding_cache

    def step(self, tokens: Tensor, places: Places) -> Tensor:
        """[slots, hidden]: the state after each slot's next token."""

        def bind(rule: Rule) -> Attention:
            return _Attention(self.kernel, places, reach_of(rule, places.prompt_counts + places.own_counts))

        positions = (places.prompt_counts + places.own_counts + places.shifts).long()
        return self.network.body(tokens[None], positions[None], bind, self.states.stepping())[0]


class _Attention:
    """The kernel's sequences are the slots' own stretches, and then their prompts."""

    def __init__(self, kernel: str, places: Places, reach: Tensor | None) -> None:
        own, prompt = places.own_counts + 1, places.prompt_counts
        query_ends = torch.arange(2 * len(own) + 1, dtype=torch.int32, device=own.device)
        if reach is None:
            query_ends = torch.cat([query_ends[: len(own) + 1], places.run_ends + len(own)])
        else:  # rows at different depths see different parts of one prompt
            own, prompt = own.clamp(max=reach + 1), (reach + 1 - own).clamp(min=0).minimum(prompt)
        own_ends, prompt_ends = (
            places.own_starts + places.own_counts + 1,
            places.prompt_starts + places.prompt_counts,
        )
        self.kernel = kernel
        self.writes, self.query_ends, self.starts, self.counts, self.unseen = (
            of_any_size(table, 0)
            for table in (
                own_ends.long() - 1,
                query_ends,
                torch.cat([own_ends - own, prompt_ends - prompt, own[:1]]),  # and one that is never read
                torch.cat([own, prompt.clamp(min=1)]),  # kernels differ on a sequence with no keys
                prompt == 0,
            )
        )

    def __call__(self, layer: Any, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        scoring.refuse("a soft cap")
        keys, values = layer.decoding_cache
        keys[self.writes], values[self.writes] = key[0].transpose(0, 1), value[0].transpose(0, 1)
        # Heads that share keys become more queries of one head, so that those keys are read once.
        heads, group = key.shape[1], query.shape[1] // key.shape[1]
        folded = query[0].unflatten(0, (heads, group)).permute(2, 1, 0, 3)
        twice = folded.expand(2, *folded.shape).flatten(0, 2)
        tables = self.query_ends * group, self.starts, self.counts
        outputs, totals = _attend(twice, keys, values, *tables, RUN * group, scoring.scale, self.kernel)
        own, prompt = outputs.view(2, -1, group, heads, value.shape[3]).float()
        totals = totals.T.reshape(2, -1, group, heads, 1)
        share = torch.sigmoid(totals[1] - totals[0]).masked_fill(self.unseen[:, None, None, None], 0)
        output = own.lerp(prompt, share).transpose(1, 2).flatten(1, 2)
        if scoring.sinks is not None:
            total = totals[0].logaddexp(totals[1].masked_fill(self.unseen[:, None, None, None], -torch.inf))
            output = scoring.sunk(output, total.transpose(1, 2).flatten(1))
        return output.to(value.dtype)[None]


@torch.library.custom_op("tunery::attend_to_cache", mutates_args=())
def _attend(
    query: Tensor, keys: Tensor, values: Tensor, query_ends: Tensor, starts: Tensor, counts: Tensor,
    most_queries: int, scale: float, kernel: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    call = Call(query_ends, starts, most_queries, len(keys), Window(-1, -1), scale, used=counts)
    found = KERNELS[kernel].forward(query.contiguous(), keys, values, call)
    return found.output.contiguous(), found.totals.contiguous()


@_attend.register_fake
def _(query: Tensor, keys: Tensor, values: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    count, heads = query.shape[:2]
    return query.new_empty(count, heads, values.shape[2]), query.new_empty(heads, count, dtype=torch.float32)
