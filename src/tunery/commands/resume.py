"""`tunery resume`: continuing a run, in its own folder or in a fork."""

import os
from collections.abc import Collection
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from tunery.core.console import notice
from tunery.core.errors import SettingError, StorageError
from tunery.core.paths import output_path
from tunery.devices.accelerators import open_device
from tunery.devices.team import Team
from tunery.evaluation.best import Best
from tunery.evaluation.evaluator import Evaluator
from tunery.loop.distributed import ShardedExecutor
from tunery.loop.update import learning_rate
from tunery.run.assembly import assemble
from tunery.run.folder import records
from tunery.run.folder.checkpoints import final_steps, keep_for_good, tidy
from tunery.run.folder.final_model import rehearse
from tunery.run.folder.lock import claim_new, claimed, has_begun
from tunery.run.job import Job, check_rewards, reopen_job, warn_of_changed_data, warn_of_unused_changes
from tunery.run.launch import launch
from tunery.run.resume.eval_sets import BEST_ROUND, best_round, keep_sets, rescore, with_sets
from tunery.run.resume.fork import copy_run, earlier_fork
from tunery.run.resume.overrides import change
from tunery.run.trainer import Trainer
from tunery.settings.loading import make_recipe, make_settings
from tunery.settings.recipe import Destination, Recipe
from tunery.storage.folder import Run, plain_state
from tunery.storage.state import read_state


def resume(run: str | os.PathLike[str], /, *, checkpoint: str | int | None = None, **settings: Any) -> Run:
    """Resume from a run's last checkpoint, as if it had never stopped. Keywords change its recipe.

    With `out`, a fork starts from any `checkpoint` (best, last or a step), and `run` stays as it is.

    tunery.resume("runs/chat", checkpoint=200, out="runs/slower", lr=1e-5)
    """
    run = Run(run)
    own = {key: settings.pop(key) for key in Destination.model_fields if key in settings}
    where = make_settings(Destination, {"out": run.path} | own)
    out = output_path(where.out or run.path, "--out")
    if out == run.path.resolve():
        if checkpoint not in (None, "last") or where.overwrite:
            raise SettingError(
                f"{'--overwrite' if where.overwrite else '--checkpoint'} is for a fork, which leaves "
                f"{run.path} as it is. Name the new run with --out."
            )
    elif out.is_relative_to(run.path.resolve()):
        raise SettingError(f"out: {out} is inside {run.path}, which a fork leaves as it is. Give another.")
    elif where.overwrite and run.path.resolve().is_relative_to(out):
        raise SettingError(f"overwrite: {out} holds {run.path}, which a fork leaves as it is. Give another.")
    elif where.resume and has_begun(out):
        run = earlier_fork(run, checkpoint, out)
    else:
        asked = change(run, settings)
        recipe = asked.recipe.changed(out=where.out, overwrite=where.overwrite)
        which = "last" if checkpoint is None else checkpoint
        return launch(partial(fork_with, run, which, given_sets=asked.given_sets), recipe)
    asked = change(run, settings)
    return launch(partial(resume_with, run, given_sets=asked.given_sets), asked.recipe)


def resume_with(
    run: Run, recipe: Recipe, team: Team, given_sets: Collection[str] = (), pause: int | None = None
) -> Run:
    """One process's part in `resume`."""
    with ExitStack() as stack:
        team.lead(lambda: stack.enter_context(claimed(run.path)))
        if not team.lead(lambda: has_begun(run.path)):
            raise StorageError(f"{run.path} is a fork that was stopped as it began. Give its command again.")
        team.lead(lambda: tidy(run))
        team.lead(lambda: keep_for_good(run, set()))
        return _go_on(run, recipe, team, given_sets, pause)


def fork_with(source: Run, which: str | int, recipe: Recipe, team: Team, given_sets: Collection[str]) -> Run:
    with claim_new(recipe, team) as folder:
        return _go_on(team.lead(lambda: copy_run(source, which, folder)), recipe, team, given_sets, None)


def _go_on(run: Run, recipe: Recipe, team: Team, given_sets: Collection[str], pause: int | None) -> Run:
    device, before = open_device(recipe.device, recipe.precision, team), make_recipe(run.recipe)
    job, added = team.in_turn(partial(with_sets, reopen_job(run, recipe), before.eval, given_sets))
    job.method.check(job, job.stores["train"])
    check_rewards(job, job.stores["train"])
    team.lead(lambda: warn_of_changed_data(job))
    warn_of_unused_changes(job, recipe, before, job.steps)
    evaluator = Evaluator(job, job.sets["eval"])
    if added or job.recipe.eval.best not in (None, *evaluator.names):
        job = job.with_settings(eval=evaluator.settings)
    done = team.lead(lambda: max(run.checkpoints, default=0))
    if done > job.steps:
        raise SettingError(
            f"steps: {run.path} has done {done} steps already, so it cannot end at {job.steps}."
        )
    checkpoint = run.checkpoint(done) if done else None
    notice(f"Resuming from {checkpoint}." if checkpoint else "The run has no checkpoint, so it starts again.")

    number, rescored = team.lead(lambda: best_round(run, before.eval, job.recipe.eval, added)), None
    if checkpoint and plain_state(checkpoint).get(BEST_ROUND, 0) != number:
        rescored = team.lead(lambda: rescore(run, job, evaluator, checkpoint, number, team))
    if done == job.steps:
        notice(f"All {done} steps are done. To train for longer, give --steps.")
    elif checkpoint and not rescored and _out_of_patience(job, checkpoint):
        notice("The run has stopped early. To continue, give a higher --eval.patience, or null.")
    elif done:
        team.lead(lambda: _say_what_changes(run, job, done))

    learner = assemble(job, device, checkpoint)
    team.lead(lambda: rehearse(job, learner.executor, run.path))
    trainer = Trainer(run, job, learner, evaluator)
    if checkpoint:
        state = read_state(checkpoint, mapped=isinstance(learner.executor, ShardedExecutor))
        state |= rescored.state if rescored else {}
        trainer.restore(state, new_sets=bool(added) and not (rescored and rescored.events))
        del state  # or a second copy of the optimizer would stay in memory

    def record() -> None:
        """Only now does the folder change."""
        records.amend(run, **{BEST_ROUND: number})
        keep_sets(run, job, added)
        if checkpoint and rescored:
            rescored.keep(run, checkpoint)
        records.note_resume(run, job, learner.executor)

    team.lead(record)
    trainer.finish(pause)
    return run


def _out_of_patience(job: Job, checkpoint: Path) -> bool:
    best = Best(job.recipe.eval)
    best.load_state_dict(plain_state(checkpoint)["best"])
    return best.out_of_patience


def _say_what_changes(run: Run, job: Job, done: int) -> None:
    if (run.path / "model").exists():
        kept = ", ".join(f"checkpoints/step-{step}" for step in final_steps(run) if step in run.checkpoints)
        notice(
            f"The run continues to step {job.steps:,}, and model/ will then be replaced."
            + f" What it ended with stays: {kept}, which `tunery export --checkpoint` takes." * bool(kept)
        )
    saved = make_recipe(run.recipe)
    before = next((event["lr"] for event in run.metrics if event["step"] == done and "lr" in event), None)
    steps = job.with_settings(steps=saved.steps, epochs=saved.epochs).steps
    after = learning_rate(job.recipe, done + 1, job.steps)
    if before and after != (learning_rate(saved, done + 1, steps) if done < steps else before):
        notice(
            f"The schedule is now that of a run of {job.steps:,} steps, so the learning rate goes "
            f"from {before:.3g} to {after:.3g}. --lr and --schedule can change that."
        )
