"""A metric as statistics that add up over examples, so that evaluation takes constant memory."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Record = Mapping[str, Any]
"""One evaluated example: its `info` as JSON, what the objective found, and any "prompt" and "answer" text."""
Classes = Mapping[str, Mapping[str, float | None]]
"""For each of a classifier's labels: "precision", "recall" and "f1", None where they are 0/0, and "rows"."""


@dataclass(frozen=True)
class Metric:
    statistics: Callable[[Sequence[Record]], ArrayLike]
    """[records, k]: the numbers that each record contributes."""
    value: Callable[[NDArray[np.float64]], float]
    """From their sums, [k]. A metric that is not `additive`, such as a rank correlation, gets all rows."""
    generates: bool = False
    additive: bool = True
    details: Callable[[NDArray[np.float64]], Mapping[str, Any]] | None = None
    """More for the eval event, which files each entry under its key and then the set's name."""
    mean: bool = False
    """Whether it is the mean of the records' own values, and so a share if each is 0 or 1."""


def ratio(total: str, count: str | None = None, then: Callable[[float], float] = float) -> Metric:
    """The sum of one entry of the records over the sum of another, or over their number."""
    return Metric(
        lambda records: [(record[total], record[count] if count else 1) for record in records],
        lambda sums: then(sums[0] / sums[1]) if sums[1] else float("nan"),
    )
