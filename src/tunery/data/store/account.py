"""What became of each row of a source."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypedDict

from tunery.data.rows import Kept

_MOST_NOTICES = 20


class Note(TypedDict):
    file: str
    line: int
    reason: str


class Notice(Note):
    """Something to know about `rows` of the kept rows, with the place of the first."""

    rows: int


class Notices(dict[str, Notice]):
    """Counts the rows of each reason. Keys that are data could give every row a reason of its own."""

    def add(self, kept: Kept) -> None:
        for reason in kept.notices:
            full = reason not in self and len(self) >= _MOST_NOTICES
            key = "there are more warnings than can be listed." if full else reason
            self.setdefault(key, Notice(file=kept.file, line=kept.line, reason=key, rows=0))["rows"] += 1


@dataclass
class Account:
    """`rows` is `kept` plus the dropped ones; a truncated row counts as kept.

    `shape`, `bare_prompts`, `text_pairs` and `sampled` are those of `rows.Detected`.
    """

    name: str
    digest: str
    shape: str = ""
    bare_prompts: bool = False
    text_pairs: bool = False
    sampled: bool = False
    rows: int = 0
    kept: int = 0
    examples: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    images: int = 0
    """How many different ones."""
    cut: list[Note] = field(default_factory=list)
    dropped: list[Note] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.sampled:  # a row's own answer has weights, but only for evaluation
            self.trained_tokens = 0

    def summary(self) -> str:
        images = f"{_count(self.images, 'image')}, " if self.images else ""
        text = (
            f"{self.name}: {self.shape}. Kept {self.kept:,} of {_count(self.rows, 'row')}: "
            f"{_count(self.examples, 'example')}, {images}{_count(self.tokens, 'token')}"
        )
        text += f", {self.trained_tokens:,} of them trained." if self.trained_tokens else "."
        if self.cut:
            text += f"\nTruncated {_count(len(self.cut), 'row')} to max_length, "
            text += f"the first at {_place(self.cut[0])}."
        if self.dropped:
            text += f"\nDropped {_count(len(self.dropped), 'row')}{commonest(self.dropped)}"
        for notice in self.notices:
            rows = "every row" if notice["rows"] == self.kept else _count(notice["rows"], "row")
            where = f"in {rows}, first at" if notice["rows"] > 1 else "at"
            text += f"\nWarning: {where} {_place(notice)}: {notice['reason']}"
        return text


def commonest(notes: Sequence[Note]) -> str:
    """The end of a sentence about `notes`: their commonest reason, and where it first applies."""
    # Reasons that differ only in a length or a column number are one reason.
    kinds = [re.sub(r"\d[\d,]*", "0", note["reason"]) for note in notes]
    kind, count = Counter(kinds).most_common(1)[0]
    first = notes[kinds.index(kind)]
    lead = " at" if len(notes) == 1 else ", all like" if count == len(notes) else f", {count:,} of them like"
    return f"{lead} {_place(first)}: {first['reason']}"


def _place(note: Note) -> str:
    return f"{note['file']}:{note['line']}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
