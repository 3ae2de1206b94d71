"""A resume that evaluates on other sets, or chooses its best checkpoint by another score."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from itertools import count
from pathlib import Path
from typing import Any

from tunery.core.console import notice
from tunery.core.types import Event
from tunery.data.readers import open_source
from tunery.devices.accelerators import open_device
from tunery.devices.team import Team
from tunery.evaluation.best import Best
from tunery.evaluation.evaluator import Evaluator
from tunery.methods.method import Resolved
from tunery.run.assembly import assemble_for_scoring
from tunery.run.folder.checkpoints import keep_for_good
from tunery.run.folder.records import amend, write_events
from tunery.run.holdout import warn_of_overlap
from tunery.run.job import Job, is_at_hand, job_of, prepare_eval, store_numbers, store_path
from tunery.settings.data import Source
from tunery.settings.evaluating import Eval
from tunery.settings.loading import as_plain
from tunery.storage.folder import Run, plain_state, read_json, record_of
from tunery.storage.staging import write_text
from tunery.storage.state import amend_state

BEST_ROUND = "best_round"
"""How often the meaning of `eval.best` has changed. A checkpoint of another round has an outdated best."""


def with_sets(job: Job, before: Eval, given: Collection[str]) -> tuple[Job, list[str]]:
    """The job with the sets of its recipe, and the names of those that the run has no copy of.

    A set that is `given` by the command is looked at again, as its file may have been edited.
    """
    own, sources = job.stores["eval"], job.recipe.eval_sources

    def is_kept(name: str, source: Source) -> bool:
        if name not in own or name not in before.data:
            return False
        old, new = as_plain(before.data[name]), as_plain(source)
        if old == new and not (name in given and is_at_hand(source)):
            return True
        if old | {"path": None} != new | {"path": None}:
            return False
        rows, store = open_source(sources[name], evaluation=True), own[name]
        return rows.digest() == store.account.digest and not store.changed_images(list(map(str, rows.files)))

    added = [name for name, source in job.recipe.eval.data.items() if not is_kept(name, source)]
    if not added and sources.keys() == own.keys():
        return job, []
    rows = {name: open_source(sources[name], evaluation=True) for name in added}
    new = prepare_eval(job, rows, job.stores["train"])
    warn_of_overlap(job, job.sets["train"], new, new_run=False)
    stores = {**job.stores, "eval": {name: {**own, **new}[name] for name in sources}}
    resolved = Resolved(**{field.name: getattr(job, field.name) for field in fields(Resolved)})
    return job_of(resolved, stores, job.held_out), added


def keep_sets(run: Run, job: Job, added: Collection[str]) -> None:
    """A new set gets a new file, so that the run is whole whenever this is cut off."""
    record, stores = record_of(run), job.stores["eval"]
    numbers = store_numbers(record, "eval")
    if not added and numbers.keys() == stores.keys():
        return
    for name in added:
        numbers[name] = next(
            number for number in count() if not store_path(run.path, "eval", number).exists()
        )
        stores[name].link(store_path(run.path, "eval", numbers[name]))
    accounts = {name: vars(store.account) for name, store in stores.items()}
    file = run.path / "data.json"
    write_text(file, json.dumps(read_json(file) | {"eval": accounts}, indent=1))
    digests = record["data"] | {"eval": {name: store.account.digest for name, store in stores.items()}}
    amend(run, data=digests, eval_files={name: numbers[name] for name in stores})


def best_round(run: Run, before: Eval, now: Eval, added: Collection[str]) -> int:
    replaced = any((now.best or "").startswith(f"{name}/") for name in added)
    changed = replaced or (before.best, Best(before).sign) != (now.best, Best(now).sign)
    return record_of(run).get(BEST_ROUND, 0) + changed


@dataclass(frozen=True)
class Rescored:
    """The best so far, chosen afresh. `events` are the new scores that it rests on."""

    state: Mapping[str, Any]
    events: list[Event]
    former: int | None

    def keep(self, run: Run, checkpoint: Path) -> None:
        if self.former and not self.events:  # nothing has shown another to be better
            keep_for_good(run, {self.former})
        write_events(run, sorted([*run.metrics, *self.events], key=lambda event: event["step"]))
        amend_state(checkpoint, self.state)


def rescore(run: Run, job: Job, evaluator: Evaluator, checkpoint: Path, number: int, team: Team) -> Rescored:
    """Old scores do not compare with new ones, so the former best and the last step are scored again."""
    state, best, events = plain_state(checkpoint), Best(job.recipe.eval), []
    done, former, saved = state["step"], state["best"]["step"], run.checkpoints
    for step in sorted(saved.keys() & {former, done}) if best.name else ():
        device = open_device(job.recipe.device, job.recipe.precision, Team(device_index=team.device_index))
        event = evaluator.run(assemble_for_scoring(job, device, saved[step]), lambda *_: None)[0]
        device.release_memory()
        events.append(event | {"step": step, "epoch": round(step / job.feed.steps_per_epoch, 6)})
        best.update(step, event["metrics"])
    if best.step:
        notice(f"The best is chosen again. So far it is step {best.step}, with {best.name} {best.value:.4g}.")
    best.misses = 0
    return Rescored({"best": best.state_dict(), "evaluated_step": done, BEST_ROUND: number}, events, former)
