"""`tunery resume`."""

import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from tunery.core.console import notice
from tunery.core.errors import SettingError
from tunery.devices.accelerators import DEVICE_TYPES, open_device
from tunery.devices.distributed.rendezvous import given_place
from tunery.devices.team import Team
from tunery.evaluation.best import Best
from tunery.evaluation.evaluator import Evaluator
from tunery.loop.distributed import ShardedExecutor
from tunery.loop.update import learning_rate
from tunery.run import records
from tunery.run.assembly import assemble
from tunery.run.base import moved_base
from tunery.run.checkpoints import final_steps, keep_for_good, tidy
from tunery.run.claiming import claimed
from tunery.run.job import Job, check_rewards, reopen_job, warn_of_changed_data, warn_of_unused_changes
from tunery.run.launching import launch
from tunery.run.publishing import rehearse
from tunery.run.trainer import Trainer
from tunery.settings.loading import LIVE, as_plain, make_recipe, merge
from tunery.settings.recipe import Recipe
from tunery.settings.scopes import Scope, keys
from tunery.storage.folder import Run, read_json
from tunery.storage.state import read_state


def resume(run: str | os.PathLike[str], /, **settings: Any) -> Run:
    """Go on from a run's last checkpoint, as if it had never stopped. Keywords change its recipe."""
    run = Run(run)
    return launch(partial(resume_with, run), _changed_recipe(run, settings))


def resume_with(run: Run, recipe: Recipe, team: Team) -> Run:
    """One process's part in `resume`."""
    device = open_device(recipe.device, recipe.precision, team)
    with ExitStack() as stack:
        team.lead(lambda: stack.enter_context(claimed(run.path)))
        team.lead(lambda: tidy(run))
        team.lead(lambda: keep_for_good(run, set()))
        job = reopen_job(run, recipe)
        job.method.check(job, job.stores["train"])
        check_rewards(job, job.stores["train"])
        team.lead(lambda: warn_of_changed_data(job))
        warn_of_unused_changes(job, recipe, make_recipe(run.recipe), job.steps)
        evaluator = Evaluator(job, job.sets["eval"])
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
        elif checkpoint and _out_of_patience(job, checkpoint):
            notice("The run has stopped early. To train on, give a higher --eval.patience, or null.")
        elif done:
            team.lead(lambda: _say_what_changes(run, job, done))
        learner = assemble(job, device, checkpoint)
        team.lead(lambda: rehearse(job, learner.executor, run.path))
        trainer = Trainer(run, job, learner, evaluator)
        if checkpoint:
            trainer.restore(read_state(checkpoint, mapped=isinstance(learner.executor, ShardedExecutor)))
        team.lead(lambda: records.note_resume(run, job, learner.executor))
        trainer.finish()
    return run


def _out_of_patience(job: Job, checkpoint: Path) -> bool:
    best = Best(job.recipe.eval)
    best.load_state_dict(read_json(checkpoint / "state" / "state.json")["best"])
    return best.out_of_patience


def _say_what_changes(run: Run, job: Job, done: int) -> None:
    if (run.path / "model").exists():
        kept = ", ".join(f"checkpoints/step-{step}" for step in final_steps(run) if step in run.checkpoints)
        notice(
            f"The run goes on to step {job.steps:,}, and model/ will then be replaced."
            + f" What it ended with stays: {kept}, which `tunery export --checkpoint` takes." * bool(kept)
        )
    saved = make_recipe(run.recipe)
    before = next((event["lr"] for event in run.metrics if event["step"] == done and "lr" in event), None)
    steps = job.with_settings(steps=saved.steps, epochs=saved.epochs).steps
    after = learning_rate(job.recipe, done + 1, job.steps)
    if before and after != (learning_rate(saved, done + 1, steps) if done < steps else before):
        notice(
            f"The schedule is now that of a run of {job.steps:,} steps, so the rate goes from {before:.3g} "
            f"to {after:.3g}. --lr and --schedule can change that."
        )


def _changed_recipe(run: Run, changes: dict[str, Any]) -> Recipe:
    saved = run.recipe
    if "model" in changes:
        saved["model"] = moved_base(run, changes["model"])
        changes = changes | {"model": saved["model"]}
    if live := [name for name in saved["callbacks"] if name.startswith(LIVE)]:
        saved["callbacks"] = [name for name in saved["callbacks"] if name not in live]
        if "callbacks" not in changes:
            notice(f"Going on without {', '.join(live)}: pass callbacks to tunery.resume to keep them.")
    # The hardware is that of the command that resumes. A ceiling for many may be too low for few.
    saved |= {"devices": 1, "shard": None}
    processes = place.size if (place := given_place()) else make_recipe(merge(saved, changes)).devices
    if processes < read_json(run.path / "run.json")["processes"]:
        saved["memory"] = None
    if saved["device"] != "auto" and not DEVICE_TYPES[saved["device"]].present():
        if "device" not in changes:
            notice(f"There is no {saved['device']} device here, so the device is chosen afresh.")
        saved |= {"device": "auto", "precision": "auto", "memory": None, "compile": None}
    recipe = make_recipe(merge(saved, changes))
    for key in _differences(as_plain(make_recipe(saved)), as_plain(recipe)):
        if not any(key == name or key.startswith(f"{name}.") for name in keys(Recipe, Scope.ADJUSTABLE)):
            raise SettingError(
                f"{key} cannot change in a resume, as it decided what the run has learned. "
                f"To go on with another, start a new run with --model {run.path}."
            )
    return recipe


def _differences(old: object, new: object, key: str = "") -> list[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        pairs = [(name, old.get(name), new.get(name)) for name in old | new]
        return [found for name, a, b in pairs for found in _differences(a, b, f"{key}.{name}".lstrip("."))]
    return [] if old == new else [key]
