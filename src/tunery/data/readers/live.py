"""Rows from Python: lists, data frames, generators and functions."""

import hashlib
import json
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import islice
from typing import IO, Any

from PIL import Image

from tunery.core.errors import DataError, TuneryError
from tunery.data.readers.base import Opened, Rows, Unused, as_row
from tunery.data.readers.columnar import BATCH, batch_rows, is_dataset, without_padding
from tunery.settings.data import Source


class Generated(Opened):
    """Rows that code yields, or that a list holds.

    The code runs once, into a temporary file: it may be slow, random or impossible to restart, and the
    digest has to describe the very rows that are trained on.
    """

    def __init__(self, source: Source, name: str, produce: Callable[[], Any]) -> None:
        super().__init__(source, name)
        self._produce = produce

    def _read(self, unused: Unused | None) -> Rows:
        (spool, _, count), place = self._spool, 0
        for number in range(1, count + 1):
            spool.seek(place)  # another reading may be under way
            value = pickle.load(spool)
            place = spool.tell()
            yield as_row(self.name, number, value)

    def _content(self) -> Iterator[bytes]:
        yield self._spool[1]

    @cached_property
    def _spool(self) -> tuple[IO[bytes], bytes, int]:
        """The file, and the digest and number of its rows."""
        spool = tempfile.TemporaryFile()  # noqa: SIM115  (it lives as long as this source)
        weakref.finalize(self, spool.close)
        digest, count = hashlib.sha256(), 0
        try:
            # One at a time, since a generator may fill the same dict again for its next row.
            for value in islice(_values(self.name, self._produce()), self.source.limit):
                digest.update(serialized(self.name, value))
                pickle.dump(value, spool)
                count += 1
        except TuneryError:
            raise
        except Exception as error:
            raise DataError(
                f"{self.name} failed at row {count + 1}: {type(error).__name__}: {error}"
            ) from error
        return spool, digest.digest(), count


def _values(name: str, data: Any) -> Iterable[Any]:
    if hasattr(data, "__arrow_c_stream__"):  # pandas, Polars and Arrow tables, which iterate over columns
        import pyarrow

        return batch_rows(pyarrow.table(data).to_batches(BATCH))
    if isinstance(data, str | bytes | Mapping) or not isinstance(data, Iterable):
        raise DataError(
            f"{name}: a {type(data).__name__} is not a series of rows. Give a list of rows, or a function "
            "that yields them."
        )
    return map(without_padding, data) if is_dataset(data) else data


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Image.Image):  # its repr holds an address, and no pixel
        facts = value.mode, value.size, value.getpalette(), value.info, dict(value.getexif())
        return hashlib.sha256(repr(facts).encode() + value.tobytes()).hexdigest()
    # An array's repr leaves out its middle.
    return value.tolist() if hasattr(value, "tolist") else repr(value)


_ENCODER = json.JSONEncoder(default=_plain, check_circular=False)


def serialized(name: str, values: object) -> bytes:
    """Bytes that are equal for equal rows, which their pickles need not be."""
    try:
        return _ENCODER.encode(values).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise DataError(
            f"{name} has a row that is not plain data ({error}). Use what JSON can hold."
        ) from error
