"""Running text: prose and logs."""

from tunery.data.readers.base import Rows
from tunery.data.readers.decoding import BAD, TextFile
from tunery.data.rows import Malformed, Row

PIECE = 100_000
"""A longer line is handed on in pieces, which share its line number."""


class Prose:
    def __init__(self, file: TextFile) -> None:
        self.file = file

    def rows(self) -> Rows:
        name, number, rest = self.file.name, 1, ""
        for line in self.file.lines(PIECE):
            if rest:
                line, rest = (rest + line).replace("\r\n", "\n"), ""
            ended = line[-1] == "\n"
            if not ended and len(line) >= PIECE:
                # Before a space is where tokenizers split anyway. Holding back at least one character
                # keeps the halves of a CRLF together.
                cut = line.rfind(" ", len(line) - PIECE // 2)
                line, rest = line[:cut], line[cut:]
            yield self._bad(number) if BAD in line else Row(name, number, {"text": line})
            number += ended
        if rest:
            yield self._bad(number) if BAD in rest else Row(name, number, {"text": rest})

    def _bad(self, number: int) -> Malformed:
        return Malformed(self.file.name, number, self.file.undecodable)
