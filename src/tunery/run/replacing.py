"""`overwrite`: the old run steps aside within its folder, and is deleted once the new one has its model."""

import glob
import os
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from tunery.core.console import notice
from tunery.core.errors import StorageError
from tunery.core.imports import is_reference
from tunery.settings.loading import as_plain
from tunery.settings.recipe import Training
from tunery.storage.folder import FROM_THE_START, FROM_TRAINING, HANDLE, Run, is_run
from tunery.storage.holding import unheld
from tunery.storage.staging import remove

_ASIDE = "replaced-run-"
_OF_A_RUN = (
    *FROM_THE_START,
    *FROM_TRAINING,
    "trackers",
    "tensorboard",
    "dvclive",
    "predictions",
    "report.html",
)
"""Whatever else is in the folder is the user's, and stays."""


def place_aside(run: Run, settings: Training) -> Path:
    """Where `run` can wait for its replacement. One that is needed is refused."""
    needed = [*_texts(as_plain(settings.changed(out=None))), getattr(settings.model, "name_or_path", "")]
    for text in filter(None, needed):
        name = os.path.expanduser(text.rpartition(":")[0] if is_reference(text) else text)  # noqa: PTH111
        for found in (*glob.glob(glob.escape(name)), *glob.glob(name)[:1]):  # noqa: PTH207
            if Path(found).resolve().is_relative_to(run.path.resolve()):
                raise StorageError(
                    f"overwrite: {run.path} holds {text}, which the new run reads. Give another --out."
                )
    for model in (*run.checkpoints.values(), run.path / "model"):
        with unheld(model / HANDLE) as free:
            if not free:
                raise StorageError(
                    f"overwrite: another process is reading {model}. Wait for it, or give another --out."
                )
    return next(path for number in count(1) if not (path := run.path / f"{_ASIDE}{number}").exists())


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif isinstance(value, str):
        yield value


def set_aside(aside: Path) -> None:
    aside.mkdir()
    _move(aside.parent, aside, ("run.json", *_OF_A_RUN))
    notice(f"The earlier run waits in {aside}, and is deleted once this one has its model.")


def put_back(aside: Path) -> None:
    """run.json is the first to leave and the last to return, so a kill never leaves a part for a run."""
    _move(aside, aside.parent, (*_OF_A_RUN, "run.json"))
    aside.rmdir()


def _move(source: Path, target: Path, names: tuple[str, ...]) -> None:
    for name in names:
        if (source / name).exists():
            (source / name).rename(target / name)


def asides(folder: Path) -> list[Path]:
    return [path for path in folder.glob(f"{_ASIDE}*") if re.fullmatch(rf"{_ASIDE}\d+", path.name)]


def delete_replaced(run: Run) -> None:
    for aside in filter(is_run, asides(run.path)):
        remove(aside)
