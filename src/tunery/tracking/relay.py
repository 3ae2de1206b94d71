"""Stands between the run and one tracker, so that a slow or broken tracker costs the run nothing.

The run only fills a queue. A thread hands its contents to the tracker, in order and once each. Metrics
that fail wait for the next try; samples and models get one try, since the tracker may never take them.
"""

import json
import math
import shutil
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from queue import SimpleQueue
from typing import Any

from tunery.core.console import notice, warn
from tunery.core.secrets import without_secrets
from tunery.core.types import Event
from tunery.storage.folder import read_events
from tunery.storage.models import copy_model
from tunery.storage.weights import has_parts, join_parts
from tunery.tracking.base import Job, Observer, RunDeleted, Saved, Table, Tracker, model_name
from tunery.tracking.ledger import Ledger

RETRY_SECONDS = 30.0
"""How long a tracker is left alone after it fails."""
PATIENCE_SECONDS = 60.0
"""How long the run waits, at its start and at its end, for a tracker that does not answer."""


class Relay(Observer):
    def __init__(self, name: str, kind: type[Tracker], job: Job, step: int) -> None:
        self._name, self._kind, self._job = name, kind, job
        self._ledger_path = job.folder / "trackers" / f"{name}.json"
        self._ledger = Ledger.read(self._ledger_path, job.name)
        self._snapshots = job.folder / "trackers" / f".{name}-uploads"
        shutil.rmtree(self._snapshots, ignore_errors=True)  # a killed run's

        self._tracker: Tracker | None = None
        self._history_until = step
        self._inbox: SimpleQueue[Event | Saved | None] = SimpleQueue()
        self._owed: deque[Event] = deque()
        self._retry_at = 0.0
        self._warned: set[str] = set()
        self._models = 0
        self._unsent: list[str] = []
        self._failed = False

        # The start is awaited, as an SDK may ask the user to log in.
        self._started = threading.Event()
        self._thread = threading.Thread(target=self._work, name=f"tunery-{name}", daemon=True)
        self._thread.start()
        if not self._started.wait(PATIENCE_SECONDS):
            warn(f"{name} is slow to start. Training continues, and {name} will catch up.")

    def record(self, event: Event) -> None:
        self._inbox.put(dict(event))

    def saved(self, model: Saved) -> None:
        if not (self._job.log_model == "checkpoint" or (self._job.log_model == "end" and model.final)):
            return
        self._models += 1
        snapshot = self._snapshots / str(self._models)
        with self._guard(_title(model), f"it stays in {model.path}"):
            copy_model(model.path, snapshot)
            self._inbox.put(replace(model, path=snapshot))

    def close(self, failed: bool) -> None:
        self._failed = failed
        self._inbox.put(None)
        while True:
            before = self._ledger.step
            self._thread.join(PATIENCE_SECONDS)
            if not self._thread.is_alive():
                return
            if self._models:  # an upload shows no progress, and may rightly take hours
                notice(f"Waiting for {self._name} to finish its uploads. The run folder is complete.")
                self._thread.join()
            elif self._ledger.step == before:
                warn(f"{self._name} is not responding, and may lack the last steps. metrics.jsonl has them.")
                return

    def _work(self) -> None:
        self._catch_up()
        self._started.set()
        while (item := self._inbox.get()) is not None:
            if isinstance(item, Saved):
                self._upload(item)
            else:
                self._owed.append(item)
                self._catch_up()
        self._catch_up(now=True)
        if self._tracker is None or self._owed:
            warn(f"{self._name} lacks the steps after {max(self._ledger.step, 0)}. metrics.jsonl has them.")
        if self._unsent:
            warn(f"{self._name} lacks these models: {', '.join(self._unsent)}.")
        if self._tracker is not None:
            with self._guard("the end of the run", "the run folder is complete"):
                self._tracker.close(self._failed)
        shutil.rmtree(self._snapshots, ignore_errors=True)

    def _connect(self) -> Tracker:
        if self._tracker is None:
            self._tracker = self._kind(replace(self._job, name=self._ledger.name, id=self._ledger.id))
            if self._tracker.id != self._ledger.id:  # a new run in the tracker gets the whole history
                self._ledger = Ledger(name=self._ledger.name, id=self._tracker.id)
            past = (e for e in read_events(self._job.folder) if e["step"] <= self._history_until)
            self._owed = deque([*(event for event in past if not self._ledger.has(event)), *self._owed])
            self._ledger.write(self._ledger_path)
        return self._tracker

    def _catch_up(self, now: bool = False) -> None:
        if not now and time.monotonic() < self._retry_at:
            return
        what = "the metrics" if self._tracker else "the start of the run"
        with self._guard(what, "training continues, and it will be retried"):
            try:
                self._send_owed()
            except RunDeleted:
                self._tracker, self._history_until = None, max(self._history_until, self._ledger.step)
                self._send_owed()
            self._retry_at = 0.0
            return
        self._retry_at = time.monotonic() + RETRY_SECONDS

    def _send_owed(self) -> None:
        tracker = self._connect()
        self._started.set()  # the run need not wait for a long history to be sent
        while self._owed:
            if not self._ledger.has(event := self._owed[0]):
                self._send(tracker, event)
                self._ledger.add(event)
                self._ledger.write(self._ledger_path)
            self._owed.popleft()

    def _send(self, tracker: Tracker, event: Event) -> None:
        if values := _values(event):
            tracker.metrics(event["step"], values)
        elif event.get("samples"):
            with self._guard("the samples", "metrics.jsonl has them"):
                tracker.samples(event["step"], f"samples/{event['set']}", _table(event["samples"]))

    def _upload(self, model: Saved) -> None:
        self._catch_up(now=model.final)
        self._unsent.append(model_name(model))
        with self._guard(_title(model), "it is not sent again"):
            # A try can take minutes in an outage, while snapshots would pile up on the disk.
            if self._tracker is None or (self._owed and not model.final):
                raise ConnectionError("it is unreachable")
            if has_parts(model.path):  # here, so that training does not wait for it
                join_parts(model.path, model.outline)
            self._tracker.model(model)
            self._unsent.pop()
        shutil.rmtree(model.path, ignore_errors=True)

    @contextmanager
    def _guard(self, what: str, outcome: str) -> Iterator[None]:
        """Turn a failure into a warning, one for each `what` in a run."""
        try:
            yield
        except (Exception, SystemExit) as error:
            if what not in self._warned:
                self._warned.add(what)
                cause = without_secrets(f"{type(error).__name__}: {error}")[:500]
                warn(f"{self._name} did not accept {what}; {outcome}. {cause}")


def _title(model: Saved) -> str:
    return "the final model" if model.final else "a checkpoint"


def _values(event: Event) -> dict[str, float]:
    """The finite numbers of an event, as `train/NAME` or `eval/SET/NAME`."""
    if event["event"] == "train":
        values = {f"train/{key}": value for key, value in event.items() if key != "step"}
    else:  # a set that the user gave no name is called "eval"
        values = {f"eval/{key.removeprefix('eval/')}": v for key, v in event.get("metrics", {}).items()}
    return {key: v for key, v in values.items() if isinstance(v, int | float) and math.isfinite(v)}


def _table(samples: list[dict[str, Any]]) -> Table:
    columns = list(dict.fromkeys(key for sample in samples for key in sample))
    return [columns, *([_cell(sample.get(column)) for column in columns] for sample in samples)]


def _cell(value: object) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
