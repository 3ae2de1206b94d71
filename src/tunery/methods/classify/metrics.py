"""A classifier's metrics, defined as scikit-learn and SciPy define them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tunery.core.metric import Classes, Metric, Record
from tunery.core.types import Numbers
from tunery.data.schema.labels import Task

_LARGEST_CONFUSION = 200
"""With more labels, nobody could read the matrix, and it would swell metrics.jsonl."""


def label_metrics(task: Task) -> dict[str, Metric]:
    """Each reads a record's "label" and "prediction"."""
    if task.kind == "regression":

        def pairs(records: Sequence[Record]) -> list[tuple[float, float]]:
            return [(float(record["label"]), record["prediction"]) for record in records]

        return {
            "pearson": Metric(pairs, lambda rows: _correlation(*rows.T), additive=False),
            "spearman": Metric(pairs, lambda rows: _correlation(*map(_ranks, rows.T)), additive=False),
        }

    def counted(value: Callable[[Numbers, Numbers, Numbers], float]) -> Metric:
        return Metric(partial(_counts, task), lambda sums: value(*sums.reshape(3, -1)))

    def f1(labels: slice) -> Metric:
        metric = counted(lambda *counts: _macro_f1(*(each[labels] for each in counts)))
        return replace(metric, details=lambda sums: {"classes": _classes(task, sums)})

    if task.kind == "multi_label":
        return {
            "accuracy": _exact(task),
            "f1": f1(slice(None)),
            "f1_micro": counted(lambda *counts: _macro_f1(*(each.sum(keepdims=True) for each in counts))),
        }
    binary = len(task.labels) == 2
    return {
        "accuracy": _with_confusion(task) if len(task.labels) <= _LARGEST_CONFUSION else _exact(task),
        "f1": f1(slice(1 if binary else 0, None)),
        "matthews": counted(_matthews),
    }


def _flags(task: Task, records: Sequence[Record]) -> list[Numbers]:
    """The true and the predicted labels, each [records, labels]."""
    return [
        np.array([task.target(record[key]) for record in records], np.float64).reshape(-1, len(task.labels))
        for key in ("label", "prediction")
    ]


def _counts(task: Task, records: Sequence[Record]) -> Numbers:
    """For each label, whether it is true, whether it is predicted, and whether both."""
    true, predicted = _flags(task, records)
    return np.hstack([true, predicted, true * predicted])


def _classes(task: Task, sums: Numbers) -> Classes:
    return {
        label: {
            "precision": both / predicted if predicted else None,
            "recall": both / true if true else None,
            "f1": 2 * both / (true + predicted),
            "rows": int(true),
        }
        for label, (true, predicted, both) in zip(task.labels, sums.reshape(3, -1).T.tolist(), strict=True)
        if true or predicted
    }


def _exact(task: Task) -> Metric:
    return Metric(
        lambda records: [(row.all(), 1) for row in np.equal(*_flags(task, records))],
        lambda sums: _share(*sums),
        mean=True,
    )


def _with_confusion(task: Task) -> Metric:
    size = len(task.labels)

    def cells(records: Sequence[Record]) -> Numbers:
        true, predicted = _flags(task, records)
        return (true[:, :, None] * predicted[:, None]).reshape(-1, size * size)

    return Metric(
        cells,
        lambda sums: _share(sums.reshape(size, size).trace(), sums.sum()),
        details=lambda sums: {
            "confusion": {
                "labels": list(task.labels),
                "counts": sums.reshape(size, size).astype(int).tolist(),
            }
        },
        mean=True,
    )


def _share(part: float, whole: float) -> float:
    return float(part / whole) if whole else 0.0


def _macro_f1(true: Numbers, predicted: Numbers, both: Numbers) -> float:
    """The mean over the labels that occur or are predicted."""
    seen = true + predicted > 0
    return _share((2 * both[seen] / (true + predicted)[seen]).sum(), seen.sum())


def _matthews(true: Numbers, predicted: Numbers, both: Numbers) -> float:
    rows = true.sum()
    spread = (rows**2 - true @ true) * (rows**2 - predicted @ predicted)
    return _share(both.sum() * rows - true @ predicted, np.sqrt(spread))


def _correlation(first: Numbers, second: Numbers) -> float:
    varied = len(first) > 1 and np.ptp(first) and np.ptp(second)
    return float(np.corrcoef(first, second)[0, 1]) if varied else float("nan")


def _ranks(values: Numbers) -> Numbers:
    """Equal values share the mean of their ranks."""
    _, groups, sizes = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(sizes) - (sizes - 1) / 2)[groups]
