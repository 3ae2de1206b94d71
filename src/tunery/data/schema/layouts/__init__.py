"""An adapter for each way of writing conversations. Real files mix them, so each is asked about each item."""

from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Any

from tunery.data.schema.keys import snake
from tunery.data.schema.layouts import anthropic, bedrock, gemini, langchain, openai, trainers
from tunery.data.schema.layouts.base import Layout
from tunery.data.schema.messages import fold

_ALL = [openai.LAYOUT, trainers.SHAREGPT, anthropic.LAYOUT, gemini.LAYOUT, bedrock.LAYOUT, langchain.LAYOUT]
_ALL += [trainers.SWIFT, trainers.LLAMA_FACTORY]
SPEAKERS = {name: role for layout in _ALL for name, role in layout.speakers.items()}
PARTS = {kind: read for layout in _ALL for kind, read in layout.parts.items()}
UNTYPED_PARTS = {key: read for layout in _ALL for key, read in layout.untyped_parts.items()}
ITEM_READERS = [layout.item for layout in _ALL if layout.item]
TOOL_READERS = [layout.tool for layout in _ALL if layout.tool]
OWN_COLUMNS = frozenset(("contents", "completions", "instructions", "toolconfig", "tool_config"))
"""The columns that `usual_columns` may read, beside those of the roles."""


def usual_columns(fields: dict[str, Any], named: Iterable[Collection[str]] = ()) -> dict[str, Any]:
    """A row with what its layout nests or calls otherwise moved to the usual columns.

    A row stays as it is if that would take away one of the columns that the user has `named`.
    """
    names, layouts = _layouts_of(tuple(fields))
    row = fields
    for layout in layouts:
        assert layout.row
        row = layout.row(row, names) or row
    gone = {fold(name) for name in fields if name not in row} if row is not fields else ()
    return fields if gone and any(fold(name) in gone for group in named for name in group) else row


@lru_cache(1024)
def _layouts_of(columns: tuple[str, ...]) -> tuple[dict[str, str], list[Layout]]:
    names = {snake(name).replace("_", ""): name for name in columns}
    return names, [layout for layout in _ALL if not names.keys().isdisjoint(layout.columns)]
