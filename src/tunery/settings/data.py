"""Settings that say where data is and how to read it."""

import difflib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeGuard

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from tunery.settings.base import Function, Many, Named, Section
from tunery.settings.scopes import Always, Framing, Needs, OfFiles, OfLearning, OfMeaning, OfSource


class Renaming(Section):
    """A column of messages, with new names for their keys and for their roles."""

    column: str
    rename: dict[str, str] = {}
    roles: dict[str, str] = {}


Pattern = str | Annotated[list[str | None], Field(min_length=1)] | Renaming
"""How `format` makes a column: a text with `{column}`s, or the first of several whose cells are filled."""


class Reading(Section):
    """How rows are read. The recipe's values are the defaults of each source."""

    keeps_blank_rows: ClassVar[bool] = False

    columns: Annotated[OfMeaning[dict[str, str | list[str]] | None], Needs.COLUMNS] = None
    """Which column plays which role, as in {prompt: question, completion: answer}. Default: detected."""
    format: Always[OfMeaning[Function | dict[str, Pattern] | None]] = None
    """A function from a row to a known shape, a text or None; or new columns, as in {text: 'Q: {title}'}."""
    system: Annotated[Framing[OfMeaning[str | None]], Needs.METHOD | Needs.CHATS | Needs.NO_SYSTEM] = None
    """A system prompt for the chats that have none."""
    encoding: Annotated[OfFiles[str | None], Needs.TEXT_FILE] = None
    """The files' text encoding, such as cp1251. Default: detected."""
    delimiter: Annotated[OfFiles[str | None], Needs.DELIMITED] = None
    """What separates a table's cells; 'tab' for a tab. Default: detected."""
    quoting: Annotated[OfFiles[bool | None], Needs.DELIMITED] = None
    """Whether double quotes enclose a table's cells (true) or are plain text (false). Default: detected."""
    header: Annotated[OfFiles[NonNegativeInt | Many[str] | None], Needs.TABLE] = Field(
        None, union_mode="left_to_right"
    )
    """The line of a table's column names, 0 if it has none, or the names to give it. Default: detected."""
    sheet: Annotated[OfFiles[str | None], Needs.WORKBOOK] = None
    """The sheet of a workbook that has several."""
    config: Annotated[OfSource[str | None], Needs.HUB_DATA] = None
    """A hub dataset's configuration."""


class Source(Reading):
    """One set of rows."""

    path: Always[OfSource[Named]]
    """A file, folder, glob, hub id or function; in Python, also a list of rows or a `datasets` object."""
    name: Always[OfSource[str | None]] = None
    """Its name in the metrics. Default: the file's."""
    weight: Annotated[OfLearning[PositiveFloat | None], Needs.MIXTURE] = None
    """Its sampling weight, relative to the other sources' weights. Default: each row once an epoch."""
    split: Annotated[OfFiles[str | None], Needs.SPLITS] = None
    """The split of a hub dataset or a folder. Default: train; for evaluation, validation or test."""
    revision: Annotated[OfSource[str | None], Needs.HUB_DATA] = None
    """A hub dataset's branch, tag or commit."""
    limit: Always[OfSource[PositiveInt | None]] = None
    """Read only this many rows."""

    def with_defaults(self, defaults: Reading) -> "Source":
        unset = [key for key in Reading.model_fields if getattr(self, key) is None]
        return self.model_copy(update={key: getattr(defaults, key) for key in unset})


def describes_source(value: object) -> bool:
    """Whether `value` is a source's settings rather than a row of data. A misspelt key still counts."""
    return isinstance(value, Source) or (
        isinstance(value, dict)
        and "path" in value
        and all(difflib.get_close_matches(str(key), Source.model_fields, cutoff=0.75) for key in value)
    )


def as_source(value: object) -> Any:
    return (
        value
        if isinstance(value, Source) or (isinstance(value, dict) and "path" in value)
        else {"path": value}
    )


def lists_sources(value: object) -> TypeGuard[Sequence[Any]]:
    """Tell a list of sources from a list of rows, which is one source."""
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(isinstance(item, str | os.PathLike) or describes_source(item) for item in value)


def as_sources(value: object) -> list[Any]:
    return list(map(as_source, value)) if lists_sources(value) else [as_source(value)]


def by_name(sources: Sequence[object]) -> dict[str, Any]:
    """Each source under its `name`, or else its file's."""
    named: dict[str, Any] = {}
    for source in map(dict, as_sources(sources)):
        path = source["path"]
        name = source.get("name") or (Path(path).stem if isinstance(path, str | os.PathLike) else "eval")
        named[f"{name}-{len(named) + 1}" if name in named else name] = source
    return named


class Data(Section):
    data: Always[OfLearning[Annotated[list[Source], BeforeValidator(as_sources)]]]
    """A file, folder, glob, hub id or function; or a list of those, with weights."""
