"""What one of another tool's keys can mean here."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Key:
    """It is this recipe key. `values` lists those that are supported, with their names here."""

    key: str
    values: Mapping[Any, Any] | None = None


@dataclass(frozen=True)
class Combined:
    """It decides `keys` together with other flags, in code."""

    keys: str


@dataclass(frozen=True)
class Alias:
    """It is the tool's name for this flag of the Trainer's or TRL's."""

    flag: str


@dataclass(frozen=True)
class Ignored:
    """It does not change what is learned."""

    reason: str


@dataclass(frozen=True)
class Refused:
    """It would change the result, unless it has one of the `harmless` values."""

    way_out: str = "tunery has no equivalent."
    harmless: tuple[Any, ...] = (None, False)


Rule = Key | Combined | Alias | Ignored | Refused
Rules = Mapping[str, Rule]
Keys = dict[str, Any]
"""Recipe keys, dotted."""


def by_name(table: Rules) -> dict[str, Rule]:
    """A table lists the names that share a rule in one text."""
    return {name: rule for names, rule in table.items() for name in names.split()}


def refusal(what: str, way_out: str) -> str:
    return f"{what} would change the result, and is not supported. {way_out}"
