"""CSV and TSV: finding the delimiter and the role of quotes, and cutting lines into cells."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice, tee

from tunery.core.errors import DataError, SettingError
from tunery.data.readers.base import MAX_RECORD, TOO_LARGE, Rows
from tunery.data.readers.decoding import BAD, TextFile
from tunery.data.readers.tables import SAMPLE, Cells, Header, find_header, is_blank, table_rows, usual_names
from tunery.data.rows import Malformed
from tunery.settings.data import Reading

_DELIMITERS = "\t,;|"
_NONE = "\udcfe"  # no text has it, so each line is one cell
_NAMED = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " ", "none": _NONE}
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)
_STRAY_QUOTE = (
    'a quoted cell is not closed, or has text after its closing quote. Double the quotes inside a cell (""), '
    "or give --no-quoting if quotes are plain text in this file."
)


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoting: bool = True
    spaced: bool = False
    """Whether a space follows each delimiter, as in a file typed by hand."""


def holds_table(lines: list[str]) -> bool:
    """Whether the first lines of a file that is named like prose are a table's."""
    lines = [line for line in lines if line.strip()]
    if len(lines) < 2:
        return False
    if _SEP_LINE.match(lines[0]) or any(usual_names(lines[0].split(mark)) > 1 for mark in _DELIMITERS):
        return True
    # Tabs that only indent are prose's.
    tabs, count = Counter(line.strip().count("\t") for line in lines).most_common(1)[0]
    return tabs > 0 and count >= 0.8 * len(lines)


class Delimited:
    def __init__(self, file: TextFile, settings: Reading) -> None:
        self.file, self.settings = file, settings
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))

    def rows(self) -> Rows:
        remedy = 'Enclose cells that hold the delimiter in "quotes", or set --delimiter or --header.'
        records = self._records(self._dialect)
        return table_rows(self.file.name, records, self._header, remedy, self.settings.keeps_blank_rows)

    @cached_property
    def _header(self) -> Header:
        records = islice(self._records(self._dialect), SAMPLE)
        sample = [record for record in records if not isinstance(record, Malformed)]
        return find_header(self.file.name, sample, self.settings.header)

    @cached_property
    def _dialect(self) -> Dialect:
        head = self.file.head()
        stated = _SEP_LINE.match(head[0])
        head = head[1:] if stated else head
        delimiter = self._asked_delimiter() or (stated.group(1) if stated else self._find_delimiter(head))
        dialect = Dialect(delimiter, self.settings.quoting is not False, _is_spaced(head, delimiter))
        if self.settings.quoting is None and delimiter == "\t":
            return replace(dialect, quoting=self._quotes_enclose(dialect))
        return dialect

    def _asked_delimiter(self) -> str | None:
        asked = self.settings.delimiter
        delimiter = asked and _NAMED.get(asked.lower(), asked)
        if delimiter and (len(delimiter) > 1 or delimiter in '"\r\n'):
            raise SettingError(
                f"delimiter: {asked!r} cannot separate cells. Give one character, tab or none."
            )
        return delimiter

    def _find_delimiter(self, head: list[str]) -> str:
        """The delimiter that gives most records one width. `csv.Sniffer` fails on a title or a bad row."""
        scores = {}
        for mark in filter("".join(head).__contains__, _DELIMITERS):
            quotings = [True, False] if mark == "\t" else [self.settings.quoting is not False]
            spaced = _is_spaced(head, mark)
            scores[mark] = max(self._score(head, Dialect(mark, quoting, spaced)) for quoting in quotings)
        best = max(scores.values(), default=(0, 0.0))
        if best == (0, 0.0):
            return _NONE
        first, *others = [mark for mark, score in scores.items() if score == best]
        if others and first != "\t":  # commas turn up in cells, and tabs hardly ever
            raise DataError(
                f"{self.file.name} reads as a table with '{first}' and with '{others[0]}' between its cells. "
                f"Say which, as in --delimiter '{others[0]}'."
            )
        return first

    def _score(self, head: list[str], dialect: Dialect) -> tuple[int, float]:
        """How many usual column names the delimiter brings out, and the share of records of one width."""
        records = list(self._cut(head, dialect))
        rows = [record[1] for record in records if isinstance(record, tuple) and not is_blank(record[1])]
        if not rows or (len(rows[0]) == 1 and usual_names(rows[0]) and not any(map(usual_names, rows[1:5]))):
            return 0, 0.0  # one column, whatever commas its texts have
        widths = Counter(len(row) for row in rows if len(row) > 1)
        count = max(widths.values(), default=0)
        share = count / (len(rows) + sum(isinstance(record, Malformed) for record in records))
        names = max((usual_names(row) for row in rows[:5] if len(row) > 1), default=0)
        names = names if names > 1 else 0
        return (names, share) if names or share >= 0.5 or len(rows[0]) > 1 else (0, 0.0)

    def _quotes_enclose(self, dialect: Dialect) -> bool:
        """Spreadsheets quote a TSV's cells and research data does not. The first sign may be anywhere."""
        quoted = signs = 0
        for line in self.file.records():
            if '"' in line:
                quoted += line.startswith('"') or '\t"' in line
                signs += '""' in line or '"\t"' in line
        if not quoted:
            return False
        faults, counts = {}, {}
        for quoting in (True, False):
            records = self._records(replace(dialect, quoting=quoting))
            widths = Counter(
                0 if isinstance(record, Malformed) else len(record[1])
                for record in records
                if isinstance(record, Malformed) or not is_blank(record[1])
            )
            counts[quoting] = widths.total()
            del widths[0]
            faults[quoting] = counts[quoting] - max(widths.values(), default=0)
        if faults[True] == faults[False] and counts[True] != counts[False] and not signs:
            raise DataError(
                f"{self.file.name} has {counts[True]:,} records if quotes enclose cells that span lines, and "
                f"{counts[False]:,} if they are plain text. Say which with --quoting or --no-quoting."
            )
        # Where most quoted lines have a writer's doubled quotes, the few that fail are malformed rows.
        return faults[True] <= faults[False] + (signs if 2 * signs >= quoted else 0)

    def _records(self, dialect: Dialect) -> Iterator[Cells | Malformed]:
        return self._cut(self.file.records(), dialect)

    def _cut(self, lines: Iterable[str], dialect: Dialect) -> Iterator[Cells | Malformed]:
        name, delimiter, spaced = self.file.name, dialect.delimiter, dialect.spaced
        lines, done = iter(lines), 0
        while line := next(lines, ""):
            number = done = done + 1
            if len(line) > MAX_RECORD:
                yield Malformed(name, number, TOO_LARGE)
                continue
            if number == 1 and _SEP_LINE.match(line):
                continue
            if dialect.quoting and '"' in line:
                # `csv` reads a copy, since the lines that an unclosed quote swallows are rows of their own.
                lines, ahead = tee(lines)
                reader = csv.reader(
                    chain([line], ahead), delimiter=delimiter, skipinitialspace=spaced, strict=True
                )
                try:
                    cells = next(reader)
                except csv.Error as error:
                    yield Malformed(name, number, TOO_LARGE if "limit" in str(error) else _STRAY_QUOTE)
                    continue
                lines, line = ahead, "".join(cells)
                done += reader.line_num - 1
            else:  # `csv` would refuse a lone CR here, which is text
                cells = line.removesuffix("\n").split(delimiter)
                cells = [cell.lstrip(" ") for cell in cells] if spaced else cells
            fault = TOO_LARGE if len(line) > MAX_RECORD else self.file.undecodable if BAD in line else None
            yield Malformed(name, number, fault) if fault else (number, cells)


def _is_spaced(head: list[str], delimiter: str) -> bool:
    if delimiter in ("\t", " "):
        return False
    outside_quotes = '"'.join("".join(head).split('"')[::2])
    following = set(re.findall(f'{re.escape(delimiter)}(?=([^"\n]))', outside_quotes))
    return following == {" "}
