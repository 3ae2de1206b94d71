"""Loading, merging and running a model that does not fit in memory, with the code for any other."""

import ctypes
import gc
import mmap
import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tunery.devices import host
from tunery.storage.staging import workspace

_FEWEST_BYTES = 2**20


@contextmanager
def paging(target: Path) -> Iterator[None]:
    """Inside, each large matrix lives in a file near `target`, and is in memory only while it is used."""
    host.return_large_blocks()
    with workspace(target) as folder:
        with _Paging(folder), mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"):  # it has one thread
            yield
        gc.collect()  # some file systems keep a file's name until it is unmapped


class _Paging(TorchFunctionMode):
    """The files are mapped, so whatever reads or changes a matrix unseen still finds its values."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._paged: WeakSet[UntypedStorage] = WeakSet()
        self._libc = ctypes.CDLL(None) if hasattr(mmap, "MADV_DONTNEED") else None

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = function(*args, **kwargs or {})
        read = [value.untyped_storage() for value in tree_leaves((args, kwargs)) if _is_in_memory(value)]
        for storage in read:
            if self._libc and storage in self._paged:  # its pages leave this process, and stay in the file
                start, size = ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes())
                self._libc.madvise(start, size, mmap.MADV_DONTNEED)
        # What starts with an axis of 1 is a batch's activations.
        if _is_in_memory(result) and result.ndim > 1 and len(result) > 1 and not result.requires_grad:
            storage = result.untyped_storage()
            if storage.nbytes() >= _FEWEST_BYTES and storage not in read and storage not in self._paged:
                result.set_(self._in_a_file(storage), result.storage_offset(), result.shape, result.stride())
        return result

    def _in_a_file(self, storage: UntypedStorage) -> UntypedStorage:
        file = self._folder / uuid.uuid4().hex
        # Written before it is mapped, so that a full disk is an error and not a SIGBUS.
        file.write_bytes(torch.empty(0, dtype=torch.uint8).set_(storage).numpy().data)
        mapped = UntypedStorage.from_file(str(file), shared=True, nbytes=storage.nbytes())
        assert isinstance(mapped, UntypedStorage)
        with suppress(PermissionError):  # on Windows it goes with its folder
            file.unlink()
        self._paged.add(mapped)
        return mapped


def _is_in_memory(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and value.layout is torch.strided
