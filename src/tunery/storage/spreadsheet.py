"""Rows as a CSV file that a spreadsheet opens correctly, and in which nothing is taken for a formula."""

import csv
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path

from tunery.core.console import warn

_LONGEST_CELL = 32_767
"""In UTF-16 units. Excel spills what is over into new cells, where it could start a formula."""
# Spreadsheets may skip blanks and control characters first, and some take the full-width signs too.
_FORMULA = re.compile(r"[\t\r\n]|[\s\x00-\x1f\u200b\ufeff]*[-=+@\uff0d\uff1d\uff0b\uff20]")
_NEGATIVE = re.compile(r"-[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?")


def write_csv(
    path: Path, rows: Callable[[], Iterable[Mapping[str, object]]], spread: Collection[str]
) -> None:
    """`rows` is read twice. The columns in `spread` come last, with a column for each value inside them."""

    def flat() -> Iterator[dict[str, object]]:
        for row in rows():
            yield {
                name: item
                for key, value in row.items()
                for name, item in (_spread(key, value) if key in spread else [(key, value)])
            }

    places = {name: place for place, name in enumerate(spread)}
    found = dict.fromkeys(name for row in flat() for name in row)
    names, cut = sorted(found, key=lambda name: places.get(name.partition(".")[0], -1)), 0
    # Without the byte order mark, Excel reads the file in the system's old encoding.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(_shortened(_cell(name)) for name in names)
        for row in flat():
            cells = [_cell(row.get(name)) for name in names]
            writer.writerow(short := list(map(_shortened, cells)))
            cut += short != cells
    if cut:
        warn(
            f"In {cut:,} of the rows, a cell is truncated to Excel's limit of {_LONGEST_CELL:,} characters. "
            "A .jsonl file keeps the full text."
        )


def _spread(name: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        value = dict(enumerate(value, 1))
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _spread(f"{name}.{key}", item)
    else:
        yield name, value


def _cell(value: object) -> str | float:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    text = value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
    text = text.encode(errors="backslashreplace").decode()
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE.fullmatch(text) else text


def _shortened(cell: str | float) -> str | float:
    if not isinstance(cell, str) or len(units := cell.encode("utf-16-le")) <= 2 * _LONGEST_CELL:
        return cell
    return units[: 2 * _LONGEST_CELL - 2].decode("utf-16-le", "ignore") + "…"
