"""What a classifier predicts, and how the labels in rows become its targets."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tunery.core.errors import DataError, SettingError
from tunery.core.types import Label
from tunery.data.schema.messages import RowError, as_json, as_text, fold, wrong_type
from tunery.settings.model import TaskName

_FLAGS = {"0": False, "1": True, "false": False, "true": True, "no": False, "yes": True}
_WHOLE = re.compile(r"(-?\d+)\.0*")
_GROUPED = re.compile(r"[-+]?[\d.]+(?:[,\s]+[\d.]+)+")
_SEPARATORS = re.compile("[,;|]")


def read_label(value: object, field: str) -> Label | None:
    """None if the cell is empty."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(RowError):  # then it is a name in brackets
            value = as_json(value, field, list, "a list")
    if isinstance(value, Mapping):
        if all(flag in (None, "") for flag in value.values()):
            return None
        if not all(fold(_name(flag, field)) in _FLAGS for flag in value.values()):
            raise wrong_type(value, field, "0 or 1 for each label")
        return {str(name): _FLAGS[fold(_name(flag, field))] for name, flag in value.items()}
    if isinstance(value, list | tuple):
        names = [_name(item, field) for item in value]
        # Numbered labels would be whole numbers, and none would come twice.
        flagged = len(names) > 2 or any(isinstance(item, bool | float) for item in value)
        if flagged and all(fold(name) in _FLAGS for name in names):
            return read_label(dict(enumerate(value)), field)
        if len(set(names)) < len(names):
            raise wrong_type(value, field, "a list of different labels, or flags written as true and false")
        return names
    missing = value is None or (isinstance(value, float) and math.isnan(value))
    return None if missing else _name(value, field) or None


def _name(value: object, field: str) -> str:
    text = str(value) if isinstance(value, bool) else as_text(value, field).strip()
    text = unicodedata.normalize("NFC", text)  # macOS may write an accent as a character of its own
    return whole[1] if (whole := _WHOLE.fullmatch(text)) else text  # data frames write 1 as 1.0


def _spelling(name: str) -> str:
    return "".join(fold(unicodedata.normalize("NFKC", name)).split())


def _number(label: Label) -> float | None:
    with suppress(ValueError):
        if isinstance(label, str) and math.isfinite(number := float(label)):
            return number
    return None


def _several(label: Label) -> Iterable[str]:
    return filter(None, map(str.strip, _SEPARATORS.split(label))) if isinstance(label, str) else label


@dataclass(frozen=True)
class Task:
    kind: TaskName
    labels: tuple[str, ...]
    """The names of the head's outputs. A regression has one."""

    def __post_init__(self) -> None:
        if self.kind == "regression" and len(self.labels) > 1:
            raise SettingError("labels: a regression has one output. Give one name, or another --task.")
        if len(self.labels) < (2 if self.kind == "single_label" else 1):
            raise DataError(
                f"A classifier needs labels to choose from, and these rows have only {list(self.labels)}. "
                "Check the label column (--columns.label), raise the source's limit if its rows are sorted "
                "by label, or name all the labels with --labels."
            )

    @cached_property
    def places(self) -> dict[str, int]:
        """Each spelling of a label: its name in any case, and its number unless names are numbers."""
        exact = {name: place for place, name in enumerate(self.labels)}
        numbers = {} if any(map(str.isdigit, exact)) else {str(place): place for place in exact.values()}
        return numbers | {_spelling(name): place for name, place in exact.items()} | exact

    def lookalikes(self) -> list[list[str]]:
        """The groups of labels that differ only in letter case, width or spaces."""
        groups: dict[str, list[str]] = {}
        for name in self.labels:
            groups.setdefault(_spelling(name), []).append(name)
        return [group for group in groups.values() if len(group) > 1]

    def index(self, name: str) -> int:
        if (place := self.places.get(name, self.places.get(_spelling(name)))) is None:
            raise RowError(
                f"the label '{name}' is not one of {listing(self.labels)}. Fix it, or add it to --labels."
            )
        return place

    def target(self, label: Label) -> NDArray[np.float32]:
        """[labels]: 1 for each label that the row has, or the number to predict."""
        target = np.zeros(len(self.labels), np.float32)
        if self.kind == "multi_label":
            for name in _several(label):
                target[self.index(name)] = label[name] if isinstance(label, dict) else 1
        elif self.kind == "regression":
            if (number := _number(label)) is None:
                raise RowError(f"the label {label!r:.60} is not a number. Fix it, or give another --task.")
            target[0] = number
        elif isinstance(label, str):
            target[self.index(label)] = 1
        else:
            raise RowError(f"the label {label!r:.60} is a list. Fix it, or give --task multi_label.")
        return target

    def __str__(self) -> str:
        if self.kind == "regression":
            return "a number"
        return f"{'one' if self.kind == 'single_label' else 'any'} of {listing(self.labels)}"


REGRESSION = Task("regression", ("value",))


def listing(labels: Sequence[str]) -> str:
    return f"{len(labels):,} labels ({', '.join(labels[:8])}{', …' * (len(labels) > 8)})"


def detect_task(found: Sequence[Label], kind: TaskName | None, named: Iterable[Sequence[str]]) -> Task:
    """The task of rows with these labels. The first `named` list that has them all gives their order."""
    kind = kind or _kind(found)
    if kind == "regression":
        return REGRESSION
    if kind == "multi_label":
        names = {name for label in found for name in _several(label)}
    else:  # a list among them is a faulty row
        names = {label for label in found if isinstance(label, str)}
    for labels in named:
        if set(map(_spelling, names)) <= set(map(_spelling, labels)):
            return Task(kind, tuple(labels))
    numeric = all(_number(name) is not None for name in names)
    return Task(kind, tuple(sorted(sorted(names), key=float if numeric else fold)))


def _kind(found: Sequence[Label]) -> TaskName:
    if not all(isinstance(label, str) for label in found):
        return "multi_label"
    names = dict.fromkeys(map(str, found))
    numbers = [number for name in names if (number := _number(name)) is not None]
    grouped = [name for name in names if _GROUPED.fullmatch(name)]
    # A stray "N/A" among scores is a faulty row, and must not turn each score into a class.
    if 2 * (len(numbers) + len(grouped)) <= len(names):
        return "single_label"
    if grouped:
        raise DataError(
            f"The label '{grouped[0]}' could be a number, a list of labels or a name. Write numbers as in "
            "1234.5, or give --task multi_label or --task single_label."
        )
    fractional = any(number % 1 for number in numbers if number)
    scattered = len(numbers) > max(20, len(found) / 2)  # whole numbers that seldom repeat are no classes
    return "regression" if fractional or scattered else "single_label"
