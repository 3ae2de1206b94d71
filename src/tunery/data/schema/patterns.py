"""A `format` that is a table: each new column, and the pattern that makes it of the old ones."""

import re
from collections.abc import Mapping
from typing import Any

from tunery.data.schema.columns import listing
from tunery.data.schema.keys import is_empty
from tunery.data.schema.messages import RowError, as_text, parsed
from tunery.settings.data import Pattern, Renaming

_PLACE = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
Fields = Mapping[str, Any]


class Unfilled(RowError):
    """A row lacks a column that a pattern names."""


def fill(patterns: Mapping[str, Pattern], row: Fields) -> dict[str, Any]:
    made = {name: _cell(pattern, row) for name, pattern in patterns.items()}
    return {name: cell for name, cell in made.items() if cell is not None}


def _cell(pattern: Pattern, row: Fields) -> Any:
    if isinstance(pattern, Renaming):
        return _renamed(parsed(_need(row, pattern.column)), pattern)
    *preferred, last = [pattern] if isinstance(pattern, str) else pattern
    text = next((text for text in preferred if text is not None and _is_filled(text, row)), last)
    if text is None:
        return None
    if (alone := _PLACE.fullmatch(text)) and alone[1]:  # the cell keeps its type
        return _need(row, alone[1])
    return _PLACE.sub(
        lambda place: as_text(_need(row, place[1]), place[1]) if place[1] else place[0][0], text
    )


def _is_filled(text: str, row: Fields) -> bool:
    return not any(is_empty(row.get(column)) for column in _PLACE.findall(text) if column)


def _need(row: Fields, column: str) -> Any:
    if row.get(column) is None:
        raise Unfilled(
            f"'{column}' is missing or null, and `format` reads it. The row has {listing(list(row))}."
        )
    return row[column]


def _renamed(value: object, names: Renaming) -> Any:
    """What is no message is passed on, for the reader of chats to judge."""
    if isinstance(value, list):
        return [_renamed(item, names) for item in value]
    if not isinstance(value, Mapping):
        return value
    message = {key: item for key, item in value.items() if key not in names.rename}
    message |= {new: value[old] for old, new in names.rename.items() if value.get(old) is not None}
    role = message.get("role")
    return message | {"role": names.roles[str(role)]} if str(role) in names.roles else message
