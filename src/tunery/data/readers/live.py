"""Rows from Python: lists, data frames, generators and functions."""

import hashlib
import json
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from tunery.core.errors import DataError, SettingError, TuneryError
from tunery.data.readers.base import Opened, Rows, as_row
from tunery.data.readers.columnar import BATCH, batch_rows
from tunery.settings.data import Source


def open_object(source: Source) -> Opened:
    data = source.path
    if callable(data):
        return Generated(source, getattr(data, "__name__", "data").strip("<>"), data)
    if hasattr(data, "__arrow_c_stream__"):  # pandas, Polars and Arrow tables
        return Generated(source, "data", lambda: _frame_rows(data))
    if isinstance(data, Mapping | bytes) or not isinstance(data, Iterable):
        raise SettingError(
            f"data: a {type(data).__name__} is not a source of rows. Give a file, folder, glob, hub id or "
            "function, a list of rows, or settings that include path."
        )
    return (
        Listed(source, "data", data)
        if isinstance(data, Sequence)
        else Generated(source, "data", lambda: data)
    )


class Listed(Opened):
    """Rows that are in memory already."""

    def __init__(self, source: Source, name: str, values: Sequence[Any]) -> None:
        super().__init__(source, name)
        self._values = values

    def _read(self) -> Rows:
        return (as_row(self.name, number, value) for number, value in enumerate(self._values, 1))

    def _content(self) -> Iterator[bytes]:
        return (_serialized(self.name, batch) for batch in _batches(self._values, self.source.limit))


class Generated(Opened):
    """Rows that code yields.

    The code runs once, into a temporary file: it may be slow, random or impossible to restart, and the
    digest has to describe the very rows that are trained on.
    """

    def __init__(self, source: Source, name: str, produce: Callable[[], Any]) -> None:
        super().__init__(source, name)
        self._produce = produce

    def _read(self) -> Rows:
        return (as_row(self.name, number, value) for number, value in enumerate(self._replay(), 1))

    def _content(self) -> Iterator[bytes]:
        yield self._spool[1]

    def _replay(self) -> Iterator[Any]:
        with Path(self._spool[0].name, "rows").open("rb") as stream:
            while stream.peek(1):
                yield from pickle.load(stream)

    @cached_property
    def _spool(self) -> tuple[tempfile.TemporaryDirectory[str], bytes]:
        folder, digest = tempfile.TemporaryDirectory(prefix="tunery-rows-"), hashlib.sha256()
        count = 0
        try:
            values = self._produce()
            if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
                raise DataError(
                    f"{self.name} returned a {type(values).__name__}. It must yield or return rows."
                )
            with Path(folder.name, "rows").open("wb") as stream:
                for value in islice(values, self.source.limit):
                    # One at a time, since a generator may fill the same dict again for its next row.
                    pickle.dump([value], stream)
                    digest.update(_serialized(self.name, [value]))
                    count += 1
        except Exception as error:
            folder.cleanup()
            if isinstance(error, TuneryError):
                raise
            raise DataError(
                f"{self.name} failed at row {count + 1}: {type(error).__name__}: {error}"
            ) from error
        return folder, digest.digest()


def _frame_rows(frame: Any) -> Iterator[dict[str, Any]]:
    import pyarrow

    return batch_rows(pyarrow.table(frame).to_batches(BATCH))


def _batches(values: Iterable[Any], limit: int | None) -> Iterator[list[Any]]:
    remaining = islice(values, limit)
    return iter(lambda: list(islice(remaining, BATCH)), [])


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    return (
        value.tolist() if hasattr(value, "tolist") else repr(value)
    )  # an array's repr leaves out its middle


_ENCODER = json.JSONEncoder(default=_plain, check_circular=False)


def _serialized(name: str, values: list[Any]) -> bytes:
    """Bytes that are equal for equal rows, which their pickles need not be."""
    try:
        return _ENCODER.encode(values).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise DataError(
            f"{name} has a row that is not plain data ({error}). Use what JSON can hold."
        ) from error
