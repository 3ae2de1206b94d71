"""MLflow, through its client, which has no global state and captures nothing by itself."""

import json
import os
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from mlflow import MlflowClient, MlflowException
from mlflow.entities import Metric, Param, Run, RunTag

from tunery.core.console import warn
from tunery.tracking.base import TRUE, Job, LogModel, RunDeleted, Saved, Table, Tracker, model_name, path_name

_GONE = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")
"""What a store answers about an id that is deleted, unknown or malformed."""


class MLflow(Tracker):
    model_variable = "HF_MLFLOW_LOG_ARTIFACTS"
    model_values: ClassVar[dict[str, LogModel]] = dict.fromkeys(TRUE, "checkpoint")
    unused_variables = (
        "MLFLOW_NESTED_RUN",
        "MLFLOW_MAX_LOG_PARAMS",
        "MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING",
        "DISABLE_MLFLOW_INTEGRATION",
    )

    def __init__(self, job: Job) -> None:
        self._client = MlflowClient()
        run = self._reopen(job.id or os.environ.get("MLFLOW_RUN_ID"))
        run = run or self._client.create_run(self._experiment(), run_name=job.name)
        self.id = run.info.run_id
        # A parameter cannot change, so what a resume changes becomes a tag.
        old, new = run.data.params, dict(_flat(job.settings))
        self._client.log_batch(
            self.id,
            params=[Param(key, value) for key, value in new.items() if key not in old],
            tags=[
                RunTag(f"resumed.{key}", value) for key, value in new.items() if old.get(key, value) != value
            ],
        )
        for tag in _tags():
            try:
                self._client.set_tag(self.id, tag.key, tag.value, synchronous=True)
            except MlflowException as error:  # or one bad name would cost the run all its metrics
                warn(f"MLflow did not accept the tag '{tag.key}': {error.error_code}.")

    def metrics(self, step: int, values: dict[str, float]) -> None:
        now = int(time.time() * 1000)
        metrics = [Metric(path_name(name), value, now, step) for name, value in values.items()]
        try:
            self._client.log_batch(self.id, metrics=metrics, synchronous=True)
        except MlflowException as error:
            if error.error_code in _GONE and not self._live_run(self.id):
                raise RunDeleted(self.id) from error
            raise

    def samples(self, step: int, name: str, table: Table) -> None:
        content = {"columns": table[0], "data": table[1:]}
        self._client.log_dict(self.id, content, f"{path_name(name)}/step-{step}.json")

    def model(self, model: Saved) -> None:
        self._client.log_artifacts(self.id, str(model.path), model_name(model))

    def close(self, failed: bool) -> None:
        self._client.set_terminated(self.id, "FAILED" if failed else "FINISHED")

    def _reopen(self, run_id: str | None) -> Run | None:
        if not run_id:
            return None
        if run := self._live_run(run_id):
            self._client.update_run(run_id, status="RUNNING")
        else:
            warn(f"MLflow's run {run_id} is deleted or in another store, so a new one takes its place.")
        return run

    def _live_run(self, run_id: str) -> Run | None:
        run = _found(self._client.get_run, run_id)
        alive = run and run.info.lifecycle_stage != "deleted"
        return run if alive and self._is_live(run.info.experiment_id) else None

    def _is_live(self, experiment_id: str) -> bool:
        found = _found(self._client.get_experiment, experiment_id)
        return bool(found) and found.lifecycle_stage != "deleted"

    def _experiment(self) -> str:
        """The id goes before the name, as `mlflow.set_experiment` sets it."""
        wanted, title = os.environ.get("MLFLOW_EXPERIMENT_ID"), os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if wanted and self._is_live(wanted):
            if title and title != (name := self._client.get_experiment(wanted).name):
                warn(f"MLFLOW_EXPERIMENT_NAME has no effect: MLFLOW_EXPERIMENT_ID chooses '{name}'.")
            return wanted
        # A deleted experiment keeps its name, and is not ours to restore.
        name, number = (title := title or "tunery"), 1
        while (found := self._client.get_experiment_by_name(name)) and found.lifecycle_stage == "deleted":
            number += 1
            name = f"{title}-{number}"
        if wanted:
            warn(f"MLFLOW_EXPERIMENT_ID={wanted} is deleted or unknown, so the run goes to '{name}'.")
        elif name != title:
            warn(f"MLflow's experiment '{title}' is deleted, so the run goes to '{name}'.")
        return found.experiment_id if found else self._client.create_experiment(name)


def _found(get: Callable[[str], Any], key: str) -> Any:
    try:
        return get(key)
    except MlflowException as error:
        if error.error_code in _GONE:
            return None
        raise


def _tags() -> Iterator[RunTag]:
    for variable in ("MLFLOW_RUN_CONTEXT", "MLFLOW_TAGS"):
        try:
            tags = json.loads(os.environ.get(variable) or "{}").items()
        except (ValueError, AttributeError):
            warn(f"""{variable} has no effect: it should be a JSON object, such as {{"team": "red"}}.""")
        else:
            yield from (RunTag(key, str(value)) for key, value in tags)


def _flat(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        name = prefix + re.sub(r"[^\w-]", "_", key)
        if isinstance(value, dict) and value:
            yield from _flat(value, f"{name}.")
        else:
            yield name, str(value)[:6000]  # MLflow's limit


TRACKER = MLflow
