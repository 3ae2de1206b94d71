"""Reading tensors of which each process wrote some rows. It needs no other process."""

import json
import math
import zlib
from dataclasses import dataclass
from pathlib import Path
from types import EllipsisType
from typing import NamedTuple

import torch

from tunery.core.errors import StorageError
from tunery.storage.damage import PARTS
from tunery.storage.tensor_files import TYPE_NAMES, TYPES


class Part(NamedTuple):
    file: str
    offset: int
    size: int
    crc32: int


@dataclass(frozen=True)
class InParts:
    """A tensor that is read when it is indexed, as a slice of safetensors is. `parts` follow its rows."""

    folder: Path
    dtype: torch.dtype
    shape: tuple[int, ...]
    parts: list[Part]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def get_dtype(self) -> str:
        return TYPE_NAMES[self.dtype]

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def __getitem__(self, rows: slice | EllipsisType) -> torch.Tensor:
        """Only the parts that hold some of these rows are read."""
        shape, first = self.shape, 0
        if isinstance(rows, slice):
            wanted = range(len(self))[rows]
            shape = (len(wanted), *shape[1:])
            first = wanted.start * math.prod(shape[1:]) * self.dtype.itemsize
        found, start = bytearray(math.prod(shape) * self.dtype.itemsize), -first
        if not found:
            return torch.empty(shape, dtype=self.dtype)
        for part in self.parts:
            low, high = max(start, 0), min(start + part.size, len(found))
            if low < high:
                found[low:high] = memoryview(self._read(part))[low - start : high - start]
            start += part.size
        return torch.frombuffer(found, dtype=self.dtype).view(shape).clone()  # torch's own is aligned

    def _read(self, part: Part) -> bytes:
        path = self.folder / Path(part.file).name
        try:
            with path.open("rb") as file:
                file.seek(part.offset)
                content = file.read(part.size)
        except OSError as error:
            raise _damaged(path, f"cannot be read ({error.strerror})") from error
        if len(content) != part.size or zlib.crc32(content) != part.crc32:
            raise _damaged(path, "is damaged, or belongs to another checkpoint")
        return content


@dataclass(frozen=True)
class Parts:
    tensors: dict[str, InParts]
    conversions: list[str] | None
    """Of a model's weights: the rules of `transformers` that turned its original files into these."""


def read_parts(folder: Path) -> Parts:
    try:
        index = json.loads((folder / PARTS).read_bytes())
        tensors = {
            name: InParts(folder, TYPES[one["dtype"]], tuple(one["shape"]), [Part(*p) for p in one["parts"]])
            for name, one in index["tensors"].items()
        }
        for name, tensor in tensors.items():
            if sum(part.size for part in tensor.parts) != math.prod(tensor.shape) * tensor.dtype.itemsize:
                raise ValueError(f"the parts of {name} do not add up")
        return Parts(tensors, index.get("conversions"))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise _damaged(folder / PARTS, f"cannot be read ({error})") from error


def _damaged(path: Path, problem: str) -> StorageError:
    return StorageError(
        f"{path} {problem}. Restore it from a copy, or move {path.parent.parent.name} out of "
        "checkpoints/, so that the one before is used."
    )
