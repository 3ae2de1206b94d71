"""A run folder's records: its recipe, its row counts, run.json and the metrics."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from tunery.core.console import warn
from tunery.core.errors import StorageError
from tunery.core.imports import versions
from tunery.core.types import Event
from tunery.devices.team import Team
from tunery.loop.distributed import ShardedExecutor
from tunery.loop.executor import Executor
from tunery.models.loading.locating import locate
from tunery.run.folder.lock import announce
from tunery.run.holdout import LISTED, write_split
from tunery.run.job import Job, store_path
from tunery.run.learner.backends import describe_backend
from tunery.run.pretrained.adapter import keep_adapter
from tunery.run.pretrained.base import UNKNOWN
from tunery.run.pretrained.live import hub_original
from tunery.settings.loading import as_plain
from tunery.settings.recipe import Destination
from tunery.storage.folder import ASKED, STARTING, Run, as_json, record_of
from tunery.storage.models import save_model, write_tokenizer
from tunery.storage.staging import staged, write_text
from tunery.tracking.base import Observer


def with_pinned_base(job: Job, folder: Path, team: Team) -> Job:
    """References, other processes and a resume load a live model from the hub, or else from the folder."""
    model, trust = job.recipe.model, job.recipe.trust_remote_code
    base = job.base or team.lead(lambda: hub_original(model, type(job.outline), trust))
    if base is None:
        team.lead(lambda: announce(folder, "base"))
        team.lead(lambda: save_model(model, job.tokenizer, folder / "base"))
        base = locate(str(folder / "base"), None, trust)
    elif base.continued and base.base:
        under = team.in_turn(base.base.pinned)
        team.lead(lambda: announce(folder, "base"))
        team.lead(lambda: keep_adapter(job, under, folder / "base"))
        base = replace(base, name=str(folder / "base"), revision=None, snapshot=None, base=under)
    return replace(job, base=base if job.recipe.from_scratch else team.in_turn(base.pinned))


def _write_recipe(folder: Path, job: Job) -> None:
    recipe = job.recipe
    if job.base and job.base.revision and not isinstance(recipe.model, str):
        recipe = recipe.changed(model=job.base.name, revision=job.base.revision)
    _write_settings(folder / "recipe.yaml", recipe)


def _write_settings(file: Path, recipe: Destination) -> None:
    plain = as_plain(recipe.changed(resume=False, overwrite=False))  # they held for one command
    write_text(file, yaml.safe_dump(plain, sort_keys=False, allow_unicode=True))


def create(folder: Path, job: Job, executor: Executor) -> Run:
    """Write what a run starts with. run.json comes last, as it is what makes the folder a run."""
    announce(folder, "examples", "data.json", "tokenizer", "recipe.yaml", ASKED)
    accounts: dict[str, dict[str, Any]] = {}
    for kind, stores in job.stores.items():
        accounts[kind] = {name: vars(store.account) for name, store in stores.items()}
        for number, store in enumerate(stores.values()):
            store.link(store_path(folder, kind, number))
    trained = accounts["train"].values()
    totals = {key: sum(account[key] for account in trained) for key in ("rows", "kept")}
    totals |= {key: sum(len(account[key]) for account in trained) for key in ("cut", "dropped")}
    write_text(folder / "data.json", json.dumps(totals | accounts, indent=1))
    with staged(folder / "tokenizer") as stage:
        write_tokenizer(job.tokenizer, stage)
    _write_recipe(folder, job)
    _write_settings(folder / ASKED, job.asked or job.recipe)
    write_split(folder, job.held_out)
    record = {
        "format": _format(executor),
        "versions": versions(),
        **_hardware(executor),
        "base_digest": _known_digest(job),
        "reward_digests": job.rewards.digests() if job.rewards else {},
        "text_only": job.config.get_text_config() is job.config,
        "final_steps": [],
        **LISTED,
        "lineage": job.lineage,
        "data": {kind: {name: a["digest"] for name, a in found.items()} for kind, found in accounts.items()},
    }
    write_text(folder / "run.json", json.dumps(record, indent=1))
    (folder / STARTING).unlink()
    return Run(folder)


def note_resume(run: Run, job: Job, executor: Executor) -> None:
    _write_recipe(run.path, job)
    before = record_of(run).get("reward_digests", {})
    now = job.rewards.digests() if job.rewards else {}
    for name in (name for name in now if before.get(name, now[name]) != now[name]):
        warn(f"The reward model {name} has changed, so the steps to come learn from another reward.")
    amend(run, format=max(record_of(run)["format"], _format(executor)))
    amend(run, **_hardware(executor), reward_digests=now, base_digest=_known_digest(job), ended=False)
    (run.path / STARTING).unlink(missing_ok=True)


def _format(executor: Executor) -> int:
    """The oldest that holds its checkpoints, so that earlier versions open what they can."""
    return 2 if isinstance(executor, ShardedExecutor) else 1


def _known_digest(job: Job) -> str | None:
    return job.base.digest if job.base and job.base.digest != UNKNOWN else None


def amend(run: Run, **changes: object) -> None:
    write_text(run.path / "run.json", json.dumps(record_of(run) | changes, indent=1))


def _hardware(executor: Executor) -> dict[str, Any]:
    return {
        "hardware": str(executor.network.device),
        "backend": describe_backend(executor.network),
        "processes": executor.team.size,
        "estimated_memory": round(executor.plan.peak),
    }


def write_events(run: Run, events: Iterable[Event]) -> None:
    write_text(run.path / "metrics.jsonl", "".join(as_json(event) + "\n" for event in events))


class MetricsFile(Observer):
    def __init__(self, run: Run, done: int) -> None:
        """Events after step `done` are dropped, as those steps run again."""
        self.run = run
        write_events(run, (event for event in run.metrics if done and event["step"] <= done))

    @property
    def path(self) -> Path:
        return self.run.path / "metrics.jsonl"

    def record(self, event: Event) -> None:
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(as_json(event) + "\n")
        except OSError as error:
            raise StorageError(f"Cannot write {self.path}: {error.strerror}.") from error
