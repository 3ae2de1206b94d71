"""`tunery.evaluate`: checkpoints or any model, on a run's own sets or on new data."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rich.progress import Progress

from tunery.core.console import console, notice, warn
from tunery.core.errors import DataError, ModelError
from tunery.core.metric import Classes
from tunery.devices.accelerators import open_device
from tunery.devices.device import Device
from tunery.evaluation.evaluator import Evaluator
from tunery.run.assembly import assemble_for_scoring
from tunery.run.inference import eval_output
from tunery.run.inference.targets import Target, find_run, open_model, open_run, run_reading
from tunery.run.job import Job
from tunery.settings.data import Reading
from tunery.settings.loading import merge
from tunery.storage.folder import Run, holding_checkpoints


@dataclass(frozen=True)
class Result:
    target: Target
    metrics: Mapping[str, float]
    intervals: Mapping[str, list[float] | None] = field(default_factory=dict)
    classes: Mapping[str, Classes] = field(default_factory=dict)
    """Of a classifier, by set."""

    def as_json(self) -> dict[str, Any]:
        metrics = {name: value if math.isfinite(value) else None for name, value in self.metrics.items()}
        found = {"checkpoint": self.target.name, "step": self.target.step, "metrics": metrics}
        return found | ({"classes": self.classes} if self.classes else {})


def evaluate(
    run_or_model: Any,
    /,
    checkpoint: str | int | None = None,
    data: Any = None,
    metrics: Any = None,
    *,
    untrained: bool = False,
    to: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> list[dict[str, Any]]:
    """Score a run's `checkpoint` (best, last, all or a step), or a model. Other keywords are recipe keys.

    Returns `{"checkpoint", "step", "metrics": {"SET/NAME": value}}` for each, after the `untrained` model's
    if that is asked for. Each prediction is written under `to`, by default the run's `predictions/`.
    The model may be a live one, which is left as it was.

    tunery.evaluate("runs/maths", checkpoint="all", data="test.jsonl", metrics=["exact_match"])
    """
    given = {key: value for key, value in (("data", data), ("metrics", metrics)) if value is not None}
    return [result.as_json() for result in results(run_or_model, checkpoint, untrained, to, given | settings)]


def results(
    run_or_model: object,
    checkpoint: str | int | None,
    untrained: bool,
    to: str | os.PathLike[str] | None,
    settings: Mapping[str, Any],
) -> list[Result]:
    """What `evaluate` returns, with confidence intervals."""
    settings = merge(
        {}, {"eval.metrics" if key == "metrics" else key: value for key, value in settings.items()}
    )
    run, checkpoint = find_run(run_or_model, checkpoint)
    with holding_checkpoints(run):
        job, targets = _open(run, checkpoint, settings) if run else open_model(run_or_model, settings)
        return _score_all(run, job, targets, untrained, to)


def _score_all(
    run: Run | None, job: Job, targets: list[Target], untrained: bool, to: str | os.PathLike[str] | None
) -> list[Result]:
    evaluator = Evaluator(job, job.sets["eval"])
    device = open_device(job.recipe.device, job.recipe.precision)
    destination = eval_output.destination(to, run)
    if not evaluator.names:
        notice("The rows have no labels, so they are predicted and not scored.")
        untrained = False  # its guesses would only mix with the real predictions
    with eval_output.writer(destination) as write:
        score = partial(_score, job, evaluator, device, write)
        found = [score(target) for target in targets]
        if untrained and run and job.base and all(target.step for target in targets):
            try:
                found.insert(0, score(Target(job.base.name, 0)))
            except ModelError as error:
                warn(f"The untrained model is left out. {error}")
    notice(f"The predictions are in {destination}")
    return found


def _open(run: Run, checkpoint: str | int, settings: dict[str, Any]) -> tuple[Job, list[Target]]:
    """New rows that cannot be read may be sound, and only laid out unlike the run's."""
    saved = run.recipe | run_reading(run.recipe)
    kept = [
        key for key in Reading.model_fields if key not in (*settings, "system") and saved[key] is not None
    ]
    try:
        return open_run(run, checkpoint, settings)
    except DataError as error:
        if not kept:
            raise
        used = "; ".join(f"{key}: {saved[key]}" for key in kept)
        drop = " --format null drops the function." if "format" in kept else ""
        raise DataError(
            f"{error}\nNew rows are read as the run's were ({used}). Flags override that.{drop}"
        ) from error


def _score(
    job: Job, evaluator: Evaluator, device: Device, write: eval_output.Write, target: Target
) -> Result:
    device.release_memory()
    learner = assemble_for_scoring(job, device, target.folder)
    notice(f"Evaluating {target.label} on {device}.")
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Evaluating")
        event, *_ = evaluator.run(
            learner,
            lambda done, total: bar.update(task, completed=done, total=total),
            predicted=partial(write, target),
            intervals=True,
        )
    return Result(target, event["metrics"], event.get("intervals", {}), event.get("classes", {}))
