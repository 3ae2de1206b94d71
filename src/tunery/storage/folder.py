"""A run folder, for reading."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from tunery.core.console import warn
from tunery.core.errors import SettingError, StorageError
from tunery.core.types import Event
from tunery.settings.loading import read_yaml
from tunery.storage.damage import STATE_JSON, damage
from tunery.storage.holding import held

FORMAT = 2
"""The newest. It adds checkpoints in parts, and a run has format 1 until it is sharded."""
_ALWAYS_RECORDED = ("model", "data", "method", "lora", "eval", "callbacks", "trackers", "device", "precision")
STARTING = ".starting"
"""Marks a folder whose files are those of a run that has not begun, so that another start may clear them."""
CHECKPOINTS = "checkpoints"
ASKED = "asked.yaml"
"""The recipe as it was given, to which that of a restart is compared."""
FROM_THE_START = ("recipe.yaml", ASKED, "data.json", "base", "tokenizer", "examples")
FROM_TRAINING = ("metrics.jsonl", CHECKPOINTS, "model")
HANDLE = "tokenizer_config.json"
"""The file by which a reader holds a checkpoint."""


class Run:
    """A run folder. It holds all that resuming, evaluating and exporting need, and can be moved."""

    def __init__(self, path: "str | os.PathLike[str]") -> None:
        self.path = Path(path).expanduser().absolute()
        self._held: dict[int, Path] | None = None
        self._warned: set[str] = set()
        try:
            version = int(read_json(self.path / "run.json")["format"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            hint = ""
            if (self.path / STARTING).exists():
                hint = " A run is starting there, or was stopped as it did. If so, give its command again."
            elif checkpoints_in(self.path):
                hint = " Each folder in its checkpoints/ is a model, which --model takes."
            raise StorageError(
                f"{os.fspath(path)} is not a run folder: it has no readable run.json.{hint}"
            ) from error
        if version > FORMAT:
            raise StorageError(
                f"{self.path} has format {version}, and this tunery reads up to {FORMAT}. Upgrade tunery."
            )

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def recipe(self) -> dict[str, Any]:
        """Every setting, resolved."""
        recipe = read_recorded(file := self.path / "recipe.yaml")
        if lacking := [key for key in _ALWAYS_RECORDED if key not in recipe]:
            raise StorageError(f"{file} has no '{lacking[0]}', so it is truncated. Restore it from a copy.")
        return recipe

    @property
    def metrics(self) -> list[Event]:
        """The events of metrics.jsonl."""
        return list(read_events(self.path))

    @property
    def checkpoints(self) -> dict[int, Path]:
        """The checkpoints' folders by step, the oldest first."""
        return checkpoints_in(self.path) if self._held is None else dict(self._held)

    @property
    def model(self) -> Path:
        """The folder of the final model, or of the best one when `eval.best` is set."""
        if not (self.path / "model").is_dir():
            raise StorageError(
                f"{self.path} has no final model yet. Finish the run with `tunery resume`, "
                "or give one of the folders in its checkpoints/."
            )
        return self.path / "model"

    def checkpoint(self, which: str | int = "best") -> Path:
        """The folder of one step, of the `last`, or of the `best`: the last, without `eval.best`.

        If the last or the best is damaged, the one before is taken, with a warning.
        """
        saved = self.checkpoints
        if not saved:
            raise StorageError(f"{self.path} has no checkpoint yet. Continue with `tunery resume`.")
        if which in ("best", "last"):
            for folder in reversed(saved.values()):
                if not (problem := damage(folder)):
                    best = saved.get(best_step(folder) or 0, folder) if which == "best" else folder
                    if not (problem := damage(best)):
                        return best
                if problem not in self._warned:
                    self._warned.add(problem)
                    warn(f"{problem}, so that checkpoint is skipped.")
            raise StorageError(
                f"{self.path} has no intact {which} checkpoint: {problem}. Restore that file from "
                f"a copy, or name another of the steps {list(saved)} with --checkpoint."
            )
        step = str(which).removeprefix("step-")
        if not step.isdecimal() or int(step) not in saved:
            raise SettingError(f"checkpoint: {self.path} has no '{which}'. It has steps {list(saved)}.")
        if problem := damage(saved[int(step)]):
            raise StorageError(f"{problem}. Restore it from a copy, or give another of {list(saved)}.")
        return saved[int(step)]


@contextmanager
def holding_checkpoints(run: Run | None) -> Iterator[None]:
    """Inside, `run` has the checkpoints that it has now, and a process that trains it deletes none."""
    with ExitStack() as stack:
        while run and run._held is None:
            listed = run.checkpoints
            for folder in listed.values():
                with suppress(OSError):  # deleted just now, or damaged
                    stack.enter_context(held(folder / HANDLE))
            if all(folder.exists() for folder in listed.values()):
                run._held = listed
                stack.callback(setattr, run, "_held", None)
        yield


def checkpoints_in(run: Path) -> dict[int, Path]:
    found = (path for path in (run / CHECKPOINTS).glob("step-*") if re.fullmatch(r"step-\d+", path.name))
    return dict(sorted((int(path.name.removeprefix("step-")), path) for path in found))


def checkpoint_path(run: Path, step: int) -> Path:
    return run / CHECKPOINTS / f"step-{step}"


def plain_state(checkpoint: Path) -> dict[str, Any]:
    """Its training state, with the tensors left unread."""
    return read_json(checkpoint / STATE_JSON)


def best_step(checkpoint: Path) -> int | None:
    """As of this checkpoint, if it still has its training state."""
    with suppress(OSError, ValueError):
        return plain_state(checkpoint)["best"]["step"]
    return None


def read_recorded(file: Path) -> dict[str, Any]:
    """A run's settings. A key that did not exist yet has the value that describes what the run did."""
    settings = read_yaml(file)
    if isinstance(trpo := settings.get("trpo"), dict):
        trpo.setdefault("fisher_share", 1.0)
    return settings


def record_of(run: Run) -> dict[str, Any]:
    return read_json(run.path / "run.json")


def is_run(path: str | os.PathLike[str]) -> bool:
    return (Path(path).expanduser() / "run.json").is_file()


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def read_events(run: Path) -> Iterator[Event]:
    path = run / "metrics.jsonl"
    if not path.exists():
        return
    with path.open("rb") as lines:
        for line in lines:
            try:
                event = json.loads(line)
            except ValueError:  # torn by a kill, or still being written
                continue
            if isinstance(event, dict) and isinstance(event.get("step"), int):
                yield event


def as_json(value: object, **options: Any) -> str:
    """With null for NaN and infinities, which JSON does not have."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), **options)
