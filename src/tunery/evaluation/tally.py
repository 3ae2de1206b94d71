"""A metric's running sums, with Wilson's interval for a share, and else a bootstrap that needs one pass."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tunery.core.metric import Metric
from tunery.core.types import Answered, Example, Labelled, Numbers

REPLICATES = 1000
_SLOW_REPLICATES = 200
"""For a metric that has to look at all its rows again for each one."""
_Z = 1.959964


class Tally:
    """With a `seed`, each input also counts a Poisson(1) number of times in each replicate of the set."""

    def __init__(self, metric: Metric, seed: int | None = None) -> None:
        self.metric = metric
        self._random = None if seed is None else np.random.default_rng(seed)
        self._sums: Any = 0.0
        self._replicates: Any = 0.0
        self._rows: list[Numbers] = []
        self._inputs = 0
        self._trials: int | None = 0 if metric.mean else None
        """The inputs that have a score, for as long as each is right or wrong."""

    def add(self, rows: Numbers, inputs: list[int]) -> None:
        """Statistics [records, k], and each record's input. Records of one input are resampled together."""
        distinct, places = np.unique(inputs, return_inverse=True)
        self._inputs += len(distinct)
        if not self.metric.additive:
            self._rows.append(rows)
            return
        self._sums = self._sums + rows.sum(0)
        if self._trials is not None:
            scored = rows.any(1)
            binary = all(self.metric.value(row) in (0, 1) for row in rows[scored])
            self._trials = self._trials + len(set(places[scored])) if binary else None
        if self._random:
            counts = self._random.poisson(1, (len(distinct), REPLICATES))
            self._replicates = self._replicates + counts[places].T @ rows

    def _total(self) -> Numbers:
        return self._sums if self.metric.additive else np.concatenate(self._rows)

    def value(self) -> float:
        with np.errstate(all="ignore"):
            return float(self.metric.value(self._total())) if self._inputs else float("nan")

    def details(self) -> dict[str, Any]:
        return dict(self.metric.details(self._total())) if self.metric.details and self._inputs else {}

    def interval(self) -> list[float] | None:
        """At 95%. Replicates of inputs that all score alike are alike too, and show nothing."""
        if self._trials:
            return _wilson(self.value(), self._trials)
        if self._inputs < 2 or not self._random:
            return None
        with np.errstate(all="ignore"):
            values = np.array([self.metric.value(replicate) for replicate in self._resampled()], np.float64)
        values = values[np.isfinite(values)]
        low, high = np.quantile(values, [0.025, 0.975]).tolist() if len(values) else (0, 0)
        return None if math.isclose(low, high) else [low, high]

    def _resampled(self) -> Iterator[Numbers]:
        assert self._random
        if self.metric.additive:
            yield from (sums for sums in self._replicates if sums.any())  # a small set can come out empty
        else:
            rows = self._total()
            yield from (
                rows[self._random.integers(len(rows), size=len(rows))] for _ in range(_SLOW_REPLICATES)
            )


def _wilson(share: float, trials: int) -> list[float]:
    """Wilson's score interval (1927), which holds for a few trials, and for none or all of them right."""
    pull = _Z**2 / trials
    middle, spread = share + pull / 2, math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    low, high = (middle - spread) / (1 + pull), (middle + spread) / (1 + pull)
    return [low if share > 0 else 0.0, high if share < 1 else 1.0]


def has_value(metric: Metric, examples: Iterable[Example]) -> bool:
    """Found without a model, by scoring the set's own references. It is read only until there is a value."""
    tally = Tally(metric)
    for count, record in enumerate(filter(None, map(_perfect, examples)), 1):
        tally.add(np.asarray(metric.statistics([record]), np.float64), [count])
        if count.bit_count() == 1 and not math.isnan(tally.value()):  # a value may take all rows so far
            return True
    return not math.isnan(tally.value())


def _perfect(example: Example) -> dict[str, Any] | None:
    info = example.info
    if isinstance(info, Labelled) and info.label is not None:
        return {"label": info.label, "prediction": info.label}
    if isinstance(info, Answered) and info.reference is not None:
        return {**info.as_json(), "answer": info.reference, "references": [info.reference]}
    return None
