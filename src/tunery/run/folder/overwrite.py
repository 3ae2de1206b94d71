"""`overwrite`: the old run steps aside within its folder, and is deleted once the new one has its model."""

import glob
import os
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import get_args

from tunery.core.console import notice
from tunery.core.errors import StorageError
from tunery.core.imports import is_reference
from tunery.report.page import is_report
from tunery.run.inference.eval_output import holds_predictions
from tunery.settings.loading import as_plain
from tunery.settings.recipe import TrackerName, Training
from tunery.storage.folder import CHECKPOINTS, FROM_THE_START, FROM_TRAINING, HANDLE, Run, is_run
from tunery.storage.holding import unheld
from tunery.storage.staging import remove

_ASIDE = "replaced-run-"
_MODELS = ("model", "tokenizer", "teacher", "rewards")
"""The keys that take a run folder itself."""


def place_aside(run: Run, settings: Training) -> Path:
    """Where `run` can wait for its replacement. One that is needed, or holds the user's files, is refused."""
    doomed = [path.resolve() for path in (*_parts(run.path), *asides(run.path))]
    values = as_plain(
        settings.changed(out=None, model=getattr(settings.model, "name_or_path", settings.model))
    )
    for key, value in values.items():
        for text, found in _named(value):
            if any(map(found.is_relative_to, doomed)) or (key in _MODELS and found == run.path.resolve()):
                raise StorageError(
                    f"overwrite: {run.path} holds {text}, which the new run reads. Give another --out."
                )
    if stray := next(_strays(run.path), None):
        raise StorageError(f"overwrite: {stray} would be deleted, and the run did not make it. Move it away.")
    for model in (*run.checkpoints.values(), run.path / "model"):
        with unheld(model / HANDLE) as free:
            if not free:
                raise StorageError(
                    f"overwrite: another process is reading {model}. Wait for it, or give another --out."
                )
    return next(path for number in count(1) if not (path := run.path / f"{_ASIDE}{number}").exists())


def _parts(folder: Path) -> list[Path]:
    """What the run there has made, run.json first. Whatever else is in the folder is the user's."""
    found = [folder / name for name in ("run.json", *FROM_THE_START, *FROM_TRAINING)]
    for name in get_args(TrackerName):
        if (ledger := folder / "trackers" / f"{name}.json").exists():
            found += [ledger, *[folder / name] * (name in ("tensorboard", "dvclive"))]
    if not (folder / "predictions").is_symlink():
        for label in ("step-[0-9]*", "untrained"):
            found += filter(holds_predictions, folder.glob(f"predictions/{label}-*.jsonl"))
    found += filter(is_report, [folder / "report.html"])
    return [path for path in found if path.exists()]


def _strays(folder: Path) -> Iterator[Path]:
    """Inside the parts that go whole: a checkpoint that was renamed to keep it, or a converted model."""
    for path in (folder / CHECKPOINTS).glob("[!.]*"):
        if not re.fullmatch(r"(damaged-\d+-)?step-\d+", path.name):
            yield path
    for pattern in ("model/*", f"{CHECKPOINTS}/*/*"):
        yield from (path for path in folder.glob(pattern) if path.suffix in (".gguf", ".onnx"))


def _named(value: object) -> Iterator[tuple[str, Path]]:
    """Each text in `value`, with each file that it names as a path, a glob or a function's."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _named(item)
    elif isinstance(value, str):
        name = os.path.expanduser(value.rpartition(":")[0] if is_reference(value) else value)  # noqa: PTH111
        for found in {*glob.glob(glob.escape(name)), *glob.glob(name)}:  # noqa: PTH207
            yield value, Path(found).resolve()


def set_aside(aside: Path) -> None:
    """run.json is the first to leave and the last to return, so a kill never leaves a part for a run."""
    for part in _parts(aside.parent):
        (target := aside / part.relative_to(aside.parent)).parent.mkdir(parents=True, exist_ok=True)
        part.rename(target)
    notice(f"The earlier run waits in {aside}, and is deleted once this one has its model.")


def put_back(aside: Path, place: Path) -> None:
    for path in sorted(aside.iterdir(), key=lambda path: path.name == "run.json"):
        if (place / path.name).is_dir():
            put_back(path, place / path.name)
        else:
            path.rename(place / path.name)
    aside.rmdir()


def asides(folder: Path) -> list[Path]:
    return [path for path in folder.glob(f"{_ASIDE}*") if re.fullmatch(rf"{_ASIDE}\d+", path.name)]


def delete_replaced(run: Run) -> None:
    for aside in filter(is_run, asides(run.path)):
        remove(aside)
