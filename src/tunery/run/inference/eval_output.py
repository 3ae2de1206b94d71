"""The files in which `tunery eval` leaves each example's result. They replace only earlier predictions."""

import codecs
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from tunery.core.errors import SettingError
from tunery.core.paths import output_path
from tunery.evaluation.evaluator import Records
from tunery.run.inference.targets import Target
from tunery.storage.folder import Run, as_json, is_run
from tunery.storage.models import is_adapter
from tunery.storage.spreadsheet import write_csv
from tunery.storage.staging import staged, sweep
from tunery.storage.weights import has_parts

Write = Callable[[Target, str, Records], None]
"""Takes the model that was scored, a set's name and some of its predictions."""


def destination(to: str | os.PathLike[str] | None, run: Run | None) -> Path:
    path = output_path(to or (run.path if run else Path()) / "predictions", "--to")
    refuse_inside_model(path)
    if path.exists() and not (holds_predictions(path) if _is_file(path) else path.is_dir()):
        raise SettingError(
            f"--to: {path} would be replaced. Give a folder, or a new file that ends in .jsonl or .csv."
        )
    return path


def refuse_inside_model(path: Path) -> None:
    for folder in (path, *path.parents):
        holds_model = (
            is_adapter(folder)
            or has_parts(folder)
            or (
                (folder / "config.json").is_file()
                and any([*folder.glob("*.safetensors"), *folder.glob("*.bin")])
            )
        )
        if holds_model and not is_run(folder):
            raise SettingError(
                f"Predictions would go into the model in {folder}. Give another place with --to."
            )


def _is_file(path: Path) -> bool:
    return path.suffix.lower() in (".jsonl", ".csv")


def holds_predictions(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(32).startswith((b'{"checkpoint":', codecs.BOM_UTF8 + b'"checkpoint","set",'))
    return False


@contextmanager
def writer(to: Path) -> Iterator[Write]:
    """A folder gets a file for each checkpoint and set. Files appear when the whole evaluation is done."""
    files: dict[Path, IO[str]] = {}
    with ExitStack() as stack:

        def write(target: Target, name: str, predictions: Records) -> None:
            stem = re.sub(r"[^\w.-]", "-", f"{target.label}-{name}")
            path = to if _is_file(to) else to / f"{stem}.jsonl"
            if path not in files:
                sweep(output_path(path, "--to, with a file's name").parent)
                files[path] = stack.enter_context(_lines(path))
            for prediction in predictions:
                line = {"checkpoint": target.label, "set": name, **prediction}
                files[path].write(as_json(line, ensure_ascii=False) + "\n")

        yield write


@contextmanager
def _lines(path: Path) -> Iterator[IO[str]]:
    """Takes JSON lines. A table's columns are known only after the last."""
    with staged(path) as stage:
        lines = stage.with_name("lines") if path.suffix.lower() == ".csv" else stage
        with lines.open("w+", encoding="utf-8", errors="backslashreplace") as file:
            yield file

            def rows() -> Iterator[dict[str, object]]:
                file.seek(0)
                return map(json.loads, file)

            if lines != stage:
                write_csv(stage, rows, spread=("metrics", "columns"))
