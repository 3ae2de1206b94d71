"""What all sources have in common."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from types import MappingProxyType
from typing import Any

from tunery.core.errors import DataError
from tunery.data.rows import Malformed, Row
from tunery.settings.data import Source

MAX_RECORD = 32_000_000
"""The most characters in one record of a JSON file or table."""
TOO_LARGE = f"the record is over the limit of {MAX_RECORD:,} characters. Split it into several rows."

LIVE_IMAGE = "<PIL."
"""How the `repr` of a PIL image begins."""
_IMAGE = 2**17  # so that few of them are held at once

Rows = Iterator[Row | Malformed]
Unused = Callable[[Sequence[str]], Collection[str]]
"""From a table's columns to those whose cells nothing needs."""


class Opened(ABC):
    """One source's rows, which can be read any number of times."""

    running_text: bool = False
    """Whether the rows are the lines of plain text, {"text": line}, which joined restore their file."""
    features: Mapping[str, Any] = MappingProxyType({})
    """A `datasets` object's column types, which know the names of labels."""
    split: str | None = None
    """Which split of a `datasets` object is read, if it has any."""

    def __init__(self, source: Source, name: str) -> None:
        self.source = source
        self.name = source.name or name
        self.files: list[Path] = []

    def rows(self, unused: Unused | None = None) -> Rows:
        """A columnar source leaves the large among its `unused` columns unread."""
        return islice(self._read(unused), self.source.limit)

    def digest(self) -> str:
        """A hash of the content and of the settings that change the rows."""
        digest = hashlib.sha256(repr(self.source.limit).encode())
        for piece in self._content():
            digest.update(piece)
        return digest.hexdigest()

    @abstractmethod
    def _read(self, unused: Unused | None) -> Rows: ...

    @abstractmethod
    def _content(self) -> Iterator[bytes]: ...


def as_row(file: str, line: int, value: Any) -> Row | Malformed:
    """A JSON or Python value as a row. A bare string is a text, and a bare list of turns is a chat."""
    if isinstance(value, dict):
        return Row(file, line, value)
    if isinstance(value, Mapping):
        return Row(file, line, dict(value))
    if isinstance(value, str):
        return Row(file, line, {"text": value})
    if isinstance(value, list) and value and all(map(is_turn, value)):
        return Row(file, line, {"messages": value})
    found = "null" if value is None else f"of type {type(value).__name__}"
    return Malformed(file, line, f'the row is {found}. Write it with named fields, as in {{"text": ...}}.')


def characters(row: Row | Malformed) -> int:
    """About how much a row holds."""
    size = 0
    if isinstance(row, Row):
        for value in row.fields.values():
            if isinstance(value, str | bytes):
                size += len(value)
            else:
                size += len(text := repr(value)) + _IMAGE * text.count(LIVE_IMAGE)
    return size


def is_turn(value: object) -> bool:
    return isinstance(value, dict) and (
        ("role" in value and ("content" in value or "tool_calls" in value))
        or ("from" in value and "value" in value)
    )


def choose_split(where: str, splits: Collection[str], wanted: str | None, evaluation: bool) -> str:
    """The split that was asked for, or else the usual one for training or for evaluation."""
    usual = ["validation", "valid", "val", "dev", "eval", "test"] if evaluation else ["train"]
    for split in [wanted] if wanted else usual:
        if split in splits:
            return split
    # A lone split is the data, whatever its name; but evaluating on `train` must be asked for.
    if not wanted and len(splits) == 1 and "train" not in splits:
        return next(iter(splits))
    missing = f"'{wanted}'" if wanted else "'validation' or 'test'" if evaluation else "'train'"
    raise DataError(
        f"{where} has no split {missing}. It has: {', '.join(splits)}. "
        f"Choose one with the source's split, as in {{path: ..., split: {next(iter(splits), 'train')}}}."
    )
