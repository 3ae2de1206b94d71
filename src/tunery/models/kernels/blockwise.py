"""Tree attention from plain batched matmuls, a block of queries at a time. It runs on any device.

On a CPU this beats SDPA for short documents, and for long ones it never holds more than one block's scores.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from tunery.models.attention import Rule, Scoring, for_branch
from tunery.models.batch import Batch, round_up
from tunery.models.kernels.compiling import uncompiled

BLOCK = 96
_STEP = 32
"""Blocks are padded to multiples of this, since the CPU builds and keeps a kernel for each new shape."""
KEPT_KEYS = 256
"""A block with more keys than this computes its probabilities again in the backward pass."""


@dataclass(frozen=True)
class _Block:
    queries: slice
    keys: list[slice]
    key_count: int
    masked: slice
    """The keys that only some of the queries see."""
    bias: Tensor
    """[queries, 1, masked]: 0 or minus infinity."""


class BlockwiseAttention:
    def __init__(self, batch: Batch, dtype: torch.dtype, rule: Rule) -> None:
        self.blocks = list(_blocks(batch, dtype, rule))

    @uncompiled
    def __call__(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> Tensor:
        # Heads that share keys become more rows of one matmul: [key heads, tokens, group, dim].
        grouped = query[0].unflatten(0, (key.shape[1], -1)).transpose(1, 2)
        options = _Options(*scoring[:3], seed=int(torch.randint(2**62, ())) if scoring.dropout else 0)
        sinks = None if scoring.sinks is None else scoring.sinks.float().view(key.shape[1], 1, -1)
        return _Attend.apply(grouped, key[0], value[0], sinks, self.blocks, options).flatten(1, 2)[None]


def _blocks(batch: Batch, dtype: torch.dtype, rule: Rule) -> Iterator[_Block]:
    for index, branch in enumerate(batch.branches):
        length, own = len(branch.places), for_branch(rule, index)
        for start in range(branch.shared, length, BLOCK):
            count = min(BLOCK, length - start)
            depths = torch.arange(start, start + round_up(count, _STEP)).clamp(max=length - 1)
            allowed = (
                own(depths[:, None], torch.arange(length)[None]).expand(len(depths), length).cpu().numpy()
            )
            seen = _span(np.any(allowed, axis=0))
            places = branch.places[seen]
            spare = round_up(len(places), _STEP) - len(places)
            allowed = np.pad(allowed[:, seen], ((0, 0), (0, spare)))
            masked = _span(~np.all(allowed, axis=0))
            runs = np.split(places, np.flatnonzero(np.diff(places) != 1) + 1)
            first = int(branch.places[start])
            bias = np.where(allowed[:, None, masked], np.float32(0), np.float32("-inf"))
            yield _Block(
                queries=slice(first, first + count),
                keys=[slice(int(run[0]), int(run[-1]) + 1) for run in runs],
                key_count=len(places) + spare,
                masked=masked,
                bias=batch.tensor(bias).to(dtype),
            )


def _span(flags: ArrayLike) -> slice:
    where = np.flatnonzero(flags)
    return slice(int(where[0]), int(where[-1]) + 1) if len(where) else slice(0, 0)


@dataclass(frozen=True)
class _Options:
    scale: float
    softcap: float | None
    dropout: float
    seed: int


def _at_keys(states: Tensor, block: _Block) -> Tensor:
    """[key heads, keys, dim], padded with the first token, which the bias hides."""
    runs = [states[:, run] for run in block.keys]
    spare = block.key_count - sum(run.stop - run.start for run in block.keys)
    return torch.cat([*runs, runs[0][:, :1].expand(-1, spare, -1)], 1)


def _at_queries(states: Tensor, block: _Block, scale: float = 1.0) -> Tensor:
    """[key heads, queries × group, dim], padded with zeros."""
    own = states[:, block.queries]
    padded = own.new_empty(len(own), len(block.bias), *own.shape[2:])
    torch.mul(own, scale, out=padded[:, : own.shape[1]])
    padded[:, own.shape[1] :] = 0
    return padded.flatten(1, 2)


def _unpadded(values: Tensor, block: _Block) -> Tensor:
    """The reverse, as [queries, key heads, group, dim]."""
    return values.unflatten(1, (len(block.bias), -1))[
        :, : block.queries.stop - block.queries.start
    ].transpose(0, 1)


def _scatter_add(total: Tensor, block: _Block, values: Tensor) -> None:
    start = 0
    for run in block.keys:
        total[:, run].add_(values[:, start : (start := start + run.stop - run.start)])


def _probabilities(
    query: Tensor, key: Tensor, sinks: Tensor | None, block: _Block, options: _Options
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """The softmax, the soft cap's slope and dropout's factors, each [key heads, queries × group, keys].

    Last comes what the softmax gives to the `sinks` [key heads, 1, group]: [key heads, queries, group].
    """
    scores = torch.bmm(query, key.mT)
    slope = factors = None
    if options.softcap:
        squashed = scores.div_(options.softcap).tanh_()
        slope, scores = 1 - squashed.square(), squashed * options.softcap
    scores.unflatten(1, (len(block.bias), -1))[..., block.masked].add_(block.bias)
    if options.dropout:
        generator = torch.Generator(scores.device).manual_seed(options.seed + block.queries.start)
        factors = torch.empty_like(scores).bernoulli_(1 - options.dropout, generator=generator)
        factors /= 1 - options.dropout
    probabilities = scores.softmax(-1)
    if sinks is None:
        return probabilities, slope, factors, None
    # The log of the denominator, from the largest score and its probability.
    totals = scores.amax(-1).float() - probabilities.amax(-1).float().log()
    lead = sinks - totals.unflatten(1, (len(block.bias), -1))
    return probabilities.mul_((-lead).sigmoid().flatten(1)[..., None]), slope, factors, lead.sigmoid()


class _Attend(torch.autograd.Function):
    """One node for all blocks: under autograd, each block's slice would get a full-size gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        blocks: list[_Block],
        options: _Options,
    ) -> Tensor:
        heads, tokens, group, _ = query.shape
        output = query.new_zeros(tokens, heads, group, value.shape[-1])
        kept: list[Tensor | None] = []
        for block in blocks:
            found = _probabilities(
                _at_queries(query, block, options.scale), _at_keys(key, block), sinks, block, options
            )
            weights = found[0] if found[2] is None else found[0] * found[2]
            mixed = torch.bmm(weights, _at_keys(value, block))
            output[block.queries] = _unpadded(mixed, block)
            kept += found if block.key_count <= KEPT_KEYS else (None,) * 4
        ctx.save_for_backward(query, key, value, sinks, *kept)
        ctx.blocks, ctx.options = blocks, options
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, *kept = ctx.saved_tensors
        grad_output = grad_output.transpose(0, 1)
        grad_query, wide = torch.zeros_like(query), torch.promote_types(key.dtype, torch.float32)
        grad_key, grad_value = (x.new_zeros(x.shape, dtype=wide) for x in (key, value))
        grad_sinks = torch.zeros_like(sinks) if ctx.needs_input_grad[3] else None
        for index, block in enumerate(ctx.blocks):
            queries, keys = _at_queries(query, block, ctx.options.scale), _at_keys(key, block)
            probabilities, slope, factors, sunk = kept[4 * index : 4 * index + 4]
            if probabilities is None:
                probabilities, slope, factors, sunk = _probabilities(queries, keys, sinks, block, ctx.options)
            grad_mixed = _at_queries(grad_output, block)
            weights = probabilities if factors is None else probabilities * factors
            _scatter_add(grad_value, block, torch.bmm(weights.mT, grad_mixed))
            grad = torch.bmm(grad_mixed, _at_keys(value, block).mT)
            if factors is not None:
                grad *= factors
            if grad_sinks is not None:
                grad_sinks -= (sunk * (grad * probabilities).sum(-1, dtype=wide).view_as(sunk)).sum(1, True)
            grad = torch._softmax_backward_data(grad, probabilities, -1, grad.dtype)
            if slope is not None:
                grad *= slope
            own = grad_query.transpose(0, 1)[block.queries]
            torch.mul(_unpadded(torch.bmm(grad, keys), block), ctx.options.scale, out=own)
            _scatter_add(grad_key, block, torch.bmm(grad.mT, queries))
        return grad_query, grad_key.to(key.dtype), grad_value.to(value.dtype), grad_sinks, None, None
