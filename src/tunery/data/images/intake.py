"""Taking in the images that rows name: each is read, checked and given its mark."""

import tempfile
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO

from PIL import Image

from tunery.data.images.decoding import as_file, measure
from tunery.data.images.processor import Processor
from tunery.data.images.sources import Named, download, key_of, read_data_uri, read_file
from tunery.data.schema.images import MARK, OPENING, TAG, mark
from tunery.data.schema.messages import ChatMessage, RowError


class LateImage(Exception):
    """A source has an image after all, and its earlier rows were checked as plain text."""


class Received:
    """The images of one source's `files`, or of a chat. Their bytes wait in a nameless file in `folder`."""

    def __init__(
        self, processor: Processor, urls: bool, files: Sequence[str] = (), folder: Path | None = None
    ) -> None:
        self.processor, self._urls, self._files, self._folder = processor, urls, files, folder
        self._numbers = {file: number for number, file in enumerate(files)}
        self.paths: dict[Named, int | None] = {}
        """The key of each file that a row has named; None if it could not be read."""
        self.expected = True
        """Whether the source is known to have images. Only then is an image's mark in a text a fault."""
        self._marks: dict[object, str] = {}
        self._places: dict[int, tuple[int, int]] = {}
        self._lock = threading.Lock()

    @property
    def count(self) -> int:
        return len(self._places)

    def has_image(self, key: int) -> bool:
        return key in self._places

    def image(self, key: int) -> bytes:
        start, size = self._places[key]
        with self._lock:
            self._spool.seek(start)
            return self._spool.read(size)

    def take(self, image: object, file: str = "") -> str:
        """The mark of an image that a row of `file` holds."""
        if not self.expected:
            raise LateImage
        if isinstance(image, Mapping):  # as `datasets` stores one
            image = image.get("bytes") or image.get("path") or image.get("url")
        if isinstance(image, Image.Image):
            return self._keep(as_file(image))
        if isinstance(image, bytes | bytearray):
            return self._keep(bytes(image))
        if not isinstance(image, str | Path):
            raise RowError("it is no path, data URI, bytes or PIL image. Convert it with `format`.")
        if (name := str(image).strip()).startswith("data:"):
            return self._keep(read_data_uri(name))
        if name[:8].lower().startswith(("http://", "https://")):
            if not self._urls:
                raise RowError("it is a URL. To download images, give --image-urls.")
            if name not in self._marks:
                self._marks[name] = self._keep(download(name))
            return self._marks[name]
        if (named := (self._numbers.get(file), name)) not in self._marks:
            self.paths.setdefault(named, None)
            self.paths[named] = key_of(data := read_file(named, self._files))
            self._marks[named] = self._keep(data)
        return self._marks[named]

    def _keep(self, data: bytes) -> str:
        if (key := key_of(data)) not in self._marks:
            self.processor.expansion(*(size := measure(data)))
            with self._lock:
                self._places[key] = self._spool.seek(0, 2), self._spool.write(data)
            self._marks[key] = mark(key, *size)
        return self._marks[key]

    @cached_property
    def _spool(self) -> IO[bytes]:
        spool = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115  (it lives as long as this object)
        weakref.finalize(self, spool.close)
        return spool


class Elsewhere(Received):
    """For a worker process, which gives up at an image: only `received` can keep one."""

    def __init__(self, received: Received) -> None:
        super().__init__(received.processor, urls=False)
        self.expected = received.expected

    def take(self, image: object, file: str = "") -> str:
        raise NotImplementedError


@dataclass
class RowIntake:
    """For a row of `file`."""

    received: Received
    file: str = ""
    used: bool = False

    def take(self, image: object, field: str) -> str:
        self.used = True
        try:
            return self.received.take(image, self.file)
        except RowError as error:
            name = image.get("path") if isinstance(image, Mapping) else image
            inline = not isinstance(name, str | Path) or str(name).startswith("data:")
            shown = "" if inline else f" {str(name)!r:.200}"
            raise RowError(f"the image{shown} in '{field}' cannot be used: {error}") from error

    def check(self, message: ChatMessage) -> None:
        text = message.text
        if OPENING in text and any(
            not self.received.has_image(int(key, 16)) for key, *_ in MARK.findall(text)
        ):
            raise RowError("the text holds U+FDD0, which is no character. Remove it.")
        if not self.received.expected:
            return
        if not self.used and TAG in text and message.role != "assistant":
            raise RowError(f"the text has an {TAG} mark, and the row has no image. Give one, or remove it.")
        for token in self.received.processor.tokens:
            if token in text:
                raise RowError(f"the text holds {token}, which the model would take for an image. Remove it.")


@dataclass
class Glance:
    """For telling the shape of the first rows, which takes no image's bytes."""

    received: Received

    def take(self, image: object, field: str) -> str:
        self.received.expected = True
        return mark(0, 1, 1)

    def check(self, message: ChatMessage) -> None:
        pass
