"""Which of a source's chunks this process encodes, and which its workers."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import chain

from tunery.data.images.intake import Elsewhere, Received
from tunery.data.rows import Row
from tunery.data.schema.formatting import Format
from tunery.data.store.prepare import Chunk, Outcome, Outcomes
from tunery.data.store.workers import Workers, most_workers, overlapped
from tunery.settings.data import Reading

_CHUNKS_ALONE = 4  # about a second's work, which is all that a small source has


def spread(
    encode: Callable[[Received | None, Chunk], list[Outcome]],
    chunks: Iterator[Chunk],
    images: Received | None,
    reading: Reading | None,
) -> Outcomes:
    """The outcomes in order. Without `reading`, whose `format` is called ahead for them, no worker starts."""

    def encoded() -> Generator[list[Outcome], None, None]:
        here = partial(encode, images)
        yield from overlapped(here, _first_few(chunks))
        if reading is not None and (most := most_workers()):
            workers = Workers(partial(encode, images and Elsewhere(images)), Format(reading).ahead, most)
            yield from workers.map(here, _until_an_image(chunks, images))
        yield from overlapped(here, chunks)

    with closing(encoded()) as lists:
        yield from chain.from_iterable(lists)


def _first_few(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    """A fork must come after the encoder's `detect`, which waits for a row that can be read."""
    left = _CHUNKS_ALONE
    while left and (chunk := next(chunks, None)):
        left -= any(isinstance(row, Row) for row in chunk)
        yield chunk


def _until_an_image(chunks: Iterator[Chunk], images: Received | None) -> Iterator[Chunk]:
    while not (images and images.count) and (chunk := next(chunks, None)):
        yield chunk
