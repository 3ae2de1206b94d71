"""`tunery.train` and `tunery.resume`."""

import copy
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tunery.checkpoints.saving import save_model
from tunery.checkpoints.state import read_state
from tunery.core.console import notice
from tunery.core.errors import DataError, SettingError, StorageError
from tunery.core.imports import load_function, require
from tunery.devices.brands import BRANDS, open_device
from tunery.devices.joining import given_place
from tunery.devices.team import Team
from tunery.evaluation.best import resolve_name
from tunery.evaluation.evaluator import Evaluator
from tunery.loop.teamwork import ShardedExecutor
from tunery.metrics import check_metrics
from tunery.models.loading import locate
from tunery.run import writing
from tunery.run.assembly import assemble
from tunery.run.folder import Run, read_json
from tunery.run.job import Job, new_job, reopen_job, warn_of_changed_data
from tunery.run.launch import carried, on_every_process
from tunery.run.publishing import hand_back
from tunery.run.training import Training
from tunery.settings.loading import LIVE, as_plain, make_recipe, merge, read_yaml
from tunery.settings.recipe import Recipe
from tunery.trackers import check_trackers

CHANGEABLE = (
    *("steps", "epochs", "lr", "schedule", "warmup", "weight_decay", "clip", "max_new_tokens"),
    *("save", "eval.every", "eval.patience", "eval.metrics", "eval.samples", "eval.packing"),
    *("callbacks", "trackers", "log_model", "trust_remote_code", "rewards"),
    *("device", "devices", "shard", "precision", "memory"),
    *("packing", "share_prefixes", "micro_batch_tokens", "compile"),
)
"""What a resume may change. The other settings decided the examples, or the shape of what was saved."""


def train(recipe: str | os.PathLike[str] | None = None, /, **settings: Any) -> Run:
    """Train a model, and return its run folder. Keywords are recipe keys, and win over the YAML file's.

    run = tunery.train(model="HuggingFaceTB/SmolLM2-135M-Instruct", data="chats.jsonl", lora={"rank": 16})
    """
    wanted = make_recipe(merge(read_yaml(Path(recipe)) if recipe else {}, settings))
    return _everywhere(train_with, wanted)


def resume(run: str | os.PathLike[str], /, **settings: Any) -> Run:
    """Go on from a run's last checkpoint, as if it had never stopped. Keywords change its recipe."""
    run = Run(run)
    return _everywhere(partial(resume_with, run), _changed_recipe(run, settings))


def train_with(recipe: Recipe, team: Team) -> Run:
    """One process's part in `train`."""
    device = open_device(recipe.device, recipe.precision, team)
    with ExitStack() as stack:

        def claim() -> Path:
            folder = writing.new_folder(recipe)
            stack.enter_context(writing.claimed(folder))
            writing.refuse_if_taken(folder)
            return folder

        folder = team.lead(claim)
        job = _same_job(recipe.model_copy(update={"out": str(folder)}), team)
        evaluator = _evaluator(job)
        if job.base is None:
            team.lead(lambda: save_model(recipe.model, job.method.tokenizer, folder / "base"))
            job.base = locate(str(folder / "base"), None, recipe.trust_remote_code)
        executor = assemble(job, device)
        run = team.lead(lambda: writing.create(folder, job, executor))
        job.read_from(run)
        Training(run, job, executor, evaluator, _callbacks(recipe, team)).finish()
    if not isinstance(recipe.model, str) and team.leads:
        hand_back(recipe.model, executor.network.model if team.size == 1 else recipe.model, run.model)
    return run


def resume_with(run: Run, recipe: Recipe, team: Team) -> Run:
    """One process's part in `resume`."""
    device = open_device(recipe.device, recipe.precision, team)
    with ExitStack() as stack:
        team.lead(lambda: stack.enter_context(writing.claimed(run.path)))
        team.lead(lambda: writing.tidy(run))
        job = reopen_job(run, recipe)
        job.method.check(job.stores["train"])
        team.lead(lambda: warn_of_changed_data(job))
        evaluator = _evaluator(job)
        done = team.lead(lambda: max(run.checkpoints, default=0))
        if done > job.steps:
            raise SettingError(
                f"steps: {run.path} has done {done} steps already, so it cannot end at {job.steps}."
            )
        checkpoint = run.checkpoint(done) if done else None
        notice(
            f"Resuming from {checkpoint}." if checkpoint else "The run has no checkpoint, so it starts again."
        )
        if done == job.steps:
            notice(f"All {done} steps are done. To train for longer, give --steps.")
        executor = assemble(job, device, checkpoint)
        training = Training(run, job, executor, evaluator, _callbacks(recipe, team))
        if checkpoint:
            training.restore(read_state(checkpoint, mapped=isinstance(executor, ShardedExecutor)))
        team.lead(lambda: writing.note_resume(run, job.recipe, executor))
        training.finish()
    return run


def _everywhere(work: Callable[[Recipe, Team], Run], recipe: Recipe) -> Run:
    # Refuse what would otherwise fail after the processes have started, or the weights have loaded.
    check_trackers(recipe)
    check_metrics(recipe.eval.metrics)
    if recipe.quantize or recipe.optimizer == "adamw8bit":
        require("bitsandbytes", "bitsandbytes")
    _callbacks(recipe, Team())
    return on_every_process(
        partial(work, recipe), recipe.device, recipe.devices, lambda: partial(work, _for_others(recipe))
    )


def _for_others(recipe: Recipe) -> Recipe:
    """What the other processes need. Callbacks stay here, and a live model's weights go by the run folder."""
    model = recipe.model
    if isinstance(model, torch.nn.Module):
        hollow = {id(p): torch.nn.Parameter(p.to("meta"), p.requires_grad) for p in model.parameters()}
        model = copy.deepcopy(model, hollow)
    recipe = recipe.model_copy(update={"model": model, "callbacks": []})
    for key, value in recipe:
        carried(value, key)  # to name the setting that cannot be sent
    return recipe


def _same_job(recipe: Recipe, team: Team) -> Job:
    """The first process fills the caches. The others find them full, or fill their own machine's once."""
    if team.size == 1:
        return new_job(recipe)
    first: list[Job] = []

    def prepare() -> str | None:
        first.append(new_job(recipe))
        return first[0].recipe.date

    date = team.lead(prepare)
    if not Path(str(recipe.out)).is_dir():
        raise StorageError(f"{recipe.out} is missing on this machine. Give an --out that all machines share.")
    job = first[0] if first else new_job(recipe.model_copy(update={"date": date}))
    digests = [[store.account.digest for store in stores.values()] for stores in job.stores.values()]
    found = team.gather((digests, job.base and job.base.revision, job.steps, recipe.seed, recipe.batch_size))
    if odd := [rank for rank, theirs in enumerate(found) if theirs != found[0]]:
        raise DataError(
            f"Process {odd[0]} has other data, or another model or recipe, than the first. Give every "
            "machine the same files and command. A function must yield the same rows each time."
        )
    return job


def _callbacks(recipe: Recipe, team: Team) -> list[Callable[..., Any]]:
    return [load_function(callback, "callbacks") for callback in recipe.callbacks if team.leads]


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
    # The hardware is that of the command that resumes. A ceiling for many may be too low for few.
    saved |= {"devices": 1, "shard": None}
    processes = place.size if (place := given_place()) else make_recipe(merge(saved, changes)).devices
    if processes < read_json(run.path / "run.json")["processes"]:
        saved["memory"] = None
    if saved["device"] != "auto" and not BRANDS[saved["device"]].present():
        if "device" not in changes:
            notice(f"There is no {saved['device']} device here, so the device is chosen afresh.")
        saved |= {"device": "auto", "precision": "auto", "memory": None, "compile": None}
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
