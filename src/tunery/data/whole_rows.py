"""What the encoders that make one example of each row have in common."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from tunery.core.errors import DataError
from tunery.data.messages import RowError
from tunery.data.rows import Dropped, Malformed, Row
from tunery.data.shapes import apply_format
from tunery.settings.recipe import Recipe


def formatted(function: Callable[..., Any] | None, rows: Iterable[Row | Malformed]) -> list[dict[str, Any]]:
    """The fields of the rows that `format` can read. The others are reported when they are encoded."""
    tables = []
    for row in rows:
        with suppress(RowError):
            if isinstance(row, Row) and isinstance(fields := apply_format(function, row.fields), dict):
                tables.append(fields)
    return tables


def encodable(text: str) -> str:
    """`text`, unless it would make the tokenizer refuse its whole batch."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RowError(f"the text holds {text[error.start]!a}, half of a character. Remove it.") from error
    return text


def refuse_long(row: Row, length: int, recipe: Recipe) -> Dropped | None:
    """None if a row with a sequence of this length fits or may be cut."""
    if length <= (recipe.max_length or length) or recipe.long_rows == "truncate":
        return None
    reason = f"{length} tokens are more than max_length ({recipe.max_length})"
    if recipe.long_rows == "drop":
        return Dropped(row.file, row.line, f"{reason}, and long_rows is drop")
    raise DataError(
        f"{row.file}, line {row.line}: {reason}. Raise max_length, or set long_rows to truncate or drop."
    )
