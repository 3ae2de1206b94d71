"""Examples laid out in one row of tokens, without padding, as a forest of prefix trees."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from tunery.core.images import whole_images
from tunery.core.types import Example, Ids, Tokens
from tunery.models.attention import Attention, Rule

Indices = NDArray[np.int64]

# A shorter prefix saves less than gathering its keys costs.
MIN_SHARED = 4
# Matmul kernels are built for each new shape, and like round ones.
ROW_STEP = 32


@dataclass(frozen=True)
class Branch:
    """One sequence in the row. `places[d]` is where its token at depth `d` lies.

    The first `shared` tokens lie in earlier branches; the rest are its own and lie side by side.
    """

    places: Indices
    shared: int


def round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def sort_key(ids: Ids) -> bytes:
    """Sorting by this puts sequences that start alike next to each other."""
    return ids.astype(">u4").tobytes()


def shared_length(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    length = int(differences[0]) if len(differences) else length
    if 0 < length < len(first) and first[length - 1] < 0:  # two images' keys may start alike
        length = whole_images(first, length)
    return length if length >= MIN_SHARED else 0


def grow_tree(sequences: Sequence[Ids], share: bool = True, scales: Sequence[int] = ()) -> list[Branch]:
    """A branch for each sequence, in the order given. Tokens lie in depth-first order.

    Sequences of different rotary `scales` share nothing, as the same tokens have other states in them.
    """
    order, scales = list(range(len(sequences))), scales or [0] * len(sequences)
    if share:
        order.sort(key=lambda index: (scales[index], sort_key(sequences[index])))
    branches: dict[int, Branch] = {}
    size, previous, scale, places = 0, np.empty(0, np.int32), 0, np.empty(0, np.int64)
    for index in order:
        ids = sequences[index]
        shared = shared_length(previous, ids) if share and scales[index] == scale else 0
        places = np.concatenate([places[:shared], np.arange(size, size + len(ids) - shared)])
        branches[index] = Branch(places, shared)
        size, previous, scale = size + len(ids) - shared, ids, scales[index]
    return [branches[index] for index in range(len(sequences))]


def distinct_tokens(sequences: Sequence[Ids], scales: Sequence[int] = ()) -> int:
    return sum(len(branch.places) - branch.shared for branch in grow_tree(sequences, scales=scales))


def example_of(ids: Ids, first_target: int = 1) -> Example:
    """Plain tokens as an example, with a target at each position from `first_target` on."""
    return Example((Tokens(ids, (np.arange(len(ids)) >= first_target).astype(np.float32)),))


class Layout(Protocol):
    """A batch as one kind of attention reads it."""

    @property
    def length(self) -> int:
        """Of the row, with the filler tokens that round it up. They change no result and no gradient."""
        ...

    def bind(self, rule: Rule) -> Attention: ...


class Batch:
    """Examples laid out for one forward pass.

    A target is a token with a weight other than 0. Tensors over targets list them part by part, in the
    examples' order, so an objective sees each example's own targets however the tokens are shared.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        put: Callable[[torch.Tensor], torch.Tensor],
        *,
        share: bool = False,
        trim: bool = False,
        scale: Callable[[int], int] = lambda length: 0,
    ) -> None:
        """`trim` leaves out the tokens from the last target on, whose outputs a causal model never needs.

        `scale` is the model's `Rope.scale`.
        """
        self.examples = examples
        self.parts: list[Tokens] = [part for example in examples for part in example.parts]
        self.targets = [np.flatnonzero(part.weights) for part in self.parts]
        self.inputs = [
            part.ids[: targets.max(initial=1)] if trim else part.ids
            for part, targets in zip(self.parts, self.targets, strict=True)
        ]
        self.scales = [scale(len(part.ids)) for part in self.parts]
        self.branches = grow_tree(self.inputs, share, self.scales)
        self.size = sum(len(branch.places) - branch.shared for branch in self.branches)
        self.layout: Layout | None = None
        self._put = put

    def tensor(self, array: NDArray[np.generic]) -> torch.Tensor:
        return self._put(torch.from_numpy(array))

    def packed(self, values: Sequence[NDArray[np.integer]], fill: int = 0) -> torch.Tensor:
        """Values for each part's inputs, as one row, with `fill` for its filler tokens."""
        length = self.layout.length if self.layout else round_up(self.size, ROW_STEP)
        row = np.full((1, length), fill, np.int64)
        for branch, value in zip(self.branches, values, strict=True):
            row[0, branch.places] = value
        return self.tensor(row)

    def padded(self, values: Sequence[NDArray[np.integer]], fill: int = 0) -> torch.Tensor:
        """Values for each part, padded on the right: [parts, longest]."""
        rows = np.full((len(values), max(map(len, values))), fill, np.int64)
        for row, value in zip(rows, values, strict=True):
            row[: len(value)] = value
        return self.tensor(rows)

    @cached_property
    def ids(self) -> torch.Tensor:
        # Fillers are a real token: padding's embedding may be all zeros, where Gemma 3n's gradient is NaN.
        return self.packed(self.inputs, fill=self.inputs[0][:1].max(initial=0))

    @cached_property
    def has_images(self) -> bool:
        return any(ids.min(initial=0) < 0 for ids in self.inputs)

    @cached_property
    def depths(self) -> torch.Tensor:
        return self.packed([np.arange(len(ids)) for ids in self.inputs])

    def at_targets(self, values: Sequence[NDArray[np.generic]], shift: int = 0) -> torch.Tensor:
        """Values for each part's tokens, read `shift` tokens before each target: [targets]."""
        return self.tensor(self._picked(values, shift))

    def _picked(self, values: Sequence[NDArray[np.generic]], shift: int) -> NDArray[np.generic]:
        return np.concatenate([value[at - shift] for value, at in zip(values, self.targets, strict=True)])

    def padded_places(self, shift: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
        """In padded rows, the row and the column of the token that lies `shift` before each target."""
        return self.part_of_target, self.at_targets([np.arange(len(part.ids)) for part in self.parts], shift)

    @cached_property
    def labels(self) -> torch.Tensor:
        return self.at_targets(
            [part.ids if part.labels is None else part.labels for part in self.parts]
        ).long()

    @cached_property
    def weights(self) -> torch.Tensor:
        return self.at_targets([part.weights for part in self.parts])

    @cached_property
    def part_of_target(self) -> torch.Tensor:
        return self.tensor(np.repeat(np.arange(len(self.parts)), [len(targets) for targets in self.targets]))

    def sum_by_part(self, values: torch.Tensor) -> torch.Tensor:
        """[targets] to [parts]."""
        return values.new_zeros(len(self.parts)).index_add(0, self.part_of_target, values)

    def sum_by_example(self, values: torch.Tensor) -> torch.Tensor:
        """[targets] to [examples]."""
        owners = np.repeat(np.arange(len(self.examples)), [len(example.parts) for example in self.examples])
        return values.new_zeros(len(self.examples)).index_add(
            0, self.tensor(owners), self.sum_by_part(values)
        )


class FixedBatch(Batch):
    """A batch of padded rows, with `width` tokens and as many targets for each part.

    The spare targets come last, and add nothing to a sum. So do the examples after the first `real`.
    """

    def __init__(self, batch: Batch, width: int, real: int) -> None:
        vars(self).update(vars(batch))
        self.width, self.real, self.size = width, real, width * len(batch.parts)

    def padded(self, values: Sequence[NDArray[np.integer]], fill: int = 0) -> torch.Tensor:
        rows = [np.pad(value, (0, self.width - len(value)), constant_values=fill) for value in values]
        return self.tensor(np.array(rows, np.int64))

    def at_targets(self, values: Sequence[NDArray[np.generic]], shift: int = 0) -> torch.Tensor:
        picked = self._picked(values, shift)
        return self.tensor(np.pad(picked, (0, self.size - len(picked))))

    @cached_property
    def part_of_target(self) -> torch.Tensor:
        return self.at_targets([np.full(len(part.ids), place) for place, part in enumerate(self.parts)])

    def sum_by_part(self, values: torch.Tensor) -> torch.Tensor:
        wanted = self.at_targets([np.ones(len(part.ids), bool) for part in self.parts])
        return super().sum_by_part(values.where(wanted, 0))
