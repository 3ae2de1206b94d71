"""The `rewards` setting as named functions of completions, and their weighted total."""

import asyncio
import copy
import difflib
import inspect
import math
import threading
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tunery.core.errors import SettingError, TrainingError, TuneryError
from tunery.core.imports import is_reference, load_function
from tunery.core.metric import Metric, Record
from tunery.devices.brands import Device
from tunery.loop.executor import Executor
from tunery.methods.rl.advantages import Numbers
from tunery.methods.rl.reward_models import ModelReward
from tunery.metrics import NAMES, NEED_REFERENCES, scorer, spelled
from tunery.metrics.answers import share
from tunery.settings.loading import LIVE
from tunery.settings.recipe import Recipe
from tunery.settings.rl import Reward

_GIVEN = {"prompts": "given", "completions": "answer", "references": "reference", "continued": "continued"}
"""The arguments that are not columns, and where a record holds them. The last two are given if named."""


class Rewards:
    """A record is a prompt's `info` with an "answer". It is made before weights load, to fail early."""

    def __init__(self, recipe: Recipe) -> None:
        self._functions = [_Function(*_resolve(reward, recipe)) for reward in recipe.rewards]
        self.names = [function.name for function in self._functions]
        if twice := next((name for name in self.names if self.names.count(name) > 1), None):
            raise SettingError(f"rewards: two are called '{twice}'. Give one as {{path: …, name: other}}.")
        self._compared = [r.path for r in recipe.rewards if spelled(str(r.path)) in NEED_REFERENCES]
        self._weights = np.array([reward.weight for reward in recipe.rewards])
        self._last: tuple[list[Record], Numbers] = ([], np.empty(0))

    def check(self, prompts: Iterable[Record]) -> None:
        """Refuse a reward that needs what no row has. Rows are read only until all of it has been seen."""
        needed = {name: function.name for function in self._functions for name in function.required}
        offered, answered = dict.fromkeys(_GIVEN), not self._compared
        for prompt in prompts:
            offered |= prompt["columns"]
            answered = answered or "reference" in prompt or "references" in prompt["columns"]
            if answered and needed.keys() <= offered.keys():
                return
        if lacking := next((name for name in needed if name not in offered), None):
            raise SettingError(
                f"rewards: {needed[lacking]} takes '{lacking}', which the data does not have. "
                f"It can take {', '.join(offered)}, each a list."
            )
        if not answered:
            raise SettingError(
                f"rewards: {self._compared[0]} compares a completion with the row's own answer, and no row "
                "has one as a text. Name its column with --columns.completion."
            )

    def load(self, device: Device) -> None:
        for function in self._functions:
            if isinstance(function.call, ModelReward):
                function.call.load(device)

    @torch.no_grad()
    def __call__(self, records: Sequence[Record], executor: Executor | None = None) -> Numbers:
        """[records, 1 + rewards]: the total, then each. A missing one is NaN, and not in the total."""

        def score(function: _Function) -> list[float]:
            if executor is None:
                return function(records)
            if isinstance(function.call, ModelReward):
                return executor.spread(function, records)
            # A function may compare completions, so it gets them all, however many processes there are.
            return executor.team.lead(partial(function, records))

        each = np.array([score(function) for function in self._functions]).T
        total = np.where(np.isnan(each).all(1), np.nan, np.nansum(each * self._weights, 1))
        return np.column_stack([total, each])

    @property
    def keys(self) -> list[str]:
        """What the columns of a call's result are logged as."""
        return ["reward", *(f"reward/{name}" for name in self.names)]

    def metrics(self) -> dict[str, Metric]:
        return {
            key: Metric(partial(self._statistics, column), share, generates=True)
            for column, key in enumerate(self.keys)
        }

    def _statistics(self, column: int, records: Sequence[Record]) -> Numbers:
        # Each metric is asked about the same records in turn, and a reward can be costly.
        if list(map(id, records)) != list(map(id, self._last[0])):
            self._last = list(records), self(records)
        values = self._last[1][:, column]
        return np.column_stack([np.nan_to_num(values), ~np.isnan(values)])


def _resolve(reward: Reward, recipe: Recipe) -> tuple[str, Callable[..., Any]]:
    path = reward.path
    if isinstance(path, str) and path.startswith(LIVE):
        raise SettingError(f"rewards: a run folder cannot hold {path}. Pass it again, with rewards=[…].")
    is_function = callable(path) or is_reference(path)
    if not is_function and not isinstance(path, str):
        raise SettingError(f"rewards: {path!r:.60} is not a function, a metric's name or a model's name.")
    if not is_function and not _is_metric(path):
        model = ModelReward(path, reward.label, recipe)
        return reward.name or model.name, model
    if reward.label:
        raise SettingError(f"rewards: only a classifier has labels, so remove 'label: {reward.label}'.")
    if not is_function:
        return reward.name or path, scorer(path, recipe.eval.answer_pattern)
    function = load_function(path, "rewards")
    inner = getattr(function, "func", function)
    return reward.name or getattr(inner, "__name__", type(inner).__name__).strip("<>"), function


def _is_metric(name: str) -> bool:
    """A near miss counts, so that it is refused as a metric and not looked for on the hub."""
    near = difflib.get_close_matches(name.lower(), NAMES, 1, 0.7)
    return bool(spelled(name) or (near and "/" not in name and not Path(name).exists()))


class _Function:
    """Calls a reward with the arguments that it names, and checks what comes back."""

    def __init__(self, name: str, call: Callable[..., Any]) -> None:
        self.name, self.call = name, call
        parameters = inspect.signature(call).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self._named = {parameter.name for parameter in named}
        self.required = [parameter.name for parameter in named if parameter.default is parameter.empty]
        self._takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)

    def __call__(self, records: Sequence[Record]) -> list[float]:
        try:
            found = self._ask(records)
        except TuneryError:
            raise
        except Exception as error:
            culprit = self._culprit(records, type(error))
            where = _row(culprit) if culprit else f"{_rows(records)}, though not so on any alone"
            raise self._failure(f"raised {type(error).__name__}: {error}", where, "Mend it") from error
        if not isinstance(found, list | tuple) or len(found) != len(records):
            what = f"{len(found)} values" if isinstance(found, list | tuple) else f"{found!r:.60}"
            raise self._failure(f"returned {what}", _rows(records), "Return a list with one for each")
        return [self._number(value, record) for value, record in zip(found, records, strict=True)]

    def _ask(self, records: Sequence[Record]) -> Any:
        given = {"prompts", "completions"} | (_GIVEN.keys() & self._named)
        rows = [
            {**record["columns"], **{name: record[_GIVEN[name]] for name in given if _GIVEN[name] in record}}
            for record in records
        ]
        offered = {*given, *self.required, *(name for row in rows for name in row)}
        # Copies, as a group shares its row, and a function may well append the answer to the messages.
        found = self.call(
            **{
                name: [copy.deepcopy(row.get(name)) for row in rows]
                for name in sorted(offered if self._takes_all else offered & self._named)
            }
        )
        if inspect.isawaitable(found):
            found = asyncio.run_coroutine_threadsafe(_awaited(found), _event_loop()).result()
        return found.tolist() if hasattr(found, "tolist") else found

    def _culprit(self, records: Sequence[Record], kind: type[Exception]) -> Record | None:
        """A record on which the function raises this kind of error, found by halving."""
        if len(records) == 1:
            return records[0]
        for half in (records[: len(records) // 2], records[len(records) // 2 :]):
            try:
                self._ask(half)
            except Exception as error:
                if type(error) is kind:  # any other may only mean that the function needs whole groups
                    return self._culprit(half, kind)
        return None

    def _number(self, value: Any, record: Record) -> float:
        if value is None:
            return math.nan
        if not hasattr(value, "__float__") or np.ndim(value) or math.isinf(value):
            raise self._failure(f"returned {value!r:.60}", _row(record), "Return a finite number, or None")
        return float(value)

    def _failure(self, what: str, where: str, remedy: str) -> TrainingError:
        return TrainingError(f"The reward {self.name} {what}, on {where}. {remedy}, then resume the run.")


def _row(record: Record) -> str:
    source = f" of {record['source']}" if record.get("source") else ""
    return (
        f"line {record['line']}{source} (prompt {record['given']!r:.80}, completion {record['answer']!r:.80})"
    )


def _rows(records: Sequence[Record]) -> str:
    return f"{len(records)} completions, starting with {_row(records[0])}"


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the whole run, as clients keep connections on it; in a thread, as a notebook has its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="tunery-rewards", daemon=True).start()
    return loop
