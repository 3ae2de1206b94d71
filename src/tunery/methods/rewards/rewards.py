"""The `rewards` setting as named functions of completions, and their weighted total."""

import difflib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tunery.core.errors import SettingError
from tunery.core.images import Album
from tunery.core.imports import function_name, is_reference, load_function
from tunery.core.metric import Metric, Record
from tunery.core.types import Example, Numbers, Prompted
from tunery.data.images.showing import with_pictures
from tunery.devices.device import Device
from tunery.loop.executor import Executor
from tunery.methods.rewards.models import ModelReward
from tunery.metrics import NAMES, NEED_REFERENCES, scorer, spelled
from tunery.metrics.answers import share
from tunery.metrics.functions import FunctionMetric, Role, RowFunction, counted
from tunery.settings.loading import LIVE
from tunery.settings.rl import Reward

FindModel = Callable[[str, str | None], ModelReward]
"""From a reward's path and label."""
_REWARD = Role(
    "reward",
    always={"prompts": "given", "completions": "answer"},
    if_named={"references": "reference"}
    | {name: name for name in ("continued", "messages", "completion_ids")},
)
OWN_REWARD = "get_reward"
"""In `rewards`, the environment's own. An episode's record holds its value under the same name."""
_OF_ENVIRONMENT = replace(_REWARD, if_named={"values": OWN_REWARD})
_ENVIRONMENTS = "environments"
_WITH_ENVIRONMENTS = replace(
    _REWARD, if_named={**_REWARD.if_named, _ENVIRONMENTS: _ENVIRONMENTS}, live=[_ENVIRONMENTS]
)


def of_one_answer(example: Example, answer: str, ids: Sequence[int]) -> dict[str, Any]:
    """What rewards see of a completion that is no episode. A row's column of the same name comes first."""
    offered = {"messages": [{"role": "assistant", "content": answer}], "completion_ids": list(ids)}
    return {"answer": answer} | {k: v for k, v in offered.items() if k not in (example.info.columns or ())}


class Rewards:
    """A record is a prompt's `info` with an "answer". It is made before weights load, to fail early."""

    def __init__(
        self,
        rewards: Sequence[Reward],
        answer_pattern: str | None,
        find_model: FindModel,
        has_environment: bool = False,
    ) -> None:
        role = _WITH_ENVIRONMENTS if has_environment else _REWARD
        self._functions = [
            RowFunction(_OF_ENVIRONMENT, reward.name or OWN_REWARD, lambda values: values)
            if reward.path == OWN_REWARD
            else RowFunction(role, *_resolve(reward, answer_pattern, find_model))
            for reward in rewards
        ]
        self._of_environments = [f for f in self._functions if has_environment and f.names(_ENVIRONMENTS)]
        self.names = [function.name for function in self._functions]
        if twice := next((name for name in self.names if self.names.count(name) > 1), None):
            raise SettingError(f"rewards: two are called '{twice}'. Give one as {{path: …, name: other}}.")
        self._compared = [r.path for r in rewards if spelled(str(r.path)) in NEED_REFERENCES]
        self._weights = np.array([reward.weight for reward in rewards])
        self._album: Album | None = None
        self._last: tuple[list[Record], Numbers] = ([], np.empty(0))

    def check(self, prompts: Iterable[Prompted]) -> None:
        """Refuse a reward that needs what no row has. Rows are read only until all of it has been seen."""
        needed = {name: function for function in self._functions for name in function.columns}
        offered: dict[str, Any] = {}
        answered = not self._compared
        for prompt in prompts:
            offered |= {**(prompt.columns or {}), **({"images": ()} if prompt.images else {})}
            answered = answered or prompt.reference is not None or "references" in offered
            if answered and needed.keys() <= offered.keys():
                return
        if lacking := next((name for name in needed if name not in offered), None):
            raise SettingError(
                f"rewards: {needed[lacking].name} takes '{lacking}', which the data does not have. "
                + needed[lacking].offer(offered)
            )
        if not answered:
            raise SettingError(
                f"rewards: {self._compared[0]} compares a completion with the row's reference, and no row "
                "has one as text. Name its column with --columns.completion."
            )

    @property
    def models(self) -> list[ModelReward]:
        return [function.call for function in self._functions if isinstance(function.call, ModelReward)]

    def digests(self) -> dict[str, str | None]:
        """What each reward model holds, by its folder or hub id."""
        return {model.ref.name: model.ref.revision or model.ref.pinned().digest for model in self.models}

    def load(self, device: Device, album: Album | None = None) -> None:
        self._album = album
        for model in self.models:
            model.load(device)

    @torch.no_grad()
    def read_environments(self, records: Sequence[Record], environments: Sequence[object]) -> list[Record]:
        """What each record gains from the functions of `environments`, which cannot leave a process."""
        whole = [{**record, _ENVIRONMENTS: one} for record, one in zip(records, environments, strict=True)]
        values = {function.name: function(whole) for function in self._of_environments}
        return [{"rewarded": {name: each[n] for name, each in values.items()}} for n in range(len(whole))]

    @torch.no_grad()
    def __call__(self, records: Sequence[Record], executor: Executor | None = None) -> Numbers:
        """[records, 1 + rewards]: the total, then each. A missing one is NaN, and not in the total."""
        if self._album and any(function.names("images") for function in self._functions):
            records = with_pictures(records, self._album)

        def score(function: RowFunction) -> list[float]:
            if function in self._of_environments:
                return [record["rewarded"][function.name] for record in records]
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
        total, *each = (partial(self._statistics, column) for column in range(len(self.keys)))
        return {"reward": Metric(total, share, generates=True)} | {
            key: FunctionMetric(statistics, share, generates=True, function=function)
            for key, statistics, function in zip(self.keys[1:], each, self._functions, strict=True)
        }

    def _statistics(self, column: int, records: Sequence[Record]) -> Numbers:
        # Each metric is asked about the same records in turn, and a reward can be costly.
        if list(map(id, records)) != list(map(id, self._last[0])):
            self._last = list(records), self(records)
        return counted(self._last[1][:, column])


def _resolve(
    reward: Reward, answer_pattern: str | None, find_model: FindModel
) -> tuple[str, Callable[..., Any]]:
    path = reward.path
    if isinstance(path, str) and path.startswith(LIVE):
        raise SettingError(f"rewards: a run folder cannot hold {path}. Pass it again, with rewards=[…].")
    is_function = callable(path) or is_reference(path)
    if not is_function and not isinstance(path, str):
        raise SettingError(f"rewards: {path!r:.60} is not a function, a metric's name or a model's name.")
    if is_model(path):
        model = find_model(path, reward.label)
        return reward.name or model.name, model
    if reward.label:
        raise SettingError(f"rewards: only a classifier has labels, so remove 'label: {reward.label}'.")
    if not is_function:
        return reward.name or path, scorer(path, answer_pattern)
    return reward.name or function_name(path), load_function(path, "rewards")


def is_model(path: object) -> bool:
    return isinstance(path, str) and not (path.startswith(LIVE) or is_reference(path) or _is_metric(path))


def _is_metric(name: str) -> bool:
    """A near miss counts, so that it is refused as a metric and not looked for on the hub."""
    near = difflib.get_close_matches(name.lower(), NAMES, 1, 0.7)
    return bool(spelled(name) or (near and "/" not in name and not Path(name).exists()))
