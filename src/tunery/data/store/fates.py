"""Each row of a source beside what its store made of it, for results that go back to their rows."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count, groupby
from typing import NamedTuple

from tunery.data.readers.base import Opened, Rows, Unused
from tunery.data.rows import Malformed, Row
from tunery.data.store.account import Account


class Distinct(Opened):
    """A source in which a file and a line name one row, and a text file's lines are rows like any others."""

    def __init__(self, whole: Opened) -> None:
        super().__init__(whole.source, whole.name)
        self.whole, self.files, self.features = whole, whole.files, whole.features

    def _read(self, unused: Unused | None) -> Rows:
        file, line = "", 0
        for row in _lines(self.whole) if self.whole.running_text else self.whole.rows(unused):
            # A JSON array may be all on one line. Its records are then counted.
            file, line = row.file, max(row.line, line + 1 if row.file == file else 0)
            yield row if line == row.line else replace(row, line=line)

    def _content(self) -> Iterator[bytes]:
        yield f"distinct {self.whole.digest()}".encode()


def _lines(opened: Opened) -> Rows:
    """Without their line breaks. A reader hands on a long one in pieces."""
    for (file, line), found in groupby(opened.rows(), lambda row: (row.file, row.line)):
        pieces = list(found)
        text = "".join(piece.fields["text"] for piece in pieces if isinstance(piece, Row))
        bad = (piece for piece in pieces if isinstance(piece, Malformed))
        yield next(bad, Row(file, line, {"text": text.removesuffix("\n")}))


class Fate(NamedTuple):
    fields: dict[str, object]
    """Empty for a row that could not be read."""
    example: int | None
    """Its index in the store, unless it was dropped."""
    reason: str | None
    """Why it was dropped or truncated."""


def fates(rows: Distinct, account: Account) -> Iterator[Fate]:
    """For a store with one example for each row that it kept."""
    dropped, cut = (
        {(note["file"], note["line"]): note["reason"] for note in notes}
        for notes in (account.dropped, account.cut)
    )
    indices = count()
    for row in rows.rows():
        fields, place = row.fields if isinstance(row, Row) else {}, (row.file, row.line)
        if place in dropped:
            yield Fate(fields, None, f"{row.file}:{row.line}: {dropped[place]}")
        else:
            yield Fate(
                fields,
                next(indices),
                f"the input is truncated, as it is {cut[place]}" if place in cut else None,
            )
