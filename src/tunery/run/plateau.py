"""Telling the user that a run is not learning, and which setting to try."""

import math
from collections.abc import Sequence

import numpy as np

from tunery.core.console import warn
from tunery.core.types import Event, Numbers
from tunery.loop.update import warmup_steps
from tunery.methods.method import Resolved
from tunery.settings.optimizing import Optimizing

_FEWEST_STEPS, _FEWEST_VALUES = 20, 8
"""Shorter runs are not judged: their noise cannot be told from their trend."""
_LEAST_GAIN = {"loss": 0.01, "reward": 0.1}
"""Relative to the start. A reward is sampled, so chance moves it further."""
_SMALL_KL = 0.05
_FACTOR = 5


def early_check(settings: Optimizing, steps: int) -> int:
    """The step after which a long run is first judged. Every run is judged at its end."""
    return warmup_steps(settings, steps) + max(100, steps // 10)


def warn_of_plateau(job: Resolved, events: Sequence[Event]) -> None:
    name, sign = ("reward", 1) if job.rewards else ("loss", -1)
    steps = [event for event in events if event["event"] == "train"]
    rollout = job.recipe.rollout
    # The updates on one rollout all log its reward.
    stride = (
        (rollout.passes or 1) * math.ceil((rollout.size or 1) / job.recipe.batch_size) if job.rewards else 1
    )
    values = np.array([step[name] for step in steps[::stride] if step.get(name) is not None])
    if len(steps) < _FEWEST_STEPS or len(values) < _FEWEST_VALUES or not job.recipe.lr:
        return
    if _rises(sign * values, _LEAST_GAIN["loss"]) or _evaluation_improved(events, name, sign):
        return
    quarter = len(values) // 4
    if job.rewards:
        advice = _rl_advice(job, steps[-len(steps) // 4 :])
    elif _rises(values, _LEAST_GAIN["loss"]):
        advice = f"Try --lr {job.recipe.lr / _FACTOR:.1g}."
    else:
        advice = (
            f"Try --lr {job.recipe.lr * _FACTOR:.1g} (or {job.recipe.lr / _FACTOR:.1g}, if you have already "
            "raised it), and check the trained tokens with `tunery inspect`."
        )
    warn(
        f"This run is not learning: in {len(steps)} steps the {name} went from {values[:quarter].mean():.3g} "
        f"to {values[-quarter:].mean():.3g}, which is no clear improvement. {advice}"
    )


def _rises(values: Numbers, least: float) -> bool:
    """Whether the last quarter is two standard errors above the first, or above the very first values."""
    quarter = len(values) // 4
    # From neighbours, so that a trend is not taken for noise, and after the start, where a loss is steepest.
    noise = np.diff(values[quarter:]).std() / math.sqrt(2)
    for count in (2, quarter):
        start, error = values[:count].mean(), noise * math.sqrt(1 / count + 1 / quarter)
        if values[-quarter:].mean() - start > max(2 * error, least * abs(start)):
            return True
    return False


def _evaluation_improved(events: Sequence[Event], name: str, sign: int) -> bool:
    """Its rows are the same each time, so it can show a gain that the batches' noise hides."""
    scores = [event["metrics"] for event in events if event["event"] == "eval"] or [{}]
    pairs = ((first, scores[-1].get(key)) for key, first in scores[0].items() if key.endswith(f"/{name}"))
    return any(
        sign * (last - first) > _LEAST_GAIN[name] * abs(first)
        for first, last in pairs
        if first is not None and last is not None
    )


def _rl_advice(job: Resolved, latest: Sequence[Event]) -> str:
    recipe = job.recipe
    if recipe.method == "grpo" and np.mean([step["equal_groups"] for step in latest]) > 0.8:
        return "Most groups have equal rewards. Try partial credit, or a larger --rollout.group."
    flag, size = (
        ("--trpo.max-kl", recipe.trpo.max_kl) if recipe.method == "trpo" else ("--lr", recipe.lr or 0)
    )
    # A value that is not finite is logged as null.
    if (kl := np.median([math.inf if step["kl"] is None else step["kl"] for step in latest])) < _SMALL_KL:
        penalty = " and --kl 0" if recipe.kl.coefficient else ""
        if recipe.kl.target:  # it cannot go with a coefficient of 0
            penalty = f" and --kl.target {recipe.kl.target * _FACTOR:.2g}"
        return f"The model has hardly changed (KL {kl:.2g}). Try {flag} {size * _FACTOR:.1g}{penalty}."
    return (
        f"The model has changed (KL {kl:.2g}), so the updates may be too noisy. "
        f"Try {flag} {size / _FACTOR:.1g}, or --batch-size {4 * recipe.batch_size} "
        f"--rollout.size {4 * (recipe.rollout.size or 0)}."
    )
