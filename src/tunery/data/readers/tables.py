"""From lines of cells to rows: finding a table's header, for delimited text and workbooks alike."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tunery.core.console import notice
from tunery.core.errors import DataError
from tunery.data.readers.base import Rows
from tunery.data.rows import Malformed, Row

Cells = tuple[int, list[str]]
"""A line number, and the cells of the record that starts there."""

SAMPLE = 200
"""How many records the header is detected from."""

_USUAL_NAME = re.compile(
    r"(id|text|sentence|prompt|completion|question|answer|instruction|input|output|response|system|user"
    r"|assistant|messages|chosen|rejected|label|category|source|target|title|content|context)[ _]?\d?",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"[-+]?\d[\d.,:/ -]*%?")
_INVISIBLE = " \t\n\xa0\u200b\ufeff\x1a"


@dataclass(frozen=True)
class Header:
    names: list[str]
    line: int
    """The rows come after this line."""
    spare: frozenset[str] = frozenset()
    """Columns with no name and no data, such as a sheet's margin."""


def is_blank(cells: Sequence[str]) -> bool:
    return not "".join(cells).strip(_INVISIBLE)


def usual_names(cells: Sequence[str]) -> int:
    """How many of the cells are what columns of training data are usually called."""
    return sum(bool(_USUAL_NAME.fullmatch(cell.strip(_INVISIBLE))) for cell in cells)


def find_header(file: str, sample: Sequence[Cells], setting: int | list[str] | None) -> Header:
    """The column names that `setting` gives or, without it, that the first records show."""
    sample = [(line, [cell.strip(_INVISIBLE) for cell in cells]) for line, cells in sample]
    sample = [record for record in sample if any(record[1])]
    if not sample:
        return Header([], 0)
    if isinstance(setting, list):
        line, first = sample[0]
        repeated = [cell.lower() for cell in first] == [name.lower() for name in setting]
        return _header(file, setting, line if repeated else 0, [])
    if setting == 0:
        return _numbered(sample, 0)
    if setting is not None:
        for index, (line, cells) in enumerate(sample):
            if line == setting:
                return _header(file, cells, line, sample[index + 1 :])
        raise DataError(f"{file} has no column names on line {setting}. Give their line with --header.")

    index = _after_titles(sample)
    (line, cells), below = sample[index], sample[index + 1 :]
    named = _are_names(cells, [row for _, row in below if row != cells])
    if named is None:
        raise DataError(
            f"{file}: line {line} could be the column names or a row of data. Give --header {line} if it "
            "is the names, and --header 0 if there are none."
        )
    if not named:
        notice(f"{file} has no header, so its columns are named 1, 2, … If it has one, give --header {line}.")
        # With no names to mark the table's start, only a blank line tells a title from a faulty row.
        if not index or sample[index - 1][0] + 1 == line:
            return _numbered(sample, 0)
    if index:
        notice(f"{file}: the table starts on line {line}; the title above it is skipped.")
    return _header(file, cells, line, below) if named else _numbered(sample[index:], line - 1)


def table_rows(
    file: str, records: Iterable[Cells | Malformed], header: Header, remedy: str | None, blank_rows: bool
) -> Rows:
    """`remedy` is for a row with the wrong number of cells. Without one, a short row ends in empty cells."""
    names, width = header.names, len(header.names)
    for record in records:
        if isinstance(record, Malformed):
            # Above the header it is a title, unless it may be the real header, which could not be read.
            if record.line > header.line or not usual_names(names):
                yield record
            continue
        line, cells = record
        skipped = is_blank(cells) and not (blank_rows and (len(cells) == width or remedy is None))
        # Files that were joined repeat their header.
        if line <= header.line or skipped or (cells == names and header.line and width > 1):
            continue
        if len(cells) < width and remedy is None:
            cells += [""] * (width - len(cells))
        if len(cells) != width and (len(cells) < width or not is_blank(cells[width:])):
            reason = f"the table has {width} columns and this row has {len(cells)}. "
            yield Malformed(file, line, reason + (remedy or "Name the extra column, or empty it."))
            continue
        fields = dict(zip(names, cells))  # noqa: B905  (the keyword costs a tenth of the reading time)
        for name in header.spare:
            if not fields[name]:
                del fields[name]
        yield Row(file, line, fields)


def _after_titles(sample: Sequence[Cells]) -> int:
    """The index of the first record that belongs to the table."""
    width = _commonest(len(cells) for _, cells in sample)
    filled = max(_filled(cells) for _, cells in sample)
    for index, (line, cells) in enumerate(sample[:-1][:20]):
        next_line, following = sample[index + 1]
        lone = _filled(cells) == 1 and filled > 1 and not (len(cells) == width > 1 and cells[-1])
        # A title may have a comma in it, but then it is narrower than the table, or stands above its names.
        narrow = len(cells) < width or 2 * _filled(cells) < filled
        apart = (next_line > line + 1 or _filled(cells) < _filled(following)) and usual_names(following) > 0
        if not (lone or ((narrow or apart) and not usual_names(cells))):
            return index
    return len(sample) - 1 if len(sample) <= 20 and usual_names(sample[-1][1]) else 0


def _are_names(cells: list[str], below: list[list[str]]) -> bool | None:
    """Whether a table's first record names its columns or is one of its rows. None if the signs disagree."""
    columns = [[row[index] for row in below if row[index:] and row[index]] for index in range(len(cells))]
    pairs = [(cell, column) for cell, column in zip(cells, columns, strict=True) if cell]
    if 2 * usual_names(cells) > len(pairs):
        return True
    wordy = any(_is_sentence(cell) for cell, _ in pairs) and not usual_names(cells)
    numeric = [cell for cell, column in pairs if column and all(map(_NUMBER.fullmatch, column))]
    if numeric:
        return False if all(map(_NUMBER.fullmatch, numeric)) else None if wordy else True
    return not wordy and not any(cell in column for cell, column in pairs)


def _is_sentence(cell: str) -> bool:
    return len(cell) > 60 or len(cell.split()) > 5 or (" " in cell and cell.endswith((".", "?", "!")))


def _header(file: str, cells: list[str], line: int, below: Sequence[Cells]) -> Header:
    used = {index for _, row in below for index, cell in enumerate(row) if cell}
    width = 1 + max((index for index, cell in enumerate(cells) if cell or index in used), default=0)
    names = [cell or str(index + 1) for index, cell in enumerate(cells[:width])]
    for name, count in Counter(names).items():
        if count > 1:
            raise DataError(
                f"{file} has {count} columns named '{name}'. Rename them or, if line {line or 1} is not "
                "the header, give its line with --header (0 for none)."
            )
    spare = frozenset(name for index, name in enumerate(names) if not cells[index] and index not in used)
    return Header(names, line, spare)


def _numbered(sample: Sequence[Cells], line: int) -> Header:
    width = _commonest(len(cells) for _, cells in sample)
    while width > 1 and not any(any(cells[width - 1 : width]) for _, cells in sample):
        width -= 1
    return Header([str(index + 1) for index in range(width)], line)


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _commonest(counts: Iterable[int]) -> int:
    return max(Counter(counts).items(), key=lambda item: (item[1], item[0]))[0]
