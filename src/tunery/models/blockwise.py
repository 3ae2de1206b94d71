"""Tree attention from plain batched matmuls, a block of queries at a time. It runs on any device.

On a CPU this beats SDPA for short documents, and for long ones it never holds more than one block's scores.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tunery.models.attention import Rule
from tunery.models.batch import Batch

BLOCK = 128
KEPT_KEYS = 256
"""A block with more keys than this computes its probabilities again in the backward pass."""


@dataclass(frozen=True)
class _Block:
    queries: slice
    keys: list[slice]
    key_count: int
    masked: slice
    """The keys that only some of the queries see."""
    bias: torch.Tensor
    """[queries, 1, masked]: 0 or minus infinity."""


class BlockwiseAttention:
    def __init__(self, batch: Batch, dtype: torch.dtype, rule: Rule) -> None:
        self.blocks = list(_blocks(batch, dtype, rule))

    @torch.compiler.disable
    def __call__(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float,
        softcap: float | None,
        dropout: float,
    ) -> torch.Tensor:
        # Heads that share keys become more rows of one matmul: [key heads, tokens, group, dim].
        grouped = (query[0] * scale).unflatten(0, (key.shape[1], -1)).transpose(1, 2)
        options = _Options(softcap, dropout, int(torch.randint(2**62, ())) if dropout else 0)
        return _Attend.apply(grouped.contiguous(), key[0], value[0], self.blocks, options).flatten(1, 2)[None]


def _blocks(batch: Batch, dtype: torch.dtype, rule: Rule) -> Iterator[_Block]:
    for branch in batch.branches:
        depths = torch.arange(len(branch.places))
        own = depths[branch.shared :]
        for queries in own.tensor_split(-(-len(own) // BLOCK)) if len(own) else ():
            allowed = rule(queries[:, None], depths[None]).expand(len(queries), len(depths)).numpy()
            seen = _span(allowed.any(0))
            masked = _span(~allowed[:, seen].all(0))
            places = branch.places[seen]
            runs = np.split(places, np.flatnonzero(np.diff(places) != 1) + 1)
            first = int(branch.places[queries[0]])
            bias = np.where(allowed[:, seen][:, None, masked], np.float32(0), np.float32("-inf"))
            yield _Block(
                queries=slice(first, first + len(queries)),
                keys=[slice(int(run[0]), int(run[-1]) + 1) for run in runs],
                key_count=len(places),
                masked=masked,
                bias=batch.tensor(bias).to(dtype),
            )


def _span(flags: np.ndarray) -> slice:
    where = np.flatnonzero(flags)
    return slice(int(where[0]), int(where[-1]) + 1) if len(where) else slice(0, 0)


@dataclass(frozen=True)
class _Options:
    softcap: float | None
    dropout: float
    seed: int


def _gather(states: torch.Tensor, block: _Block) -> torch.Tensor:
    return torch.cat([states[:, run] for run in block.keys], 1)


def _scatter_add(total: torch.Tensor, block: _Block, values: torch.Tensor) -> None:
    start = 0
    for run in block.keys:
        total[:, run].add_(values[:, start : (start := start + run.stop - run.start)])


def _probabilities(
    query: torch.Tensor, key: torch.Tensor, block: _Block, options: _Options
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    """The softmax, the soft cap's slope and dropout's factors, each [key heads, queries × group, keys]."""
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
    return scores.softmax(-1), slope, factors


class _Attend(torch.autograd.Function):
    """One node for all blocks: under autograd, each block's slice would get a full-size gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        blocks: list[_Block],
        options: _Options,
    ) -> torch.Tensor:
        heads, tokens, group, _ = query.shape
        output = query.new_empty(tokens, heads, group, value.shape[-1])
        kept: list[torch.Tensor | None] = []
        for block in blocks:
            found = _probabilities(query[:, block.queries].flatten(1, 2), _gather(key, block), block, options)
            weights = found[0] if found[2] is None else found[0] * found[2]
            mixed = torch.bmm(weights, _gather(value, block))
            output[block.queries] = mixed.unflatten(1, (-1, group)).transpose(0, 1)
            kept += found if block.key_count <= KEPT_KEYS else (None, None, None)
        ctx.save_for_backward(query, key, value, *kept)
        ctx.blocks, ctx.options = blocks, options
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value, *kept = ctx.saved_tensors
        grad_output = grad_output.transpose(0, 1)
        grad_query = torch.empty_like(query)
        grad_key, grad_value = (x.new_zeros(x.shape, dtype=torch.float32) for x in (key, value))
        for index, block in enumerate(ctx.blocks):
            queries, keys = query[:, block.queries].flatten(1, 2).contiguous(), _gather(key, block)
            probabilities, slope, factors = kept[3 * index : 3 * index + 3]
            if probabilities is None:
                probabilities, slope, factors = _probabilities(queries, keys, block, ctx.options)
            grad_mixed = grad_output[:, block.queries].flatten(1, 2).contiguous()
            weights = probabilities if factors is None else probabilities * factors
            _scatter_add(grad_value, block, torch.bmm(weights.mT, grad_mixed))
            grad = torch.bmm(grad_mixed, _gather(value, block).mT)
            if factors is not None:
                grad *= factors
            grad = torch._softmax_backward_data(grad, probabilities, -1, grad.dtype)
            if slope is not None:
                grad *= slope
            grad_query[:, block.queries] = torch.bmm(grad, keys).unflatten(1, (-1, query.shape[2]))
            _scatter_add(grad_key, block, torch.bmm(grad.mT, queries))
        return grad_query, grad_key.to(key.dtype), grad_value.to(value.dtype), None, None
