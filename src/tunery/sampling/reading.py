"""Prefilling only the new tokens of some sequences, which attend to their pasts and continue their states."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from tunery.core.types import Ids
from tunery.devices.device import Device
from tunery.models.attention import Rule, Scoring
from tunery.models.batch import ROW_STEP, Indices, round_up
from tunery.models.networks.network import Network
from tunery.models.recurrent.pieces import Pieces
from tunery.models.recurrent.scan import Scan, in_chunks
from tunery.models.recurrent.tree import CPU_CHUNK
from tunery.sampling.cache import prompt_batch

_QUERIES = 64
_STEP = 16
"""Matmul kernels are built for each new shape, so sizes are rounded."""


class Blocks:
    """Each sequence's tokens from its start on, as blocks of queries. Blocks of like size attend together."""

    def __init__(self, device: Device, places: Sequence[Indices], starts: Sequence[int]) -> None:
        """`places[sequence][depth]` is where that token's key lies."""
        blocks, size = [], 0
        for own, start in zip(places, starts, strict=True):
            for first in range(start, len(own), _QUERIES):
                depths = np.arange(first, min(first + _QUERIES, len(own)))
                blocks.append((size + depths - start, depths, own[: depths[-1] + 1]))
            size += len(own) - start
        self.length = round_up(size, ROW_STEP)
        self._groups: list[list[Tensor]] = []
        homes, seat = np.zeros(self.length, np.int64), 0
        blocks.sort(key=lambda block: -len(block[2]))
        while blocks:
            keys = round_up(len(blocks[0][2]), _STEP)
            taken = max(1, 4 * device.micro_batch_tokens // keys)
            group, blocks = blocks[:taken], blocks[taken:]
            queries = round_up(max(len(block[0]) for block in group), _STEP)
            for tokens, *_ in group:
                homes[tokens], seat = seat + np.arange(len(tokens)), seat + queries
            tables = (
                np.stack([np.resize(row, width) for row in rows])
                for rows, width in zip(zip(*group, strict=True), (queries, queries, keys), strict=True)
            )
            self._groups.append([device.put(torch.from_numpy(table)) for table in tables])
        self._homes = device.put(torch.from_numpy(homes))

    def bind(self, rule: Rule) -> Callable[[Tensor, Tensor, Tensor, Scoring], Tensor]:
        """From queries [1, heads, tokens, dim] and pools [places, key heads, dim] to the layer's output."""
        unseen = []
        for _, depths, places in self._groups:
            asking, seen = depths[:, :, None], torch.arange(places.shape[1], device=places.device)[None, None]
            unseen.append(~((seen <= asking) & rule(asking, seen))[:, None, None])

        def attend(query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
            query, outputs = query[0].transpose(0, 1) * scoring.scale, []
            for (tokens, _, places), hidden in zip(self._groups, unseen, strict=True):
                # Heads that share keys become more rows of one matmul: [blocks, key heads, group × queries].
                asked = query[tokens].transpose(1, 2).reshape(len(tokens), keys.shape[1], -1, query.shape[2])
                scores = asked @ keys[places].permute(0, 2, 3, 1)
                if softcap := scoring.softcap:
                    scores.div_(softcap).tanh_().mul_(softcap)
                scores.unflatten(2, (-1, tokens.shape[1])).masked_fill_(hidden, -torch.inf)
                shape = len(tokens), -1, tokens.shape[1]
                mixed = scores.softmax(3) @ values[places].transpose(1, 2)
                output = mixed.view(*shape, mixed.shape[3]).transpose(1, 2)
                if scoring.sinks is not None:
                    output = scoring.sunk(output, scores.float().logsumexp(3).view(shape).transpose(1, 2))
                outputs.append(output.flatten(0, 1))
            return torch.cat(outputs)[self._homes][None]

        return attend


class Continuing:
    """A `Walk` over sequences that lie side by side. Each continues from its states, or from none."""

    def __init__(self, network: Network, new: Sequence[Ids], states: Sequence[Sequence[Tensor]]) -> None:
        self._batch = prompt_batch(network, new, share=False)
        self._states, self._pieces = states, Pieces(self._batch, CPU_CHUNK, [len(ids) for ids in new])
        self.kept: list[Tensor] = []
        """[sequences, …]: the states after the pass, in the order of its calls."""

    def _before(self, zeros: Tensor) -> Tensor:
        return torch.stack([states[len(self.kept)] if states else zeros for states in self._states])

    def convolve(self, states: Tensor, weight: Tensor) -> Tensor:
        width, size = len(weight), self._batch.size
        before = self._before(states.new_zeros(width - 1, states.shape[1]))
        # Each sequence's earlier inputs and then its new ones, as places in the two joined.
        lines = [
            np.r_[len(states) + row * (width - 1) + np.arange(width - 1), branch.places]
            for row, branch in enumerate(self._batch.branches)
        ]
        windows = np.concatenate([np.lib.stride_tricks.sliding_window_view(line, width) for line in lines])
        windows = np.pad(windows, ((0, len(states) - size), (0, 0)))
        joined = torch.cat([states, before.flatten(0, 1)])
        self.kept.append(joined[self._batch.tensor(np.stack([line[1 - width :] for line in lines]))])
        return (joined[self._batch.tensor(windows)] * weight).sum(1)

    def scan(self, scan: Scan) -> Tensor:
        output, kept = in_chunks(scan, self._pieces, self._before(scan.zeros(1)[0]))
        self.kept.append(kept)
        return output
