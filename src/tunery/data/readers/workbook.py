"""Excel workbooks."""

import datetime
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import filterfalse, islice
from pathlib import Path
from typing import Any

from tunery.core.console import notice
from tunery.core.errors import DataError, TuneryError
from tunery.data.readers.base import Rows
from tunery.data.readers.tables import SAMPLE, Cells, Header, find_header, is_blank, table_rows, usual_names
from tunery.data.rows import Malformed
from tunery.settings.data import Reading

_ESCAPED_CONTROL = re.compile("_x(00[01][0-9A-Fa-f])_")


class Workbook:
    def __init__(self, path: Path, settings: Reading) -> None:
        self.path, self.settings = path, settings

    def rows(self) -> Rows:
        records = _with_gaps(self._records())
        return table_rows(str(self.path), records, self._header, None, self.settings.keeps_blank_rows)

    @cached_property
    def _header(self) -> Header:
        sample = [record for record in islice(self._records(), SAMPLE) if isinstance(record, tuple)]
        # A sheet leaves out the empty cells at the end of a row.
        width = max((len(cells) for _, cells in sample), default=0)
        sample = [(line, cells + [""] * (width - len(cells))) for line, cells in sample]
        return find_header(str(self.path), sample, self.settings.header)

    @cached_property
    def _sheet(self) -> str:
        with self._open(results=False) as book:
            names = [sheet.title for sheet in book.worksheets]
            tops = {sheet.title: _top(sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"}
        filled = [name for name, top in tops.items() if top]
        wanted = self.settings.sheet
        if wanted is None:
            if len(filled) <= 1:
                return (filled or names)[0]
            # Notes and legends are not tables with the names that training data has.
            tables = [name for name in filled if any(usual_names(row) > 1 for row in tops[name])]
            if len(tables) == 1:
                notice(f"{self.path}: reading the sheet '{tables[0]}'. --sheet chooses another.")
                return tables[0]
        for name in names:
            if wanted is not None and name.strip().lower() == wanted.strip().lower():
                return name
        cause = f"has no sheet '{wanted}'" if wanted else "has several sheets"
        raise DataError(f"{self.path} {cause}. Choose one with --sheet: {', '.join(filled)}.")

    def _records(self) -> Iterator[Cells | Malformed]:
        title = self._sheet
        with ExitStack() as stack:
            # openpyxl gives either formulas or their results, and with results alone a formula that was
            # never calculated looks like an empty cell. The second reading starts only if there is one.
            results = None
            for line, row in enumerate(_cells(stack.enter_context(self._open(results=False))[title]), 1):
                formulas = [index for index, cell in enumerate(row) if cell.data_type == "f"]
                if formulas:
                    if results is None:
                        results = enumerate(_cells(stack.enter_context(self._open(results=True))[title]), 1)
                    row = next(cells for number, cells in results if number == line)
                if any(row[index].value is None and row[index].data_type == "n" for index in formulas):
                    reason = "a formula has no saved result. Open the workbook in a spreadsheet and save it."
                    yield Malformed(str(self.path), line, reason)
                elif not is_blank(cells := [_text(cell) for cell in row]):
                    yield line, cells

    @contextmanager
    def _open(self, results: bool) -> Iterator[Any]:
        import openpyxl

        try:
            with self.path.open("rb") as stream:  # given a path, openpyxl would judge it by its suffix
                with warnings.catch_warnings():  # about styles and other things that we never use
                    warnings.filterwarnings("ignore", category=UserWarning, module="openpyxl")
                    book = openpyxl.load_workbook(stream, read_only=True, data_only=results)
                yield book
        except TuneryError:
            raise
        except Exception as error:  # a damaged workbook fails in zipfile, the XML parser or openpyxl
            raise DataError(
                f"{self.path} cannot be read as an xlsx workbook ({error}). If it is an archive, unpack it; "
                "otherwise save it again as xlsx or CSV."
            ) from error


def _cells(sheet: Any) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # some programs state a wrong size, which would cut the table short
    return sheet.iter_rows()


def _top(sheet: Any) -> list[list[str]]:
    rows = ([_text(cell) for cell in row] for row in _cells(sheet))
    return list(islice(filterfalse(is_blank, rows), 10))


def _text(cell: Any) -> str:
    """What the cell would be in a CSV file, without a locale's separators."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        return _ESCAPED_CONTROL.sub(lambda match: chr(int(match[1], 16)), value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        text = str(value) if isinstance(value, int) else f"{value:.15g}"  # a spreadsheet's own precision
        return text.zfill(len(cell.number_format)) if set(cell.number_format) == {"0"} else text
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return str(value)


def _with_gaps(records: Iterator[Cells | Malformed]) -> Iterator[Cells | Malformed]:
    """With the blank rows between the others. A sheet may claim a million more after its last."""
    last = 0
    for record in records:
        line = record.line if isinstance(record, Malformed) else record[0]
        yield from ((blank, []) for blank in range(last + 1, line))
        yield record
        last = line
