"""Examples and their row counts in one memory-mapped Arrow file. docs/data-cache.md gives the format."""

import hashlib
import json
import operator
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, Literal, Self, overload

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tunery.core.errors import StorageError
from tunery.core.images import images_in
from tunery.core.types import Example, R, Tokens, read_info
from tunery.data.images.intake import Received
from tunery.data.images.sources import keys_now
from tunery.data.rows import Detected
from tunery.data.store.account import Account, Note, Notices
from tunery.storage.staging import link_or_copy, staged, write_text

FORMAT = "1"
_FIELDS = {"ids": "int32", "weights": "float32", "context": "int32", "types": "int32", "labels": "int32"}
_PART = pa.struct([(name, pa.list_(pa.type_for_alias(kind))) for name, kind in _FIELDS.items()])
_IMAGE = pa.struct([("key", pa.int64()), ("file", pa.large_binary())])
_SCHEMA = pa.schema(
    [("tokens", pa.int64()), ("parts", pa.list_(_PART)), ("info", pa.string()), ("images", pa.list_(_IMAGE))],
    metadata={"tunery": FORMAT},
)
# A record batch ends at whichever comes first. These bound the writer's memory.
_BATCH_TOKENS = 2**18
_BATCH_ENTRIES = 2**13
_BATCH_IMAGE_BYTES = 2**24


class Store(Sequence[Example]):
    """A finished file. Only the pages that are asked for are read."""

    def __init__(self, path: str | Path, names: Sequence[str] | None = None) -> None:
        """`names` are the source's and its files', where the content may have been prepared under others."""
        self._given = names
        self.read_from(path)

    def read_from(self, path: str | Path) -> None:
        """Later calls must name a copy of the same file."""
        self.path = Path(path)
        try:
            self._file = pa.ipc.open_file(pa.memory_map(str(path)))
            found = self._file.schema.metadata[b"tunery"].decode()
            if found != FORMAT:
                raise ValueError(f"its format is {found}, and this version of tunery reads format {FORMAT}")
            self._index = self._metadata(self._file.num_record_batches - 1)
            self._starts = [0, *accumulate(self._index["sizes"])]
            self._built_as = [self._index["account"]["name"], *self._index["files"]]
            beside = _names_file(self.path)
            self._names: list[str] = list(
                self._given or (json.loads(beside.read_bytes()) if beside.exists() else self._built_as)
            )
            self.name, *self.files = self._names
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise StorageError(f"Cannot read the prepared data in {path}: {error}") from error

    @property
    def digest(self) -> str:
        """A hash of the examples, and so of their images. An old store has only that of its rows."""
        return self._index.get("examples_digest", self._index["account"]["digest"])

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...
    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        if isinstance(index, slice):
            return [self[at] for at in range(len(self))[index]]
        index = range(len(self))[operator.index(index)]
        batch = bisect_right(self._starts, index) - 1
        return _decode(self._file.get_batch(batch).slice(index - self._starts[batch], 1))[0]

    def __iter__(self) -> Iterator[Example]:
        for batch in self._batches():
            yield from _decode(batch)

    def infos(self, kind: type[R]) -> Iterator[R]:
        """Each example's `info`, without the cost of decoding its tokens."""
        for batch in self._batches():
            for stored in batch["info"].to_pylist():
                info = read_info(json.loads(stored))
                assert isinstance(info, kind)
                yield info

    def lengths(self) -> NDArray[np.int64]:
        """The tokens in each example."""
        # `to_numpy` would import pandas.
        return np.concatenate([np.from_dlpack(batch["tokens"]) for batch in self._batches()])

    def has_image(self, key: int) -> bool:
        return key in self._image_places

    def image(self, key: int) -> bytes:
        batch, place = self._image_places[key]
        return self._file.get_batch(batch)["images"].values.field("file")[place].as_py()

    @cached_property
    def _image_places(self) -> dict[int, tuple[int, int]]:
        return {
            key: (number, place)
            for number, batch in enumerate(self._batches() if self.account.images else ())
            for place, key in enumerate(batch["images"].values.field("key").to_pylist())
        }

    def changed_images(self, files: Sequence[str]) -> str | None:
        """What the image files that the rows of `files` name now hold, unless it is what they held."""
        listed = self._index.get("image_files", ())
        now = keys_now(((number, name) for number, name, _ in listed), files)
        return None if now == [key for *_, key in listed] else str(now)

    @cached_property
    def account(self) -> Account:
        account = Account(**self._index["account"] | {"name": self.name})
        for number in self._index["noted"]:
            notes = self._metadata(number)
            account.cut += notes["cut"]
            account.dropped += notes["dropped"]
        renamed = dict(zip(self._built_as, self._names, strict=False))
        for note in (*account.cut, *account.dropped, *account.notices):
            note["file"] = renamed.get(note["file"], note["file"])
        # A document is found to be empty only after later rows were read.
        order = {file: number for number, file in enumerate(self.files)}
        account.dropped.sort(key=lambda note: (order.get(note["file"], 0), note["line"]))
        return account

    def link(self, target: Path) -> None:
        """Give the file a second name, which outlasts the first. Only another file system takes a copy."""
        with staged(target) as stage:
            link_or_copy(self.path, stage)
            if self._names == self._built_as:
                _names_file(target).unlink(missing_ok=True)
            else:
                write_text(_names_file(target), json.dumps(self._names))

    def _batches(self) -> Iterator[pa.RecordBatch]:
        return map(self._file.get_batch, range(self._file.num_record_batches))

    def _metadata(self, number: int) -> dict[str, Any]:
        return json.loads(self._file.get_batch_with_custom_metadata(number).custom_metadata[b"tunery"])


class Writer:
    """Streams examples, and notes on rows, to a file. The file is a store once `finish` has run."""

    def __init__(self, path: Path, images: Received | None = None) -> None:
        """Each of `images` is stored with the first example that shows it."""
        self._received, self._stored = images, set[int]()
        self._images: list[list[tuple[int, bytes]]] = []
        self._waiting_bytes = 0
        self._sink = pa.OSFile(str(path), "wb")
        self._file = pa.ipc.new_file(self._sink, _SCHEMA)
        self._examples: list[Example] = []
        self._lengths: list[int] = []
        self._notes: dict[str, list[Note]] = {"cut": [], "dropped": []}
        self._waiting_tokens = self._waiting_entries = 0
        self.notices = Notices()
        self._sizes: list[int] = []
        self._noted: list[int] = []
        self._tokens = self._trained_tokens = self._dropped = 0
        self._digest = hashlib.sha256()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._sink.close()

    def add(self, example: Example) -> None:
        self._examples.append(example)
        self._lengths.append(example.tokens)
        self._waiting_tokens += self._lengths[-1]
        self._waiting_entries += len(example.parts)
        self._images.append(list(self._new_images(example, self._received)) if self._received else [])
        full = self._waiting_tokens >= _BATCH_TOKENS or self._waiting_entries >= _BATCH_ENTRIES
        if full or self._waiting_bytes >= _BATCH_IMAGE_BYTES:
            self._flush()

    def _new_images(self, example: Example, received: Received) -> Iterator[tuple[int, bytes]]:
        for part in example.parts if received.count else ():
            for key, _ in images_in(part.ids):
                if key not in self._stored:
                    self._stored.add(key)
                    self._waiting_bytes += len(file := received.image(key))
                    yield key, file

    def note(self, kind: Literal["cut", "dropped"], note: Note) -> None:
        self._notes[kind].append(note)
        self._waiting_entries += 1
        if self._waiting_entries >= _BATCH_ENTRIES:
            self._flush()

    def finish(self, *, name: str, digest: str, detected: Detected, rows: int, files: Sequence[str]) -> None:
        self._flush()
        account = {
            "name": name,
            "digest": digest,
            **vars(detected),
            "rows": rows,
            "kept": rows - self._dropped,
            "examples": sum(self._sizes),
            "tokens": self._tokens,
            "trained_tokens": self._trained_tokens,
            "images": len(self._stored),
            "notices": list(self.notices.values()),
        }
        # Arrow fixes a file's own metadata before its first batch, so the totals go on an empty last one.
        named = [[*path, key] for path, key in self._received.paths.items()] if self._received else []
        index: dict[str, object] = {
            "sizes": self._sizes,
            "noted": self._noted,
            "image_files": sorted(named, key=str),
        }
        index |= {"account": account, "files": list(files), "examples_digest": self._digest.hexdigest()}
        _write(self._file, _encode([], [], []), index)
        self._file.close()

    def _flush(self) -> None:
        batch = _encode(self._examples, self._lengths, self._images)
        self._tokens += self._waiting_tokens
        self._trained_tokens += int(np.count_nonzero(batch["parts"].values.field("weights").values))
        self._digest.update(str(self._lengths).encode())
        for name in _FIELDS:  # an image's ids spell a hash of its file
            self._digest.update(np.from_dlpack(batch["parts"].values.field(name).values).data)
        self._digest.update("".join(batch["info"].to_pylist()).encode())
        self._dropped += len(self._notes["dropped"])
        noted = any(self._notes.values())
        if noted:
            self._noted.append(len(self._sizes))
        self._sizes.append(len(batch))
        _write(self._file, batch, self._notes if noted else None)
        self._examples, self._lengths, self._notes = [], [], {"cut": [], "dropped": []}
        self._images, self._waiting_tokens, self._waiting_entries, self._waiting_bytes = [], 0, 0, 0


def _names_file(store: Path) -> Path:
    return store.with_suffix(".names.json")


def _write(file: pa.ipc.RecordBatchFileWriter, batch: pa.RecordBatch, metadata: object) -> None:
    file.write_batch(batch, custom_metadata=metadata and {"tunery": json.dumps(metadata)})


def _encode(
    examples: Sequence[Example], lengths: Sequence[int], images: list[list[tuple[int, bytes]]]
) -> pa.RecordBatch:
    parts = [part for example in examples for part in example.parts]
    fields = [pa.array([getattr(part, field.name) for part in parts], field.type) for field in _PART]
    offsets = np.cumsum([0, *(len(example.parts) for example in examples)], dtype=np.int32)
    # JSON is written as ASCII, which carries even half of a surrogate pair.
    infos = [json.dumps(example.info.as_json()) for example in examples]
    listed = pa.ListArray.from_arrays(offsets, pa.StructArray.from_arrays(fields, fields=list(_PART)))
    return pa.record_batch([lengths, listed, infos, images], _SCHEMA)


def _decode(batch: pa.RecordBatch) -> list[Example]:
    parts = batch["parts"].values
    bounds = batch["parts"].offsets.to_pylist()
    parts = parts.slice(bounds[0], bounds[-1] - bounds[0])
    tokens = list(map(Tokens, *(_arrays(parts.field(name)) for name in _FIELDS)))
    return [
        Example(tuple(tokens[start - bounds[0] : stop - bounds[0]]), read_info(json.loads(info)))
        for (start, stop), info in zip(pairwise(bounds), batch["info"].to_pylist(), strict=True)
    ]


def _arrays(lists: pa.ListArray) -> Sequence[Any]:
    # Copies, because the file's pages are read-only and torch wants arrays that it may write.
    return [None if array is None else array.copy() for array in lists.to_numpy(zero_copy_only=False)]
