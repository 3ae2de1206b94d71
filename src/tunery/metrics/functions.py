"""A user's function of completions, as a metric or as a reward."""

import asyncio
import copy
import inspect
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tunery.core.errors import TrainingError, TuneryError
from tunery.core.event_loop import started
from tunery.core.metric import Metric, Record
from tunery.core.users_code import calling
from tunery.metrics.answers import share

_TEXT_AS_MESSAGES = re.compile("string indices must be integers|'str' object has no attribute 'get'")
_FROM_TRL = (
    "Each of `completions` is a string. If the function was written for TRL, change the word `completions` "
    'to `messages`, in its arguments and its body: messages[i][0]["content"].'
)
_FROM_TRL_WITH_COLUMN = (
    'Each of `completions` is a string. Where a function for TRL has completions[i][0]["content"], write '
    "completions[i]."
)


@dataclass(frozen=True)
class Role:
    """What a function is for, and the arguments that are not columns, each with its key in a record."""

    noun: str
    always: Mapping[str, str]
    if_named: Mapping[str, str]
    """Those that `**columns` does not collect."""
    live: Collection[str] = ()
    """Those that are passed as they are, and not as copies."""

    @property
    def arguments(self) -> dict[str, str]:
        return {**self.always, **self.if_named}


class RowFunction:
    """Calls a function with the arguments that it names, each a list, and checks what comes back."""

    def __init__(self, role: Role, name: str, call: Callable[..., Any]) -> None:
        self.role, self.name, self.call = role, name, call
        parameters = inspect.signature(call).parameters.values()
        named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        self._named = set(named)
        self._takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        self._given = {arg: key for arg, key in role.arguments.items() if arg in role.always or arg in named}
        self.columns = [arg for arg, p in named.items() if p.default is p.empty and arg not in self._given]
        """Those that it cannot do without. A row that lacks one gives None."""

    def __call__(self, records: Sequence[Record]) -> list[float]:
        """A number for each record, with NaN for None."""
        try:
            found = self._ask(records)
        except TuneryError:
            raise
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            culprit = self._culprit(records, type(error))
            where = self._row(culprit) if culprit else f"{self._rows(records)}, but on none of them alone"
            remedy = f"Fix it. {self.offer(c for record in records for c in record.get('columns', ()))}"
            what = f"raised {type(error).__name__}: {error}"
            if "messages" in self.role.if_named and _TEXT_AS_MESSAGES.search(str(error)):
                remedy = _FROM_TRL if "messages" in records[0] else _FROM_TRL_WITH_COLUMN
            if isinstance(error, SystemExit):
                what = f"called sys.exit({error.code!r})"
                remedy = "If it runs the model's code, run that in another process, or catch SystemExit."
            raise self._failure(what, where, remedy) from error
        if not isinstance(found, list) or len(found) != len(records):
            what = f"{len(found)} values" if isinstance(found, list) else f"{found!r:.60}"
            remedy = "Return a list with a number or None for each."
            raise self._failure(f"returned {what}", self._rows(records), remedy)
        return [self._number(value, record) for value, record in zip(found, records, strict=True)]

    def names(self, argument: str) -> bool:
        return argument in self._named

    def offer(self, columns: Iterable[str]) -> str:
        """For a message: the arguments that rows with these columns can give."""
        return f"It can take {', '.join(dict.fromkeys([*self.role.arguments, *columns]))}, each a list."

    def _ask(self, records: Sequence[Record]) -> Any:
        given = [
            {arg: record[key] for arg, key in self._given.items() if key in record} for record in records
        ]
        rows = [{**record.get("columns", {}), **own} for record, own in zip(records, given, strict=True)]
        offered = {*self._given, *self.columns, *(name for row in rows for name in row)}
        names = sorted(offered if self._takes_all else offered & self._named)
        # Copies, as a group shares its row, and a function may well append the answer to the messages.
        lists = {
            name: [row.get(name) if name in self.role.live else copy.deepcopy(row.get(name)) for row in rows]
            for name in names
        }
        with calling(f"the {self.role.noun} {self.name}"):
            found = self.call(**lists)
            if inspect.isawaitable(found):
                found = started(found).result()
            if hasattr(found, "tolist"):
                return found.tolist()
            in_order = isinstance(found, Iterable) and not isinstance(found, str | bytes | Mapping | Set)
            return list(found) if in_order else found  # a generator's errors show here

    def _culprit(self, records: Sequence[Record], kind: type[BaseException]) -> Record | None:
        """A record on which the function raises this kind of error, found by halving."""
        if len(records) == 1:
            return records[0]
        for half in (records[: len(records) // 2], records[len(records) // 2 :]):
            try:
                self._ask(half)
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                if type(error) is kind:  # any other may only mean that the function needs whole groups
                    return self._culprit(half, kind)
        return None

    def _number(self, value: Any, record: Record) -> float:
        if value is None:
            return math.nan
        if not hasattr(value, "__float__") or np.ndim(value) or math.isinf(value):
            remedy = "Return a finite number, or None."
            raise self._failure(f"returned {value!r:.60}", self._row(record), remedy)
        return float(value)

    def _failure(self, what: str, where: str, remedy: str) -> TrainingError:
        return TrainingError(f"The {self.role.noun} {self.name} {what}, on {where}. {remedy}")

    def _row(self, record: Record) -> str:
        place = f"line {record['line']}" if "line" in record else f"example {record.get('index')}"
        source = f" of {record['source']}" if record.get("source") else ""
        prompt, completion = (record.get(self.role.always[name]) for name in ("prompts", "completions"))
        return f"{place}{source} (prompt {prompt!r:.80}, completion {completion!r:.80})"

    def _rows(self, records: Sequence[Record]) -> str:
        return f"{len(records)} completions, starting with {self._row(records[0])}"


@dataclass(frozen=True)
class FunctionMetric(Metric):
    """It keeps its function, so that a set can be checked for the columns that it takes."""

    function: RowFunction = field(kw_only=True)


_METRIC = Role(
    "metric",
    always={"prompts": "prompt", "completions": "answer", "references": "reference"},
    if_named={"all_references": "references"},
)


def function_metric(name: str, call: Callable[..., Any]) -> FunctionMetric:
    """The mean of its numbers, one for each row."""
    function = RowFunction(_METRIC, name, call)
    return FunctionMetric(
        lambda records: counted(function(records)), share, generates=True, mean=True, function=function
    )


def counted(values: ArrayLike) -> NDArray[np.float64]:
    """[values, 2]: the statistics of a mean that leaves NaN out."""
    return np.column_stack([np.nan_to_num(values), ~np.isnan(values)])
