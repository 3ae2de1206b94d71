"""Which examples make each step: a function of the seed and the step number, so resuming only seeks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import overload

import numpy as np
from numpy.typing import NDArray

from tunery.core.errors import DataError, SettingError
from tunery.core.types import Example

_SPLIT, _SHUFFLE = 0, 1  # keep the two uses of one seed apart


class Subset(Sequence[Example]):
    """Some of a sequence's examples, read when they are asked for."""

    def __init__(self, whole: Sequence[Example], indices: NDArray[np.intp]) -> None:
        self.whole, self.indices = whole, indices

    def __len__(self) -> int:
        return len(self.indices)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> "Subset": ...
    def __getitem__(self, index: int | slice) -> "Example | Subset":
        if isinstance(index, slice):
            return Subset(self.whole, self.indices[index])
        return self.whole[int(self.indices[index])]


def split(
    store: Sequence[Example], fraction: float, seed: int, contiguous: bool = False
) -> tuple[Subset, Subset]:
    """The examples to train on and those held out, each in file order. `contiguous` holds out the end."""
    size = len(store)
    trained = size - held_out_count(size, fraction)
    order = np.arange(size) if contiguous else split_order(size, seed)
    return Subset(store, np.sort(order[:trained])), Subset(store, np.sort(order[trained:]))


def held_out_count(size: int, fraction: float) -> int:
    if size < 2:
        raise DataError(
            f"eval.holdout needs at least two examples, and the data makes {size}. "
            "Set --eval.holdout 0, or give a set to evaluate on with --eval.data."
        )
    return min(max(round(size * fraction), 1), size - 1)


def split_order(size: int, seed: int) -> NDArray[np.intp]:
    """The last are held out. Runs that did not list their holdout depend on this order."""
    return permutation(size, seed, _SPLIT)


def permutation(size: int, *seed: int) -> NDArray[np.intp]:
    # numpy promises that a bit generator's raw stream never changes; `Generator.permutation` may.
    return np.argsort(np.random.PCG64(list(seed)).random_raw(size), kind="stable")


class DataFeed:
    """An epoch has as many examples as all the sets together, and its last step may be short.

    Each set has a share of the epoch's places: its size, or its part of `weights`. It fills them by going
    round its own examples, in a new order each time round, and carries on from there in the next epoch.
    """

    def __init__(
        self,
        sets: Mapping[str, Sequence[Example]],
        weights: Mapping[str, float] | None,
        batch_size: int,
        seed: int,
        shuffle: bool,
    ) -> None:
        if empty := [name for name, examples in sets.items() if len(examples) == 0]:
            raise DataError(f"{empty[0]} has no examples to train on. Remove it from data.")
        if weights and (missing := [name for name in sets if name not in weights]):
            raise SettingError(f"data: {missing[0]} has no weight. Give every source a weight, or none.")
        self.sets, self._sets = sets, list(sets.items())
        self._batch_size, self._seed, self._shuffle = batch_size, seed, shuffle
        sizes = [len(examples) for examples in sets.values()]
        self._shares = _share_out(sum(sizes), [weights[name] for name in sets]) if weights else sizes
        # Places are numbered set by set. Sorting them by how far through its share each is spreads them.
        self._firsts = np.cumsum([0, *self._shares])
        if weights or shuffle:
            progress = np.concatenate([(np.arange(share) + 0.5) / share for share in self._shares])
            self._places = np.argsort(progress, kind="stable")
        else:
            self._places = np.arange(sum(sizes))
        self._permutation = lru_cache(2 * len(sets))(permutation)

    @property
    def steps_per_epoch(self) -> int:
        return -(-len(self._places) // self._batch_size)

    def epoch_of(self, step: int) -> int:
        """The epoch (from 0) of a step (from 1)."""
        return (step - 1) // self.steps_per_epoch

    def examples(self, step: int) -> list[Example]:
        if step < 1:
            raise ValueError(f"Steps count from 1, so there is no step {step}.")
        epoch, batch = divmod(step - 1, self.steps_per_epoch)
        places = self._places[batch * self._batch_size : (batch + 1) * self._batch_size]
        return [self._example(epoch, int(place)) for place in places]

    def _example(self, epoch: int, place: int) -> Example:
        number = int(np.searchsorted(self._firsts, place, side="right")) - 1
        name, examples = self._sets[number]
        drawn_before = epoch * self._shares[number] + place - int(self._firsts[number])
        lap, index = divmod(drawn_before, len(examples))
        if self._shuffle:
            index = int(self._permutation(len(examples), self._seed, _SHUFFLE, number, lap)[index])
        return replace(examples[index], source=name)


def _share_out(total: int, weights: Sequence[float]) -> list[int]:
    """Whole shares of `total`, as near to `weights` as they can be while each set has at least one."""
    exact = total * np.array(weights, np.float64) / sum(weights)
    shares = np.maximum(exact.astype(np.int64), 1)
    while shares.sum() < total:
        shares[np.argmax(exact - shares)] += 1
    while shares.sum() > total:
        shares[np.argmax(np.where(shares > 1, shares - exact, -np.inf))] -= 1
    return shares.tolist()
