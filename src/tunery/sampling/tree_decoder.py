"""Decoding in plain matmuls, with a KV cache that grows.

The prompts are read as a prefix tree, and each distinct prompt's keys are kept once, for all its rows.
A row's own keys are written in place into a second buffer, and one softmax spans the two.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tunery.core.types import Ids
from tunery.models.attention import Attention, Rule, Scoring
from tunery.models.batch import Batch, Indices, round_up
from tunery.models.kernels.blockwise import BlockwiseAttention
from tunery.models.networks.causal import CausalNetwork
from tunery.sampling.cache import passes, prompt_batch
from tunery.sampling.states import States

_STEP = 16
"""Buffers grow by this many positions and are read whole: a slice would be copied, and need a new kernel."""


def fill_gaps(alive: NDArray[np.bool_]) -> Indices:
    """The places that are alive, in an order that leaves most of them where they are."""
    keep = np.arange(alive.sum())
    keep[~alive[: len(keep)]] = len(keep) + np.flatnonzero(alive[len(keep) :])
    return keep


class TreeDecoder:
    """`prompts` are distinct and sorted; `owners[row]` is the row's prompt."""

    def __init__(self, network: CausalNetwork, prompts: Sequence[Ids], owners: Indices) -> None:
        self.network = network
        self.lengths = np.array([len(prompt) for prompt in prompts])
        self._assign(owners)
        self.longest, self.steps = round_up(int(self.lengths.max()), _STEP), 0
        # Keys and values, [prompts or rows, key heads, positions, dim], for each call that a pass makes.
        self.shared: list[list[Tensor]] = []
        self.own: list[list[Tensor]] = []
        self._calls = 0
        self.states = States(network.backend.scan, len(prompts))
        hidden = [self._prefill(prompts[part], part) for part in passes(network, prompts)]
        self.shifts = np.array([network.shift(prompt) for prompt in prompts])
        for index, buffer in enumerate(self.states.buffers):  # from here on, each row has its own
            self.states.buffers[index] = buffer[self._tensor(owners)]
        self.logits = network.head(torch.cat(hidden))[self._tensor(owners)]

    def advance(self, keep: Indices, tokens: Tensor) -> None:
        if len(keep) < len(self.owners):
            self._drop_rows(keep)
        depths = self._tensor(self.lengths[self.owners, None] + self.steps)
        positions = depths + self._tensor(self.shifts[self.owners, None])
        self.steps, self._calls = self.steps + 1, 0
        hidden = self.network.body(
            tokens, positions, partial(self._bind_step, depths), self.states.stepping()
        )
        self.logits = self.network.head(hidden[:, 0])

    def _tensor(self, array: NDArray[np.generic]) -> Tensor:
        return self.network.device.put(torch.from_numpy(array))

    def _prefill(self, prompts: Sequence[Ids], part: slice) -> Tensor:
        """Keep these prompts' keys, and return the hidden state of each one's last token."""
        batch = prompt_batch(self.network, prompts)
        places = self._tensor(np.stack([np.resize(branch.places, self.longest) for branch in batch.branches]))
        bind = partial(self._bind_prefill, batch, part, places)
        walk = self.states.reading(batch, [len(prompt) for prompt in prompts], part)
        self._calls = 0
        hidden = self.network.read(batch, bind, walk)
        return hidden[0, self._tensor(np.array([branch.places[-1] for branch in batch.branches]))]

    def _bind_prefill(self, batch: Batch, part: slice, places: Tensor, rule: Rule) -> Attention:
        inner = BlockwiseAttention(batch, self.network.device.dtype, rule)

        def attend(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            if self._calls == len(self.shared):
                self.shared.append([_empty(x, len(self.lengths), self.longest) for x in (key, value)])
                self.own.append([_empty(x, len(self.owners), 0) for x in (key, value)])
            for kept, states in zip(self.shared[self._calls], (key, value), strict=True):
                kept[part] = states[0].transpose(0, 1)[places].transpose(1, 2)
            self._calls += 1
            return inner(layer, query, key, value, scoring)

        return attend

    def _bind_step(self, depths: Tensor, rule: Rule) -> Attention:
        lengths = depths - (self.steps - 1)
        in_prompt = torch.arange(self.longest, device=depths.device).expand(len(depths), -1)
        in_answer = lengths + torch.arange(round_up(self.steps, _STEP), device=depths.device)
        written = torch.cat([in_prompt < lengths, in_answer <= depths], 1)
        allowed = written & rule(depths, torch.cat([in_prompt, in_answer], 1))
        bias = torch.where(allowed, 0.0, -torch.inf).to(self.network.device.dtype)
        return partial(self._attend_step, bias[:, None])

    def _attend_step(
        self, bias: Tensor, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> Tensor:
        shared_keys, shared_values = self.shared[self._calls]
        own_keys, own_values = self._append(self.own[self._calls], key, value)
        self._calls += 1
        # Heads that share keys become more rows of one matmul: [rows × key heads, group, dim].
        rows, heads = key.shape[:2]
        query = (query * scoring.scale).reshape(rows * heads, -1, query.shape[-1])
        own_scores = torch.bmm(query, own_keys.flatten(0, 1).mT)
        scores = torch.cat([self._times_prompt(query, shared_keys.mT), own_scores], -1)
        if softcap := scoring.softcap:
            scores.div_(softcap).tanh_().mul_(softcap)
        scores.view(rows, -1, scores.shape[-1]).add_(bias)
        on_prompt, on_own = scores.softmax(-1).split([self.longest, own_keys.shape[2]], -1)
        mixed = self._times_prompt(on_prompt, shared_values).add_(torch.bmm(on_own, own_values.flatten(0, 1)))
        output = mixed.view(rows, 1, -1, mixed.shape[-1])
        if scoring.sinks is not None:
            output = scoring.sunk(output, scores.float().logsumexp(-1).view(rows, 1, -1))
        return output

    def _append(self, buffers: list[Tensor], *states: Tensor) -> list[Tensor]:
        """Write this step's key and value, and return all that the rows have so far."""
        for index, (buffer, new) in enumerate(zip(buffers, states, strict=True)):
            if buffer.shape[2] < self.steps:
                buffers[index] = torch.nn.functional.pad(buffer, (0, 0, 0, _STEP))
            buffers[index][:, :, self.steps - 1 : self.steps] = new
        return buffers

    def _times_prompt(self, rows: Tensor, prompts: Tensor) -> Tensor:
        """Each row's [key heads, group, n] times its prompt's [key heads, n, m], which is read once."""
        heads, prompts = prompts.shape[1], prompts.flatten(0, 1)
        if self._one_each:
            return torch.bmm(rows, prompts)
        if heads not in self._seating:
            self._seating[heads] = self._seat_rows(heads)
        table, seats = self._seating[heads]
        product = torch.bmm(rows.index_select(0, table).view(len(prompts), -1, rows.shape[-1]), prompts)
        return product.view(len(table), -1, product.shape[-1]).index_select(0, seats)

    def _seat_rows(self, heads: int) -> tuple[Tensor, Tensor]:
        """The row and head in each seat of [prompts, key heads, seats], and the seat of each row and head."""
        ranks = np.tril(self.owners[:, None] == self.owners, -1).sum(1)
        width = ranks.max() + 1
        seats = ((self.owners[:, None] * heads + np.arange(heads)) * width + ranks[:, None]).ravel()
        table = np.zeros(len(self.lengths) * heads * width, np.int64)  # no row reads an empty seat's result
        table[seats] = np.arange(len(seats))
        return self._tensor(table), self._tensor(seats)

    def _assign(self, owners: Indices) -> None:
        self.owners, self._one_each = owners, np.array_equal(owners, np.arange(len(owners)))
        self._seating: dict[int, tuple[Tensor, Tensor]] = {}

    def _drop_rows(self, keep: Indices) -> None:
        owners = self.owners[keep]
        prompts = fill_gaps(np.isin(np.arange(len(self.lengths)), owners))
        self._compact([*self.own, self.states.buffers], keep)
        self._compact(self.shared, prompts)
        places = np.empty_like(self.lengths)
        places[prompts] = np.arange(len(prompts))
        self.lengths, self.shifts = self.lengths[prompts], self.shifts[prompts]
        self._assign(places[owners])

    def _compact(self, cache: list[list[Tensor]], keep: Indices) -> None:
        moved = np.flatnonzero(keep != np.arange(len(keep)))
        gaps, sources = self._tensor(moved), self._tensor(keep[moved])
        for buffers in cache:
            for buffer in buffers if len(moved) else ():
                buffer[gaps] = buffer[sources]
            buffers[:] = [buffer[: len(keep)] for buffer in buffers]


def _empty(like: Tensor, rows: int, positions: int) -> Tensor:
    return like.new_empty(rows, like.shape[1], positions, like.shape[3])
