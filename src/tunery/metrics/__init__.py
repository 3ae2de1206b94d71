"""Metrics of generated text, by name or as a user's function. They serve evaluation and RL rewards."""

import re
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np

from tunery.core.errors import SettingError
from tunery.core.imports import function_name, is_reference, load_function
from tunery.core.metric import Metric
from tunery.core.spelling import did_you_mean
from tunery.metrics import answers, overlap
from tunery.metrics.functions import FunctionMetric, function_metric

_ROUGE = ("rouge1", "rouge2", "rougeL")
NEED_REFERENCES = ("exact_match", "f1", "bleu", "chrf", *_ROUGE, "tool_call_match")
_DISTINCT = {f"distinct-{n}": n for n in range(1, 5)}
NAMES = (*NEED_REFERENCES, "valid_json", *_DISTINCT)
"""The metrics that can be asked for by name. `rouge` stands for its three."""


def _makers(answer_pattern: str | None, single: bool) -> dict[str, Callable[[], Metric]]:
    return {
        "exact_match": partial(answers.exact_match, answer_pattern),
        "f1": answers.token_f1,
        "bleu": partial(overlap.bleu, single),
        "chrf": overlap.chrf,
        **{name: partial(overlap.rouge, name) for name in _ROUGE},
        "tool_call_match": answers.tool_call_match,
        "valid_json": answers.valid_json,
        **{name: partial(answers.distinct, n) for name, n in _DISTINCT.items()},
    }


def check_metrics(wanted: Sequence[str | Callable[..., Any]]) -> None:
    """Fail on a missing package now. Other names may be a method's own, which are not known yet."""
    find_metrics([item for item in wanted if isinstance(item, str) and (item == "rouge" or spelled(item))])


def find_metrics(
    wanted: Sequence[str | Callable[..., Any]],
    answer_pattern: str | None = None,
    reported: Collection[str] = (),
) -> dict[str, Metric]:
    """Those of `eval.metrics` that are not `reported` anyway, good for one pass over one set."""
    makers = _makers(answer_pattern, single=False)
    found: dict[str, Metric] = {}
    for item in wanted:
        if callable(item) or is_reference(item):
            name, function = function_name(item), load_function(item, "eval.metrics")
            if name in found or name in reported:
                raise _named_twice(name)
            found[name] = function_metric(name, function)
        elif item not in reported and spelled(item) not in reported:
            for name in _ROUGE if item == "rouge" else [_known(item, "eval.metrics", ["rouge", *reported])]:
                if isinstance(found.get(name), FunctionMetric):
                    raise _named_twice(name)
                found[name] = makers[name]()
    return found


def scorer(name: str, answer_pattern: str | None = None) -> Callable[..., list[float | None]]:
    """The metric as `score(completions, references)`: its value for each completion alone, or None.

    Each completion has one reference, a list of them, or None.
    """
    make = _makers(answer_pattern, single=True)[_known(name, "rewards", [])]
    make()  # a missing package or a broken pattern shows now

    def score(completions: Sequence[str], references: Sequence[Any] | None = None) -> list[float | None]:
        values: list[float | None] = []
        for completion, given in zip(completions, references or [None] * len(completions), strict=True):
            listed = [] if given is None else given if isinstance(given, list | tuple) else [given]
            metric, record = make(), {"answer": completion, "references": [str(text) for text in listed]}
            value = metric.value(np.asarray(metric.statistics([record]), np.float64)[0])
            values.append(None if np.isnan(value) else float(value))
        return values

    return score


def spelled(name: str) -> str | None:
    """The one of `NAMES` that differs from `name` only in case, dashes and underscores."""
    bare = partial(re.sub, "[-_]", "")
    return next((each for each in NAMES if bare(each.lower()) == bare(name.lower())), None)


def _named_twice(name: str) -> SettingError:
    return SettingError(f"eval.metrics: two metrics are called '{name}'. Rename the function.")


def _known(name: str, setting: str, others: Sequence[str]) -> str:
    if found := spelled(name):
        return found
    known = [*NAMES, *others]
    near = did_you_mean(name, known)
    raise SettingError(
        f"{setting}: there is no metric '{name}'.{near} Choose from {', '.join(known)}, "
        "or give a function as file.py:name."
    )
