"""From an image's key back to its pixels, decoded beside the training step."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TYPE_CHECKING, Protocol

from PIL import Image

from tunery.data.images.decoding import decode
from tunery.data.images.processor import Processor

if TYPE_CHECKING:
    from torch import Tensor

AHEAD_BYTES = 2**28
"""About the most that is decoded ahead of its use."""
_AHEAD_IMAGES = 1024


class Holder(Protocol):
    def has_image(self, key: int) -> bool: ...

    def image(self, key: int) -> bytes: ...


class StoredAlbum:
    """The images of some stores. One that was decoded ahead is handed over once, and not kept."""

    def __init__(self, processor: Processor, holders: Sequence[Holder]) -> None:
        self._processor, self._holders = processor, holders
        self._pool = ThreadPoolExecutor(1, "tunery-images")
        self._ahead: dict[int, Future[Mapping[str, Tensor] | None]] = {}
        self._sizes: dict[int, int] = {}
        self._lock = threading.Lock()

    def picture(self, key: int) -> Image.Image:
        return decode(next(holder for holder in self._holders if holder.has_image(key)).image(key))

    def inputs(self, key: int) -> Mapping[str, "Tensor"]:
        ahead = self._ahead.get(key)
        found = ahead.result() if ahead and not ahead.cancel() else None
        self._forget(key)
        return found or self._processor.inputs(self.picture(key))

    def prefetch(self, keys: Iterable[int]) -> None:
        """What was asked for earlier and never fetched gives way once the limit is reached."""
        wanted = dict.fromkeys(islice(keys, _AHEAD_IMAGES))
        if wanted and (self._full() or len(self._ahead) > _AHEAD_IMAGES):
            for key in self._ahead.keys() - wanted:
                self._forget(key)
        for key in wanted:
            if key not in self._ahead:
                with self._lock:
                    self._sizes[key] = 0
                self._ahead[key] = self._pool.submit(self._decode_ahead, key)

    def _full(self) -> bool:
        with self._lock:
            return sum(self._sizes.values()) >= AHEAD_BYTES

    def _forget(self, key: int) -> None:
        if ahead := self._ahead.pop(key, None):
            ahead.cancel()
        with self._lock:
            self._sizes.pop(key, None)

    def _decode_ahead(self, key: int) -> Mapping[str, "Tensor"] | None:
        if self._full():
            return None
        found = self._processor.inputs(self.picture(key))
        with self._lock:
            if key in self._sizes:
                self._sizes[key] = sum(tensor.nbytes for tensor in found.values())
        return found
