"""What watches a run, and what a tracker implements. Outages, threads and resuming are the relay's job."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from tunery.core.console import warn
from tunery.core.types import Event, PreTrainedModel

LogModel = Literal["end", "checkpoint"]
Table = list[list[str]]
"""A header, then rows."""

TRUE = ("1", "on", "yes", "true")
_FALSE = ("", "0", "off", "no", "false")


@dataclass(frozen=True)
class Saved:
    """A model folder that has just been published: a checkpoint, or the run's `model/` when `final`."""

    path: Path
    step: int
    epoch: float
    final: bool = False
    outline: PreTrainedModel | None = None
    """With it, the weights of a sharded run's checkpoint can be put together."""


class Observer:
    """Runs in the main process only. Events are those of metrics.jsonl:

    {"event": "train", "step": 1, "epoch": 0.1, "loss": …, "grad_norm": …, "lr": …, "tokens": …, "seconds": …}
    {"event": "eval", "step": 1, "epoch": 0.1, "metrics": {"SET/NAME": …}}
    {"event": "samples", "step": 1, "set": "SET", "samples": [{"prompt": …, "answer": …, "reference": …}]}
    """

    def record(self, event: Event) -> None:
        pass

    def saved(self, model: Saved) -> None:
        """Rotation may delete the folder once this returns."""

    def close(self, failed: bool) -> None:
        pass


@dataclass(frozen=True)
class Job:
    folder: Path
    name: str
    settings: dict[str, Any]
    log_model: LogModel | None
    id: str | None = None
    """The tracker's run to go on with."""


class RunDeleted(Exception):
    """The tracker's run is gone. A new one takes its place, and gets the whole history."""


class Tracker(ABC):
    """One run in one tracker. All methods are called from one thread, and any of them may raise."""

    id: str
    stores_models: ClassVar[bool] = True
    model_variable: ClassVar[str] = ""
    """The environment variable with which users of `transformers` ask this tracker for models."""
    model_values: ClassVar[Mapping[str, LogModel]] = {}
    unused_variables: ClassVar[tuple[str, ...]] = ()
    """Those that the SDK or `transformers` documents, and that do nothing here."""

    @classmethod
    def ignored(cls) -> list[str]:
        return [name for name in cls.unused_variables if os.environ.get(name, "").lower() not in _FALSE]

    @classmethod
    def log_model(cls, asked: LogModel | None) -> LogModel | None:
        """Which models to send: the recipe decides, or else the environment."""
        if not cls.stores_models:
            return None
        if asked:
            return asked
        value = os.environ.get(cls.model_variable, "").lower()
        if value not in (*cls.model_values, *_FALSE):
            warn(f"{cls.model_variable}={value} sends no model. Use one of: {', '.join(cls.model_values)}.")
        return cls.model_values.get(value)

    @abstractmethod
    def __init__(self, job: Job) -> None:
        """Open the run, hand over the settings and set `id`."""

    @abstractmethod
    def metrics(self, step: int, values: dict[str, float]) -> None: ...

    @abstractmethod
    def samples(self, step: int, name: str, table: Table) -> None: ...

    def model(self, model: Saved) -> None:
        """Take the folder, which is deleted once this returns."""
        raise TypeError(f"{type(self).__name__} stores no models")

    @abstractmethod
    def close(self, failed: bool) -> None: ...


def model_name(model: Saved) -> str:
    return "model" if model.final else f"checkpoint-{model.step}"


def path_name(name: str) -> str:
    """`train/loss/my data` as `train/loss_my_data`, for trackers that make paths out of names.

    With a second slash, `train/loss` would have to be both a file and a folder.
    """
    group, _, rest = name.partition("/")
    return group + "/" + re.sub(r"[^\w-]", "_", rest)
