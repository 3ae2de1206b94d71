"""From rows to documents: a record's text column, or the files, paragraphs or lines of raw text."""

from collections.abc import Iterator, Sequence

from tunery.core.errors import DataError
from tunery.data.encoders.base import encodable
from tunery.data.encoders.tokenize import Cutter, Piece
from tunery.data.rows import Dropped, Malformed, Row
from tunery.data.schema.columns import Cells, Columns, flags, listing, names_in
from tunery.data.schema.formatting import Format, left_out
from tunery.data.schema.images import refuse_images
from tunery.data.schema.messages import RowError, as_text
from tunery.data.schema.shapes import ROLES
from tunery.data.store.prepare import Chunk
from tunery.settings.data import Reading

Batch = tuple[list[Piece], list[Dropped | Malformed]]
"""What a chunk of rows comes to."""
_BATCH_CHARACTERS = 2**19


class Documents:
    """`unit` is what makes one document: a row, or for raw text a file, paragraph or line."""

    def __init__(self, reading: Reading, unit: str, vision: bool) -> None:
        self._unit, self._vision = unit, vision
        self._format = Format(reading)
        # A recipe's `columns` are meant for its tables, when it mixes those with text files.
        self._columns = Columns({"text": ROLES["text"]}, reading.columns if unit == "row" else None)
        self._column = ["text"]

    def detect(self, rows: Sequence[Row]) -> str:
        via = " from `format`" if self._format else ""
        if self._unit != "row":
            return f"raw text{via}, a document per {self._unit}"
        names = names_in(self._format.tables(rows))
        if not names:
            return f"text{via}, a document per row"
        if found := self._columns.match(names):
            self._column = found["text"]
        elif len(names) == 1 and not self._columns.given:
            self._column = names
        else:
            absent = self._columns.absent(names)
            problem = (
                f"there is no column '{absent[0]}'" if absent else "cannot tell which column is the text"
            )
            raise DataError(
                f"{rows[0].file}: {problem}. The columns are {listing(names)}. "
                f"Name one, as in {flags(text=names[0])}, or give a `format` function."
            )
        return f"text{via} (text: {' + '.join(map(str, self._column))}), a document per row"

    def batches(self, chunks: Iterator[Chunk], cutter: Cutter) -> Iterator[Batch]:
        unit, plain = self._unit, self._unit != "row" and not self._format
        start: Row | None = None  # the first row of the document that is open
        newline = ""  # ends the open paragraph's last line; it belongs to the paragraph only if more follows
        for chunk in chunks:
            pieces: list[Piece] = []
            notes: list[Dropped | Malformed] = []
            for row in chunk:
                if isinstance(row, Malformed):
                    notes.append(row)
                    continue
                text = row.fields["text"] if plain else self._text(row)
                if not isinstance(text, str):
                    notes.append(text)
                    continue
                # A very long line comes as several rows, of which only the last ends with a newline.
                ends_line = text.endswith("\n")
                blank = unit in ("line", "paragraph") and text.isspace() and (start is None or bool(newline))
                if start and (blank or row.file != start.file):
                    pieces += cutter.add(start, "", True)
                    start, newline = None, ""
                if blank:
                    continue
                start = start or row
                if unit == "row" or (unit == "line" and ends_line):
                    pieces += cutter.add(start, text if unit == "row" else text[:-1], True)
                    start = None
                elif unit == "paragraph":
                    pieces += cutter.add(start, newline + text.removesuffix("\n"), False)
                    newline = "\n" * ends_line
                else:
                    pieces += cutter.add(start, text, False)
            yield from _divided(pieces, notes)
        if start:
            yield list(cutter.add(start, "", True)), []

    def _text(self, row: Row) -> str | Dropped | Malformed:
        fields, ending = row.fields, ""
        if self._unit != "row":  # `format` sees a line without its newline, so it cannot lose it
            if fields["text"].isspace():
                return fields["text"]
            line = fields["text"].removesuffix("\n")
            fields, ending = {"text": line}, fields["text"][len(line) :]
        try:
            value = self._format(fields)
            if value is None:
                return left_out(row)
            if isinstance(value, dict):
                if self._vision:
                    refuse_images(value)
                name = " + ".join(map(str, self._column))
                roles = {"text": self._column} if all(column in value for column in self._column) else {}
                value = as_text(Cells(value, roles).need("text", name), name)
            return encodable(value) + ending
        except RowError as error:
            return Malformed(row.file, row.line, str(error))


def _divided(pieces: list[Piece], notes: list[Dropped | Malformed]) -> Iterator[Batch]:
    """One row can hold a book, and the tokenizer needs far more memory than the text does."""
    start = characters = 0
    for stop, piece in enumerate(pieces):
        if characters >= _BATCH_CHARACTERS:
            yield pieces[start:stop], notes
            start, characters, notes = stop, 0, []
        characters += len(piece.text)
    yield pieces[start:], notes
