"""Which column plays which role."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tunery.core.errors import SettingError
from tunery.core.spelling import did_you_mean
from tunery.data.schema.messages import RowError, as_text, fold

Roles = Mapping[str, Sequence[str]]
"""Each role's usual column names, the likeliest first. A column goes to the first role that claims it."""


class Columns:
    """Finds roles in rows, by the `columns` setting and else by their usual names."""

    def __init__(self, roles: Roles, setting: Mapping[str, str | list[str]] | None) -> None:
        self._roles = roles
        self.given: dict[str, list[str]] = {}
        self.spelled = {fold(key) for key in setting or {}}
        for key, names in (setting or {}).items():
            role = (
                fold(key) if fold(key) in roles else next((r for r in roles if fold(key) in roles[r]), None)
            )
            if role is None:
                near = did_you_mean(key, roles)
                raise SettingError(f"columns: '{key}' is not a role.{near} The roles are {', '.join(roles)}.")
            if role in self.given or not names:
                raise SettingError(f"columns: give the role {role} once, with at least one column.")
            self.given[role] = [names] if isinstance(names, str) else names
        self._matches: dict[tuple[str, ...], dict[str, list[str]]] = {}

    def match(self, names: Iterable[str]) -> dict[str, list[str]]:
        """The roles that these columns play. A given role is absent if one of its columns is."""
        names = tuple(names)
        if (found := self._matches.get(names)) is None:
            found = self._match(names)
            if len(self._matches) < 1000:  # rows nearly always repeat the same few sets of columns
                self._matches[names] = found
        return found

    def _match(self, names: tuple[str, ...]) -> dict[str, list[str]]:
        free = {fold(name): name for name in reversed(names)}
        found = {
            role: [name if name in names else free[fold(name)] for name in wanted]
            for role, wanted in self.given.items()
            if all(fold(name) in free for name in wanted)
        }
        for wanted in self.given.values():
            for name in wanted:
                free.pop(fold(name), None)
        for role, usual in self._roles.items():
            if role not in self.given and (hit := next((name for name in usual if name in free), None)):
                found[role] = [free.pop(hit)]
        return found

    def absent(self, names: Iterable[str]) -> list[str]:
        """The columns of the setting that are not among `names`."""
        folded = {fold(name) for name in names}
        return [name for wanted in self.given.values() for name in wanted if fold(name) not in folded]


class Cells:
    """One row, read by role."""

    def __init__(self, fields: Mapping[str, Any], roles: Mapping[str, list[str]]) -> None:
        self._fields, self._roles = fields, roles

    def name(self, role: str) -> str:
        return " + ".join(map(str, self._roles.get(role, [role])))

    def get(self, role: str) -> Any:
        """The role's value, or None. Several columns are joined by blank lines."""
        names = self._roles.get(role, [])
        if len(names) > 1:
            texts = (as_text(self._fields[name], name) for name in names if self._fields[name] is not None)
            return "\n\n".join(text for text in texts if text)
        return self._fields[names[0]] if names else None

    def need(self, role: str, column: str) -> Any:
        """The role's value, which other rows have in `column`."""
        if (value := self.get(role)) is None:
            raise RowError(f"'{column}' is missing or null. Give it a value.")
        return value

    def columns(self, roles: Iterable[str]) -> set[str]:
        """The columns that play these roles."""
        return {name for role in roles for name in self._roles.get(role, ())}

    def optional_text(self, role: str) -> str:
        return "" if (value := self.get(role)) is None else as_text(value, self.name(role))


def names_in(tables: Iterable[Mapping[str, Any]]) -> list[str]:
    """The columns that any of these rows has, in order."""
    return list(dict.fromkeys(name for fields in tables for name in fields))


def listing(names: Sequence[str]) -> str:
    return ", ".join(f"'{name}'" for name in names[:30]) + (", …" if len(names) > 30 else "")


def assignment(roles: Mapping[str, Sequence[str]]) -> str:
    """Each role with its columns, for the user to read."""
    return ", ".join(f"{role}: {' + '.join(map(str, columns))}" for role, columns in roles.items())


def flags(**roles: str) -> str:
    """The command line that gives these roles to these columns."""
    return " ".join(f"--columns.{role} {shlex.quote(str(name))}" for role, name in roles.items())
