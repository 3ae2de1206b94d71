"""Reading users' data into rows: `open_source(source).rows()`.

Readers know files and containers. What the columns mean is left to the encoders.
"""

from pathlib import Path

from tunery.core.errors import DataError
from tunery.core.imports import is_reference, load_function
from tunery.data.readers import hub
from tunery.data.readers.base import Opened
from tunery.data.readers.columnar import is_dataset
from tunery.data.readers.files import Files
from tunery.data.readers.live import Generated
from tunery.data.readers.locate import find_files, is_hub_id
from tunery.settings.data import Source

__all__ = ["Opened", "open_source"]


def open_source(source: Source, *, evaluation: bool = False) -> Opened:
    """Find the data that `source` names. With `evaluation`, the default split is validation or test."""
    where = source.path
    if is_dataset(where):
        return hub.open_dataset(source, where, "dataset", evaluation)
    if callable(where):
        return Generated(source, getattr(where, "__name__", "data").strip("<>"), where)
    if not isinstance(where, str):
        return Generated(source, "data", lambda: where)
    try:
        if is_reference(where) and not Path(where).exists():
            return Generated(source, where.rpartition(":")[2], load_function(where, "data"))
        if is_hub_id(where) or hub.is_dataset_folder(source):
            return hub.load(source, evaluation)
        return Files(source, *find_files(where, source.split, evaluation), evaluation)
    except OSError as error:
        raise DataError(f"Cannot read {str(error.filename or where)[:300]}: {error.strerror}.") from error
