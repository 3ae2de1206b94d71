"""A prefix tree split into pieces without forks, so that each starts from its parent's last state."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tunery.models.batch import Batch, Indices


class Level(NamedTuple):
    """The pieces that have as many ancestors. They are scanned together."""

    lengths: list[int]
    parents: Tensor | None
    """Each one's index in the level before. None for roots, and where that is its own index."""
    kept: tuple[Tensor, Tensor] | None
    """The branches whose state is wanted here, and their pieces."""


class Pieces:
    """With `size`, they are chunks padded to that size. Without, they run from one fork to the next."""

    def __init__(self, batch: Batch, size: int | None, kept_after: Sequence[int] = ()) -> None:
        """`kept_after` is, for each branch, the number of tokens after which its state is wanted."""
        self.size, self.kept = size, len(kept_after)
        wanted = {i: int(batch.branches[i].places[n - 1]) for i, n in enumerate(kept_after) if n}
        levels, ending_at = _cut(batch, size or batch.size, set(wanted.values()))
        self.levels = []
        for depth, level in enumerate(levels):
            parents = [parent for _, parent in level]
            in_line = not depth or parents == list(range(len(levels[depth - 1])))
            kept = np.array([(i, ending_at[at][1]) for i, at in wanted.items() if ending_at[at][0] == depth])
            self.levels.append(
                Level(
                    [len(places) for places, _ in level],
                    None if in_line else batch.tensor(np.array(parents)),
                    (batch.tensor(kept[:, 0].copy()), batch.tensor(kept[:, 1].copy())) if len(kept) else None,
                )
            )
        pieces = [places for level in levels for places, _ in level]
        places = np.concatenate([np.resize(piece, size or len(piece)) for piece in pieces])
        real = np.concatenate([np.arange(size or len(piece)) < len(piece) for piece in pieces])
        homes = np.zeros(batch.ids.shape[1], np.int64)
        homes[places[real]] = np.flatnonzero(real)
        self.places, self.real = batch.tensor(places), batch.tensor(real)
        """The row's tokens in the order of the pieces, and which of those are not padding."""
        self.homes = batch.tensor(homes)
        """The reverse."""


def _cut(
    batch: Batch, size: int, ends: set[int]
) -> tuple[list[list[tuple[Indices, int]]], dict[int, tuple[int, int]]]:
    """Each level's pieces as (places, parent), and the (level, index) of the piece that ends at a place."""
    forks = np.array([*ends, *(b.places[b.shared - 1] for b in batch.branches if b.shared)], np.int64)
    levels: list[list[tuple[Indices, int]]] = []
    ending_at: dict[int, tuple[int, int]] = {}
    for branch in sorted(batch.branches, key=lambda branch: branch.places[-1]):
        if not len(own := branch.places[branch.shared :]):
            continue
        depth, index = ending_at[int(branch.places[branch.shared - 1])] if branch.shared else (-1, 0)
        for stretch in np.split(own, np.flatnonzero(np.isin(own[:-1], forks)) + 1):
            for start in range(0, len(stretch), size):
                if (depth := depth + 1) == len(levels):
                    levels.append([])
                levels[depth].append((stretch[start : start + size], index))
                index = len(levels[depth]) - 1
            ending_at[int(stretch[-1])] = depth, index
    return levels, ending_at
