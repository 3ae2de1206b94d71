"""The one score that the report leads with, and which run has the best."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tunery.evaluation.best import Best
from tunery.report.folders import RunRecord
from tunery.settings.evaluating import Eval

_TELLING = ("reward", "accuracy", "pearson")
_UNASKED = ("loss", "perplexity", "token_accuracy", "bits_per_byte")
"""Of a model that writes text, any other metric is what the user came for."""


@dataclass(frozen=True)
class Score:
    value: float
    step: int
    untrained: float | None
    interval: list[float] | None
    loss: float
    """On the same set, to break a tie."""


@dataclass(frozen=True)
class Ranking:
    metric: str
    falls: bool
    scores: dict[str, Score]
    """By the run's name, the best first. A run that has no score after training is left out."""
    same_data: bool


def rank(runs: Sequence[RunRecord], ranked_by: str | None = None) -> Ranking | None:
    """By the metric that most runs have, unless they come in order, `ranked_by` one already."""
    wishes = [name for run in runs if (name := _leading(run))]
    if not (
        metric := ranked_by or max(wishes, key=lambda name: sum(name in r.eval for r in runs), default=None)
    ):
        return None
    goals = (_settings(run).get("goal") for run in runs if _settings(run).get("best") == metric)
    sign = Best(Eval(best=metric, goal=next(goals, None))).sign
    found = {run.name: score for run in runs if (score := _score(run, metric))}
    order = sorted(found, key=lambda name: (-sign * found[name].value, found[name].loss))
    scores = found if ranked_by else {name: found[name] for name in order}
    digests = {_digest(run, metric.partition("/")[0]) for run in runs if run.name in scores}
    return Ranking(metric, sign < 0, scores, same_data=len(digests) < 2)


def _settings(run: RunRecord) -> dict[str, Any]:
    return run.recipe.get("eval") or {}


def _leading(run: RunRecord) -> str | None:
    return best if (best := _settings(run).get("best")) in run.eval else most_telling(list(run.eval))


def most_telling(metrics: Sequence[str]) -> str | None:
    """Of the first set's."""
    first = next(iter(metrics), "").partition("/")[0]
    names = {name.partition("/")[2]: name for name in metrics if name.partition("/")[0] == first}
    wanted = [*_TELLING, *(name for name in names if name not in _UNASKED), *names]
    return next((names[name] for name in wanted if name in names), None)


def _score(run: RunRecord, metric: str) -> Score | None:
    """Of the model that the run publishes: its best under `eval.best`, and else its last."""
    if not (series := run.eval.get(metric)):
        return None
    values = series.by_step()
    step, own = max(values), _settings(run)
    if run.best_step in values:
        step = run.best_step
    elif watched := run.eval.get(own.get("best") or ""):
        best = Best(Eval(best=own["best"], goal=own.get("goal")))
        for at, value in watched.by_step().items():
            if at:
                best.update(at, {own["best"]: value})
        step = best.step or step
    if not step or math.isnan(values.get(step, math.nan)):
        return None
    losses = run.eval.get(f"{metric.partition('/')[0]}/loss")
    loss = losses.by_step().get(step, math.inf) if losses else math.inf
    return Score(values[step], step, values.get(0), run.intervals.get(step, {}).get(metric), loss)


def _digest(run: RunRecord, name: str) -> str:
    """Of the rows that were evaluated on. Held-out ones depend on the training data and the seed."""
    data = run.environment.get("data") or {}
    seed = _settings(run).get("holdout_seed")
    held_out = (
        data.get("train"),
        run.recipe.get("seed") if seed is None else seed,
        _settings(run).get("holdout"),
    )
    return str(data.get("eval", {}).get(name) or held_out)
