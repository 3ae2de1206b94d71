"""`tunery.train` and `tunery.resume`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tunery.checkpoints.saving import save_model
from tunery.checkpoints.state import read_state
from tunery.core.console import notice
from tunery.core.errors import SettingError
from tunery.core.imports import load_function, require
from tunery.devices.brands import open_device
from tunery.evaluation.best import resolve_name
from tunery.evaluation.evaluator import Evaluator
from tunery.models.loading import locate
from tunery.run import writing
from tunery.run.assembly import assemble
from tunery.run.folder import Run
from tunery.run.job import Job, new_job, reopen_job, warn_of_changed_data
from tunery.run.publishing import hand_back
from tunery.run.training import Training
from tunery.settings.loading import LIVE, as_plain, make_recipe, merge, read_yaml
from tunery.settings.recipe import Recipe
from tunery.trackers import check_trackers

CHANGEABLE = (
    *("steps", "epochs", "lr", "schedule", "warmup", "weight_decay", "clip", "max_new_tokens"),
    *("save", "eval.every", "eval.patience", "eval.metrics", "eval.samples", "eval.packing"),
    *("callbacks", "trackers", "log_model", "trust_remote_code"),
    *("device", "precision", "memory", "packing", "share_prefixes", "micro_batch_tokens", "compile"),
)
"""What a resume may change. The other settings decided the examples, or the shape of what was saved."""


def train(recipe: str | os.PathLike[str] | None = None, /, **settings: Any) -> Run:
    """Train a model, and return its run folder. Keywords are recipe keys, and win over the YAML file's.

    run = tunery.train(model="HuggingFaceTB/SmolLM2-135M-Instruct", data="chats.jsonl", lora={"rank": 16})
    """
    wanted = make_recipe(merge(read_yaml(Path(recipe)) if recipe else {}, settings))
    callbacks = _check(wanted)
    device = open_device(wanted.device, wanted.precision)
    folder = writing.new_folder(wanted)
    with writing.claimed(folder):
        writing.refuse_if_taken(folder)
        job = new_job(wanted.model_copy(update={"out": str(folder)}))
        evaluator = _evaluator(job)
        if job.base is None:
            save_model(wanted.model, job.method.tokenizer, folder / "base")
            job.base = locate(str(folder / "base"), None, wanted.trust_remote_code)
        executor = assemble(job, device)
        run = writing.create(folder, job, executor)
        Training(run, job, executor, evaluator, callbacks).finish()
    if not isinstance(wanted.model, str):
        hand_back(wanted.model, executor.network.model, run.model)
    return run


def resume(run: str | os.PathLike[str], /, **settings: Any) -> Run:
    """Go on from a run's last checkpoint, as if it had never stopped. Keywords change its recipe."""
    run = Run(run)
    recipe = _changed_recipe(run, settings)
    callbacks = _check(recipe)
    device = open_device(recipe.device, recipe.precision)
    with writing.claimed(run.path):
        writing.tidy(run)
        job = reopen_job(run, recipe)
        warn_of_changed_data(job)
        evaluator = _evaluator(job)
        done = max(run.checkpoints, default=0)
        if done > job.steps:
            raise SettingError(
                f"steps: {run.path} has done {done} steps already, so it cannot end at {job.steps}."
            )
        checkpoint = run.checkpoints.get(done)
        notice(
            f"Resuming from {checkpoint}." if checkpoint else "The run has no checkpoint, so it starts again."
        )
        if done == job.steps:
            notice(f"All {done} steps are done. To train for longer, give --steps.")
        training = Training(run, job, assemble(job, device, checkpoint), evaluator, callbacks)
        if checkpoint:
            training.restore(read_state(checkpoint))
        writing.write_recipe(run.path, recipe)
        training.finish()
    return run


def _check(recipe: Recipe) -> list[Callable[..., Any]]:
    """Refuse what would otherwise fail after the weights have loaded, and return the callbacks."""
    check_trackers(recipe)
    if recipe.quantize or recipe.optimizer == "adamw8bit":
        require("bitsandbytes", "bitsandbytes")
    return [load_function(callback, "callbacks") for callback in recipe.callbacks]


def _evaluator(job: Job) -> Evaluator:
    evaluator, settings = Evaluator(job.method, job.sets["eval"]), job.recipe.eval
    if settings.best:
        settings = settings.model_copy(update={"best": resolve_name(settings.best, evaluator.names)})
        job.method.recipe = job.recipe.model_copy(update={"eval": settings})
    return evaluator


def _changed_recipe(run: Run, changes: dict[str, Any]) -> Recipe:
    saved = run.recipe
    if live := [name for name in saved["callbacks"] if name.startswith(LIVE)]:
        saved["callbacks"] = [name for name in saved["callbacks"] if name not in live]
        if "callbacks" not in changes:
            notice(f"Going on without {', '.join(live)}: pass callbacks to tunery.resume to keep them.")
    recipe = make_recipe(merge(saved, changes))
    for key in _differences(as_plain(make_recipe(saved)), as_plain(recipe)):
        if not any(key == name or key.startswith(f"{name}.") for name in CHANGEABLE):
            raise SettingError(
                f"{key} cannot change in a resume, as it decided what the run has learned. "
                f"To go on with another, start a new run with --model {run.path}."
            )
    return recipe


def _differences(old: Any, new: Any, key: str = "") -> list[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        pairs = [(name, old.get(name), new.get(name)) for name in old | new]
        return [found for name, a, b in pairs for found in _differences(a, b, f"{key}.{name}".lstrip("."))]
    return [] if old == new else [key]
