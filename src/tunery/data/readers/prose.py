"""Raw text: prose and logs."""

from tunery.data.readers.base import Rows
from tunery.data.readers.decoding import BAD, TextFile
from tunery.data.rows import Malformed, Row

PIECE = 100_000
"""A longer line is handed on in pieces, which share its line number."""


class Prose:
    def __init__(self, file: TextFile) -> None:
        self.file = file

    def rows(self) -> Rows:
        number, rest = 1, ""
        for line in self.file.lines(PIECE):
            if rest:
                line, rest = (rest + line).replace("\r\n", "\n"), ""
            ended = line[-1] == "\n"
            if not ended and len(line) >= PIECE:
                # Before a space is where tokenizers split anyway. Holding back at least one character
                # keeps the halves of a CRLF together.
                cut = line.rfind(" ", len(line) - PIECE // 2)
                line, rest = line[:cut], line[cut:]
            yield self._row(number, line)
            number += ended
        if rest:
            yield self._row(number, rest)

    def _row(self, number: int, text: str) -> Row | Malformed:
        name = self.file.name
        return (
            Malformed(name, number, self.file.undecodable)
            if BAD in text
            else Row(name, number, {"text": text})
        )
