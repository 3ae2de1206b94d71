"""The images of a chat at the terminal."""

from collections.abc import Sequence

from tunery.core.errors import DataError
from tunery.data.images.album import StoredAlbum
from tunery.data.images.intake import Received, RowIntake
from tunery.data.images.processor import Processor
from tunery.data.schema.images import TAG
from tunery.data.schema.messages import RowError


class Attached:
    def __init__(self, names: Sequence[str], processor: Processor | None, urls: bool) -> None:
        self.album: StoredAlbum | None = None
        self._marks: list[str] = []
        if names:
            if processor is None:
                raise DataError("--image: this model reads no images. Choose a vision-language model.")
            received = Received(processor, urls)
            self._marks = [RowIntake(received).take(name, "--image") for name in names]
            self.album = StoredAlbum(processor, [received])

    def to(self, question: str) -> str:
        """The question with the images at its tags, or else before it."""
        first, *rest = question.split(TAG)
        if not (rest and self._marks):
            return "".join(self._marks) + question
        if len(rest) != len(self._marks):
            raise RowError(f"The question has {len(rest)} {TAG} marks. Give one for each --image, or none.")
        return first + "".join(mark + text for mark, text in zip(self._marks, rest, strict=True))
