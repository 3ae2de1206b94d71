"""Building a model that fits in no single process, with the code that builds any other.

Every process runs the same loading, resizing and merging, so the values are those that one process gets.
But only the last few matrices that were used are whole. Of any other, a process keeps its share of the
bytes, and the shares are put together again when it is next used. A storage is what is scattered, so views
and writes in place work as ever.
"""

import gc
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any
from unittest import mock
from weakref import WeakKeyDictionary, ref

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tunery.devices.device import Device

_FEWEST_BYTES = 2**12
_WHOLE_AT_ONCE = 3
# fmt: off
_READ_NO_VALUES = {
    "data", "detach", "device", "dim", "dtype", "element_size", "grad", "is_cpu", "is_floating_point",
    "is_meta", "ndim", "numel", "requires_grad", "requires_grad_", "shape", "size", "__hash__", "__len__",
}
# fmt: on


@dataclass
class _Matrix:
    number: int
    """The same on every process."""
    nbytes: int
    share: Tensor | None = None
    """This process's bytes, on its device. None while the storage is whole."""


class Scattering(TorchFunctionMode):
    """Over the processes of `group`, which must all make the same calls with the same values."""

    def __init__(self, group: dist.ProcessGroup, device: Device) -> None:
        super().__init__()
        self._group, self._device, self._numbers = group, device, count()
        self._matrices: WeakKeyDictionary[UntypedStorage, _Matrix] = WeakKeyDictionary()
        # One that is freed keeps its place, as the processes need not collect their garbage together.
        self._whole: deque[tuple[int, ref[UntypedStorage]]] = deque()
        self._entered = self._paused = self._met = False

    @contextmanager
    def building(self) -> Iterator[None]:
        """What is made inside is scattered. What is still in use at the end is made whole."""
        if self._entered:
            yield
            return
        self._entered, self._met = True, False
        try:
            with self, mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"):  # a mode has one thread
                yield
            gc.collect()
            left = {matrix.number: storage for storage, matrix in self._matrices.items()}
            for number in sorted(set.intersection(*self._device.team.gather(set(left)))):
                self._assemble(left[number])
        finally:
            self._entered = False
            self._matrices.clear()
            self._whole.clear()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Inside, the processes may differ. A matrix must be taken before it is read."""
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def take(self, tensor: Tensor) -> Tensor:
        """Make it whole for good."""
        for storage in _storages([tensor]):
            if storage in self._matrices:
                self._assemble(storage)
                del self._matrices[storage]
        return tensor

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if self._paused or _name(function) in _READ_NO_VALUES:
            return function(*args, **kwargs or {})
        read = _storages(tree_leaves((args, kwargs)))
        for storage in read:
            if storage in self._matrices:
                self._assemble(storage)
                self._note_use(storage)
        result = function(*args, **kwargs or {})
        for storage in _storages(x for x in tree_leaves(result) if isinstance(x, Tensor) and x.ndim > 1):
            if storage not in read and storage not in self._matrices and storage.nbytes() >= _FEWEST_BYTES:
                self._matrices[storage] = _Matrix(next(self._numbers), storage.nbytes())
                self._note_use(storage)
        while len(self._whole) > _WHOLE_AT_ONCE:
            oldest = self._whole.popleft()[1]()
            if oldest is not None and oldest in self._matrices and oldest.resizable():
                self._scatter(oldest)
        return result

    def _note_use(self, storage: UntypedStorage) -> None:
        number = self._matrices[storage].number
        self._whole = deque([*(used for used in self._whole if used[0] != number), (number, ref(storage))])

    def _scatter(self, storage: UntypedStorage) -> None:
        own = self._shares(storage)[self._group.rank()]
        self._matrices[storage].share = own.to(self._device.torch, copy=True)
        storage.resize_(0)

    def _assemble(self, storage: UntypedStorage) -> None:
        matrix = self._matrices[storage]
        if matrix.share is None:
            return
        if not self._met:  # a node may still be downloading the model, for longer than NCCL would wait
            self._met = True
            self._device.team.gather(None)
        storage.resize_(matrix.nbytes)
        for rank, place in enumerate(self._shares(storage)):
            own = rank == self._group.rank()
            sent = matrix.share if own else torch.empty_like(place, device=self._device.torch)
            dist.broadcast(sent, group=self._group, group_src=rank)
            place.copy_(sent)
        matrix.share = None

    def _shares(self, storage: UntypedStorage) -> tuple[Tensor, ...]:
        as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return as_bytes.tensor_split(self._group.size())


def _name(function: Any) -> str:
    """Of a function, or of the attribute that it gets or sets."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") if name in ("__get__", "__set__") else name


def _storages(values: Iterable[object]) -> list[UntypedStorage]:
    tensors = (x for x in values if isinstance(x, Tensor) and not hasattr(x, "to_local"))
    return [x.untyped_storage() for x in tensors if x.layout is torch.strided and not x.is_meta]
