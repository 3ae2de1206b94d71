"""What layers that carry state keep for each row while it is decoded, in place of keys and values."""

from collections.abc import Iterator, Sequence
from itertools import count

import torch
from torch import Tensor

from tunery.models.batch import Batch
from tunery.models.recurrent.scan import Scan, step
from tunery.models.recurrent.tree import Tree


class States:
    """A buffer of `size` rows for each convolution and scan, in the order in which a pass calls them."""

    def __init__(self, kernel: str, size: int) -> None:
        self.kernel, self.size = kernel, size
        self.buffers: list[Tensor] = []

    def reading(self, batch: Batch, lengths: Sequence[int], rows: Tensor | slice) -> Tree:
        """For a pass over prompts, which leaves in `rows` their states after `lengths` tokens."""
        calls = count()
        return Tree(batch, self.kernel, lengths, lambda states: self.keep(next(calls), rows, states))

    def keep(self, call: int, rows: Tensor | slice, states: Tensor) -> None:
        if call == len(self.buffers):
            self.buffers.append(states.new_zeros(self.size, *states.shape[1:]))
        self.buffers[call][rows] = states

    def stepping(self) -> "_Step":
        """For a pass that adds a token to each of the first rows. It has one shape and works in place."""
        return _Step(iter(self.buffers))


class _Step:
    def __init__(self, buffers: Iterator[Tensor]) -> None:
        self.buffers = buffers

    def convolve(self, states: Tensor, weight: Tensor) -> Tensor:
        before = next(self.buffers)[: len(states)]
        window = torch.cat([before, states[:, None]], 1)
        before.copy_(window[:, 1:])
        return (window * weight).sum(1)

    def scan(self, scan: Scan) -> Tensor:
        return step(scan, next(self.buffers)[: len(scan.value)])
