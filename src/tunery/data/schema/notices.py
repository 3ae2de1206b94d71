"""What the user should hear about a row that is trained on all the same.

Whoever reads a row calls `note`. The encoder collects the notes, and the source's store keeps them, so
they are shown once for each source, and again when its examples come from the cache.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_NOTES: ContextVar[list[str]] = ContextVar("notes")


def note(reason: str) -> None:
    """Rows with equal reasons are counted together, so `reason` must not quote a row's text or place."""
    if (notes := _NOTES.get(None)) is not None:
        notes.append(reason)


@contextmanager
def collecting() -> Iterator[list[str]]:
    """The notes that this thread makes inside."""
    notes: list[str] = []
    token = _NOTES.set(notes)
    try:
        yield notes
    finally:
        _NOTES.reset(token)
