"""From a source's rows to its store: read, encode and write in chunks, accounting for every row."""

import gc
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal, Protocol

from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from tunery.core.console import console, printable
from tunery.core.errors import DataError
from tunery.core.types import Example
from tunery.data.images.intake import Glance, LateImage, Received
from tunery.data.readers.base import Opened, characters
from tunery.data.rows import COUNTED, Detected, Dropped, Kept, Malformed, Row
from tunery.data.schema.columns import Roles, listing
from tunery.data.schema.formatting import Format
from tunery.data.schema.images import taking
from tunery.data.schema.unused import unused_columns
from tunery.data.store.account import Note, commonest
from tunery.data.store.cache import cached
from tunery.data.store.store import Store, Writer

BadRows = Literal["fail", "skip"]
Chunk = list[Row | Malformed]
Outcome = Example | Kept | Dropped | Malformed
Outcomes = Generator[Outcome, None, None]

# A chunk ends at whichever comes first: enough to occupy the tokenizer's threads, little to hold.
_CHUNK_ROWS = 4096
_CHUNK_CHARACTERS = 2**18
_IMAGE_ROWS = 32  # a short path can stand for thousands of tokens


class Encoder(Protocol):
    """Turns one source's rows into examples. A method makes one for each source."""

    @property
    def only_roles(self) -> Roles | None:
        """The roles that it reads, or None if it keeps the other columns too."""

    def fingerprint(self) -> str:
        """Everything but the rows and `format` that decides the examples, for the cache's key."""

    def receive(self, files: Sequence[str], folder: Path) -> Received | None:
        """Where the images of these files' rows go, if it takes any. It may keep a file in `folder`."""

    def detect(self, rows: Sequence[Row]) -> Detected:
        """Settle the shape from the first rows. Called before any is encoded."""

    def stream(self, chunks: Iterator[Chunk], images: Received | None = None) -> Outcomes:
        """The examples, and the rows that are not in them, `Malformed` ones included. The rest are kept."""


def prepare(opened: Opened, encoder: Encoder, *, bad_rows: BadRows) -> Store:
    """The source's examples. The encoder runs only if the cache has no such store."""
    digest, files = opened.digest(), [str(file) for file in opened.files]
    written = False

    def write(path: Path) -> None:
        nonlocal written
        written = True
        try:
            _write(path, opened, encoder, digest, bad_rows, with_images=False)
        except LateImage:
            _write(path, opened, encoder, digest, bad_rows, with_images=True)
        _refuse_empty(Store(path))

    key = [digest, Format(opened.source).digest(opened), encoder.fingerprint(), bad_rows]
    store = cached(key, opened.name, files, write)
    # Only a store knows which image files its rows name. If they changed, their content joins the key.
    while not written and (changed := store.changed_images(files)):
        key.append(changed)
        store = cached(key, opened.name, files, write)
    return store


def _write(
    path: Path, opened: Opened, encoder: Encoder, digest: str, bad_rows: BadRows, with_images: bool
) -> None:
    files = [str(file) for file in opened.files]
    if images := encoder.receive(files, path.parent):
        images.expected = with_images  # until the first rows show one
    with Writer(path, images) as writer, _progress(opened.name) as progress, _light_collections():
        reading = _Reading(opened, encoder, images, partial(progress.advance, progress.task_ids[0]))
        with closing(encoder.stream(reading.chunks(), images)) as outcomes:  # which ends its workers
            for outcome in outcomes:
                if isinstance(outcome, Malformed) and bad_rows == "fail":
                    remedy = reading.remedy(outcome)
                    raise DataError(f"{outcome.file}:{outcome.line}: {outcome.reason}\n{remedy}")
                _record(outcome, writer)
        if reading.failure:
            raise reading.failure
        detected = reading.detected or Detected("no rows")
        writer.finish(name=opened.name, digest=digest, detected=detected, rows=reading.rows, files=files)


@dataclass
class _Reading:
    """One pass over a source. The encoder detects the shape before it meets its first row."""

    opened: Opened
    encoder: Encoder
    images: Received | None
    advance: Callable[[int], None]
    detected: Detected | None = None
    rows: int = 0
    openings: dict[str, tuple[int, int, list[str]]] = field(default_factory=dict)
    """For each file's first row: the rows before its chunk, its line and its columns."""
    failure: DataError | None = None
    """It waits for the chunks before it, so which error is told does not depend on how far we read ahead."""

    def chunks(self) -> Iterator[Chunk]:
        try:
            yield from self._read()
        except DataError as error:
            self.failure = error

    def _read(self) -> Iterator[Chunk]:
        unused = unused_columns(self.opened.source, self.encoder.only_roles)
        for chunk in _chunks(self.opened.rows(unused)):
            if not self.detected and (rows := [row for row in chunk if isinstance(row, Row)]):
                with taking(Glance(self.images) if self.images else None):
                    self.detected = self.encoder.detect(rows)
            if chunk[0].file != chunk[-1].file or chunk[0].file not in self.openings:
                for row in chunk:
                    if isinstance(row, Row) and row.file not in self.openings:
                        self.openings[row.file] = self.rows, row.line, list(row.fields)
            self.rows += len(chunk)
            size = _IMAGE_ROWS if self.images and self.images.expected else len(chunk)
            for start in range(0, len(chunk), size):
                self.advance(len(piece := chunk[start : start + size]))
                yield piece

    def remedy(self, bad: Malformed) -> str:
        """A file that fails at once, with columns of its own, has another shape rather than a bad row."""
        start, line, own = self.openings.get(bad.file, (0, 0, []))
        for file, (other_start, _, other) in self.openings.items():
            if line == bad.line and other_start <= start and set(other) - set(own):
                return (
                    f"This file has the columns {listing(own)}, and {file} has {listing(other)}. "
                    "A source has one shape: list such files in `data` as separate sources."
                )
        return "To leave such rows out, add --bad-rows skip."


def _chunks(rows: Iterable[Row | Malformed]) -> Iterator[Chunk]:
    chunk: Chunk = []
    size = 0
    for row in rows:
        chunk.append(row)
        size += characters(row)
        if size >= _CHUNK_CHARACTERS or len(chunk) >= _CHUNK_ROWS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _record(outcome: Outcome, writer: Writer) -> None:
    if isinstance(outcome, Example):
        writer.add(outcome)
    elif isinstance(outcome, Kept):
        writer.add(outcome.example)
        writer.notices.add(outcome)
        if outcome.cut:
            bound = "at least " * (outcome.cut > COUNTED)
            reason = f"over max_length by {bound}{outcome.cut} token{'s' if outcome.cut > 1 else ''}"
            writer.note("cut", Note(file=outcome.file, line=outcome.line, reason=reason))
    else:
        writer.note("dropped", Note(file=outcome.file, line=outcome.line, reason=outcome.reason))


def _refuse_empty(store: Store) -> None:
    if len(store) == 0:
        dropped = store.account.dropped
        if not dropped:
            raise DataError(f"{store.name} is empty. Give data that has at least one row or line of text.")
        raise DataError(
            f"No example is left in {store.name}: {len(dropped):,} of {store.account.rows:,} rows "
            f"were dropped{commonest(dropped)}"
        )


@contextmanager
def _light_collections() -> Iterator[None]:
    """Keep the garbage collector off the objects that exist already, and off those of the chunks at hand.

    Short rows would set it off often, and it would walk all that transformers imports.
    """
    ours = gc.get_freeze_count() < 1000  # Python may freeze a few itself; more are the program's doing
    if ours:
        gc.freeze()
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0] and max(thresholds[0], 100_000))  # 0 means never
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        if ours:
            gc.unfreeze()


def _progress(name: str) -> Progress:
    progress = Progress(
        TextColumn("Preparing {task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.completed:,.0f} rows"),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
    progress.add_task(printable(name), total=None)
    return progress
