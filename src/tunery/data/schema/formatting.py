"""The user's `format` function, which sees each row before an encoder does."""

import copy
import hashlib
import pickle
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from tunery.core.imports import load_function
from tunery.data.readers.base import LIVE_IMAGE, Opened
from tunery.data.readers.live import serialized
from tunery.data.rows import Dropped, Malformed, Row
from tunery.data.schema.messages import RowError
from tunery.data.schema.patterns import Unfilled, fill
from tunery.settings.data import Reading


class _Formatted(dict[str, Any]):
    """A row's fields, with what the function has made of them."""

    result: bytes
    """Pickled at once, as the function may use the same list for its next row."""


class Format:
    """Where there is no function, it is false and leaves rows as they are."""

    def __init__(self, reading: Reading) -> None:
        given, self._function = reading.format, None
        if given:
            self._function = (
                partial(fill, given) if isinstance(given, dict) else load_function(given, "format")
            )

    def __bool__(self) -> bool:
        return self._function is not None

    def __call__(self, fields: dict[str, Any]) -> dict[str, Any] | str | None:
        """The row's new fields, a text, or None to drop it."""
        if self._function is None:
            return fields
        if isinstance(fields, _Formatted):
            if isinstance(made := pickle.loads(fields.result), RowError):
                raise made
            return made
        try:
            # The first rows are read twice, and it may edit its argument.
            result = self._function(copy.deepcopy(fields))
        except Unfilled:
            raise
        except (Exception, SystemExit) as error:
            raise RowError(
                f"`format` raised {type(error).__name__}: {error}. Fix the function or the row."
            ) from error
        if isinstance(result, Mapping):
            return dict(result)
        if isinstance(result, list):
            return {"messages": result}
        if result is None or isinstance(result, str):
            return result
        raise RowError(f"`format` returned {type(result).__name__}. Return a row, messages, a text or None.")

    def ahead(self, rows: list[Row | Malformed]) -> list[Row | Malformed]:
        """The rows with their results, for another process. The function may use what only this one has."""
        return [self._ahead(row) if isinstance(row, Row) else row for row in rows] if self else rows

    def _ahead(self, row: Row) -> Row:
        fields = _Formatted(row.fields)
        try:
            fields.result = pickle.dumps(self(row.fields))
        except RowError as error:
            fields.result = pickle.dumps(error)
        return Row(row.file, row.line, fields)

    def sample(self, rows: Iterable[Row | Malformed]) -> list[dict[str, Any] | str | None]:
        """What it makes of the rows that it can read. The others are reported when they are encoded."""
        results = []
        for row in rows:
            with suppress(RowError):
                if isinstance(row, Row):
                    results.append(self(row.fields))
        return results

    def digest(self, opened: Opened) -> str:
        """A hash of what it returns. A hash of its code would miss the files or the clock that it reads."""
        digest = hashlib.sha256()
        for row in opened.rows() if self else ():
            forms = [row.fields] if isinstance(row, Row) else []
            if forms and opened.running_text:  # some encoders show it a line without its newline
                forms.append({"text": forms[0]["text"].removesuffix("\n")})
            for fields in forms:
                try:
                    text = ascii(found := self(fields))
                    digest.update(serialized(opened.name, found) if LIVE_IMAGE in text else text.encode())
                except RowError as error:
                    digest.update(ascii(error).encode())
        return digest.hexdigest()

    def tables(self, rows: Iterable[Row | Malformed]) -> list[dict[str, Any]]:
        """Those of `sample` that have columns."""
        return [fields for fields in self.sample(rows) if isinstance(fields, dict)]


def left_out(row: Row) -> Dropped:
    return row.dropped("`format` returned None")
