"""The file that `tunery predict` adds to as it goes, and that becomes the result once every row is in it.

Its first line says what is being predicted, and each later one is a row.
"""

import base64
import hashlib
import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tunery.core.errors import SettingError, StorageError
from tunery.data.store.cache import cache_folder
from tunery.run.inference.eval_output import refuse_inside_model
from tunery.storage.folder import as_json
from tunery.storage.holding import unheld
from tunery.storage.spreadsheet import write_csv
from tunery.storage.staging import staged, sweep

_OPENING = b'{"tunery predict": '


class PartialFile:
    """For the result `to`, which may replace only an earlier result that nobody has edited."""

    def __init__(self, to: Path, inputs: Sequence[Path]) -> None:
        self.to, self.path = to, to.with_name(f"{to.name}.partial")
        self.rows = 0
        refuse_inside_model(to)
        if to.exists() and any(map(to.samefile, inputs)):
            raise SettingError(f"--to: {to} is the data that is read. Give another file.")
        self._refuse_unless_ours()

    def _refuse_unless_ours(self) -> None:
        if self.to.exists() and not (self.to.is_file() and self._receipt(self.to).exists()):
            raise SettingError(
                f"--to: {self.to} is not as `tunery predict` wrote it, so it is not replaced. "
                "Give another file, or delete that one."
            )

    def _receipt(self, content: Path) -> Path:
        """An empty file in the cache, which says that we wrote this content to this place."""
        with content.open("rb") as file:
            digest = hashlib.file_digest(file, lambda: hashlib.sha256(os.fsencode(self.to)))
        return cache_folder() / "predicted" / digest.hexdigest()

    def began_with(self) -> dict[str, Any]:
        """What an earlier command was predicting, if it left anything."""
        if not self.path.exists():
            return {}
        with suppress(OSError, ValueError), self.path.open("rb") as file:
            if not (opening := file.read(len(_OPENING))):
                return {}
            if opening == _OPENING:
                return json.loads(opening + file.readline())["tunery predict"]
        raise SettingError(f"--to: {self.path} is in the way. Move it, or give another file.")

    @contextmanager
    def opened(self, job: Mapping[str, Any]) -> Iterator[None]:
        """Inside, no other command can write it, and `rows` counts those that are done."""
        with self._explained():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.open("ab").close()
        with unheld(self.path) as free:
            if not free:
                raise StorageError(
                    f"Another command is writing {self.to}. Wait for it, or give another file."
                )
            self._go_on(job)
            try:
                yield
            finally:
                if not self.rows:
                    self.path.unlink()

    def _go_on(self, job: Mapping[str, Any]) -> None:
        before = self.began_with()
        with self._explained(), self.path.open("r+b") as file:
            end = len(file.readline())
            with suppress(ValueError):  # a kill tears the last line
                for line in file:
                    json.loads(line[: line.rindex(b"\n")])
                    self.rows, end = self.rows + 1, end + len(line)
            if self.rows and (
                changed := [key for key in {**job, **before} if job.get(key) != before.get(key)]
            ):
                raise SettingError(
                    f"{self.path} holds {self.rows:,} rows of an unfinished command, and this has changed "
                    f"since: {', '.join(changed)}. To resume, give the command as it was. "
                    "To start again, delete that file."
                )
            file.truncate(file.seek(end if self.rows else 0))
            if not self.rows:
                file.write(_OPENING + json.dumps(job).encode() + b"}\n")

    def add(self, rows: Iterable[Mapping[str, object]]) -> None:
        with self._explained(), self.path.open("ab") as file:
            for row in rows:
                line = as_json(json.loads(json.dumps(row, default=_plain)), ensure_ascii=False)
                file.write(line.encode(errors="backslashreplace") + b"\n")
                self.rows += 1
            file.flush()
            os.fsync(file.fileno())

    def read(self) -> Iterator[dict[str, Any]]:
        with self.path.open("rb") as file:
            file.readline()
            yield from map(json.loads, file)

    def publish(self, added: Collection[str]) -> None:
        """`added` are the columns that the input did not have."""
        sweep(self.to.parent)
        with staged(self.to) as stage:
            if self.to.suffix.lower() == ".csv":
                write_csv(stage, self.read, added)
            else:
                with self.path.open("rb") as file, stage.open("wb") as whole:
                    file.readline()
                    shutil.copyfileobj(file, whole)
            self._refuse_unless_ours()  # again, as hours may have passed
            with suppress(OSError):  # a cache may be read-only
                (receipt := self._receipt(stage)).parent.mkdir(parents=True, exist_ok=True)
                receipt.touch()
        self.path.unlink()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"Cannot write {self.path}: {error.strerror}. Fix that, and the same command resumes."
            ) from error


def _plain(value: object) -> object:
    """What JSON has no type for, as Parquet files and data frames bring it."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)
