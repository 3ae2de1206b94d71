"""A user's function as a metric: `def metric(prompts, completions, references, **columns)`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tunery.core.functions import Role, RowFunction
from tunery.core.metric import Metric
from tunery.metrics.answers import share

_METRIC = Role(
    "metric",
    always={"prompts": "prompt", "completions": "answer", "references": "reference"},
    if_named={"all_references": "references"},
)


@dataclass(frozen=True)
class FunctionMetric(Metric):
    """It keeps its function, so that a set can be checked for the columns that it takes."""

    function: RowFunction = field(kw_only=True)


def function_metric(name: str, call: Callable[..., Any]) -> FunctionMetric:
    """The mean of its numbers, one for each row."""
    function = RowFunction(_METRIC, name, call)
    return FunctionMetric(
        lambda records: counted(function(records)), share, generates=True, function=function
    )


def counted(values: ArrayLike) -> NDArray[np.float64]:
    """[values, 2]: the statistics of a mean that leaves NaN out."""
    return np.column_stack([np.nan_to_num(values), ~np.isnan(values)])
