"""Datasets of the `datasets` library: live objects, saved folders and hub ids."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from tunery.core.console import notice
from tunery.core.errors import DataError
from tunery.core.imports import require
from tunery.data.readers.base import Opened, Rows, Unused, choose_split
from tunery.data.readers.columnar import unread, without_padding
from tunery.data.readers.live import Generated
from tunery.data.readers.locate import HUB_PREFIX
from tunery.data.rows import Malformed, Row
from tunery.settings.data import Source

_BATCH_BYTES = 2**22
_DIGEST_BYTES = 2**27


def is_dataset_folder(source: Source) -> bool:
    """Whether the path is a folder from `save_to_disk`, or a copy of a hub dataset that lists its files."""
    folder = Path(source.path).expanduser()
    card = folder / "README.md"
    return _was_saved(folder) or (card.is_file() and b"\nconfigs:" in card.read_bytes().split(b"\n---")[0])


def load(source: Source, evaluation: bool) -> Opened:
    datasets = require("datasets", "datasets")
    folder = Path(source.path).expanduser()
    local = folder.is_dir()
    where = str(folder) if local else source.path.removeprefix(HUB_PREFIX)
    try:
        if local and _was_saved(folder):
            data = datasets.load_from_disk(where)
        else:
            # A limit is how one tries a huge dataset, so it should not download or convert all of it.
            streaming = source.limit is not None
            data = datasets.load_dataset(where, source.config, revision=source.revision, streaming=streaming)
    except Exception as error:  # its errors share no base
        cause = "" if local else "there is no such file or folder, and as a hub dataset "
        raise DataError(
            f"{where}: {cause}it cannot be loaded. Check the name, and the source's config and revision. "
            f"{type(error).__name__}: {error}"
        ) from error
    return open_dataset(source, data, folder.resolve().name if local else where, evaluation)


def open_dataset(source: Source, data: Any, name: str, evaluation: bool) -> Opened:
    split = None
    if isinstance(data, Mapping):
        split = choose_split(name, list(data), source.split, evaluation)
        if not source.split and len(data) > 1:
            notice(f"{name}: reading the split '{split}'.")
        data = data[split]
    if hasattr(data, "__len__") and data.format["type"] != "custom":
        opened: Opened = _Stored(source, name, data)
    else:  # a stream's rows, or those of a transform, are known only by running it
        opened = Generated(source, name, lambda: data if hasattr(data, "__len__") else data.with_format(None))
    opened.features, opened.split = data.features or {}, split
    return opened


class _Stored(Opened):
    """A `Dataset`, whose rows are in Arrow tables."""

    def __init__(self, source: Source, name: str, data: Any) -> None:
        super().__init__(source, name)
        self._data = data.take(source.limit) if source.limit and source.limit < len(data) else data
        table = data.data
        self._sizes = {name: table[name].nbytes / max(len(table), 1) for name in table.column_names}

    def _read(self, unused: Unused | None) -> Rows:
        number, left = 0, unread(self._sizes, unused)
        read = [name for name in self._sizes if name not in left]
        size = sum(self._sizes[name] for name in read)
        data = self._data.with_format(None, read)  # a copy
        images = list(_image_features(data.info.features))
        if images and self.source.format:
            yield from self._decoded(data)
            return
        for feature in images:
            feature.decode = False  # their files are kept as they are, and a broken one is one bad row
        for batch in data.iter(_rows_in(_BATCH_BYTES, size, 512)):
            for values in zip(*batch.values(), strict=True):
                number += 1
                fields = without_padding(dict(zip(batch, values, strict=True)))
                yield Row(self.name, number, self._sizes | left | fields if left else fields)

    def _decoded(self, data: Any) -> Rows:
        """A `format` function gets PIL images, as from the dataset itself."""
        for index in range(len(data)):
            try:
                yield Row(self.name, index + 1, without_padding(data[index]))
            except (OSError, ValueError, Image.DecompressionBombError) as error:
                yield Malformed(self.name, index + 1, f"its image cannot be read ({error}). Replace it.")

    def _content(self) -> Iterator[bytes]:
        # Not its fingerprint, which describes how it was made rather than what it holds.
        yield repr(self._data.features).encode()
        rows = _rows_in(_DIGEST_BYTES, sum(self._sizes.values()), 4096)
        for table in self._data.with_format("arrow").iter(rows):
            for batch in table.combine_chunks().to_batches():
                yield batch.serialize().to_pybytes()


def _image_features(feature: Any) -> Iterator[Any]:
    if type(feature).__name__ == "Image":
        yield feature
    elif isinstance(feature, Mapping):
        for inner in feature.values():
            yield from _image_features(inner)
    elif hasattr(feature, "feature"):
        yield from _image_features(feature.feature)


def _rows_in(budget: int, row: float, most: int) -> int:
    return max(1, min(most, int(budget / max(row, 1))))


def _was_saved(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or (
        (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    )
