"""Reads what the report shows out of a run folder, which may belong to a running or killed job."""

import json
import math
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from tunery.core.errors import StorageError
from tunery.core.types import Event
from tunery.report.thumbnails import Thumbnails
from tunery.storage.folder import best_step, checkpoints_in, read_events

THROUGHPUT = "tokens/s"


@dataclass
class Series:
    """Values by step. A value that was null or not finite is NaN."""

    steps: "array[float]" = field(default_factory=lambda: array("d"))
    values: "array[float]" = field(default_factory=lambda: array("d"))

    def add(self, step: int, value: float | None) -> None:
        while self.steps and self.steps[-1] >= step:  # a resumed run went over these steps again
            self.steps.pop()
            self.values.pop()
        self.steps.append(step)
        self.values.append(value if value is not None and math.isfinite(value) else math.nan)

    def by_step(self) -> dict[int, float]:
        return dict(zip(map(int, self.steps), self.values, strict=True))

    @property
    def total(self) -> float:
        return sum(value for value in self.values if not math.isnan(value))


@dataclass
class RunRecord:
    name: str
    recipe: dict[str, Any]
    environment: dict[str, Any]
    data: dict[str, Any]
    thumbnails: Thumbnails
    train: dict[str, Series] = field(default_factory=dict)
    eval: dict[str, Series] = field(default_factory=dict)
    before: dict[str, Event] = field(default_factory=dict)
    """The untrained model's samples, by set."""
    after: dict[str, Event] = field(default_factory=dict)
    """The last samples, by set."""
    confusion: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The last matrix of each set, with its step."""
    classes: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each set's last scores by label, with their step."""
    intervals: dict[int, dict[str, list[float]]] = field(default_factory=dict)
    """By step and metric."""
    best_step: int | None = None
    """As its last checkpoint has it. The curve cannot tell, as not every evaluation counts."""


def read_run(folder: Path, name: str) -> RunRecord:
    if not (folder / "recipe.yaml").is_file():
        raise StorageError(f"{folder} is not a run folder: it has no recipe.yaml. Give a run's `out` folder.")
    run = RunRecord(
        name,
        recipe=_mapping(folder / "recipe.yaml", yaml.safe_load),
        environment=_mapping(folder / "run.json", json.loads),
        data=_mapping(folder / "data.json", json.loads),
        best_step=best_step(saved[max(saved)]) if (saved := checkpoints_in(folder)) else None,
        thumbnails=Thumbnails(folder),
    )
    for event in read_events(folder):
        step = event["step"]
        match event.get("event"):
            case "train":
                _add(run.train, step, {key: value for key, value in event.items() if key != "step"})
                if event.get("seconds") and event.get("tokens") is not None:
                    _add(run.train, step, {THROUGHPUT: event["tokens"] / event["seconds"]})
            case "eval":
                _add(run.eval, step, event.get("metrics") or {})
                for set_name, matrix in (event.get("confusion") or {}).items():
                    run.confusion[set_name] = {**matrix, "step": step}
                for set_name, labels in (event.get("classes") or {}).items():
                    run.classes[set_name] = {"labels": labels, "step": step}
                run.intervals[step] = event.get("intervals") or {}
            case "samples":
                (run.after if step else run.before)[event["set"]] = event
    return run


def _add(series: dict[str, Series], step: int, values: dict[str, Any]) -> None:
    for name, value in values.items():
        if value is None or isinstance(value, int | float):
            series.setdefault(name, Series()).add(step, value)


def _mapping(path: Path, parse: Callable[[bytes], Any]) -> dict[str, Any]:
    try:
        content = parse(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it holds no keys")
    except FileNotFoundError:  # the run has not come that far
        return {}
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise StorageError(f"Cannot read {path}: {error}. Restore it, or leave this run out.") from error
    return content
