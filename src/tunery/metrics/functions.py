"""A user's function as a metric: `def metric(prompts, completions, references, **columns)`."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

from tunery.core.errors import TrainingError
from tunery.core.metric import Metric, Record
from tunery.metrics.answers import share

_GIVEN = {"prompts": "prompt", "completions": "answer", "references": "reference"}


def function_metric(name: str, function: Callable[..., Any]) -> Metric:
    """The mean of its numbers, one for each row. None and NaN are left out."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

    def statistics(records: Sequence[Record]) -> list[tuple[float, int]]:
        rows = [record.get("columns", {}) for record in records]
        arguments = {
            column: [row.get(column) for row in rows] for column in {c: None for row in rows for c in row}
        }
        arguments |= {argument: [record.get(key) for record in records] for argument, key in _GIVEN.items()}
        if "all_references" in parameters:
            arguments["all_references"] = [list(record["references"]) for record in records]
        try:
            found = function(
                **{key: value for key, value in arguments.items() if takes_all or key in parameters}
            )
        except Exception as error:
            raise TrainingError(
                f"The metric {name} raised {type(error).__name__}: {error}. Mend it; it can take "
                f"{', '.join(arguments)}, each a list."
            ) from error
        try:
            values = [math.nan if value is None else float(value) for value in found]
        except (TypeError, ValueError):
            values = []
        if len(values) != len(records):
            raise TrainingError(
                f"The metric {name} returned {found!r:.80} for {len(records)} completions. "
                "Return a list with a number or None for each."
            )
        return [(0, 0) if math.isnan(value) else (value, 1) for value in values]

    return Metric(statistics, share, generates=True)
