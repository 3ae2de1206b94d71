"""Which evaluation was the best, and whether it is time to stop."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tunery.core.errors import SettingError
from tunery.settings.evaluating import Eval

_FALLING = ("loss", "perplexity", "bits_per_byte", "mse", "kl", "tool_errors")


def resolve_name(wanted: str, names: Sequence[str]) -> str:
    """The one of `names` that `wanted` means. The set may be left out where that is not ambiguous."""
    if not names:
        raise SettingError("eval.best needs something to evaluate on. Give --eval.data or --eval.holdout.")
    found = [name for name in names if wanted in (name, name.partition("/")[2])]
    if len(found) != 1:
        problem = "is in several sets" if found else "is not measured in this run"
        raise SettingError(f"eval.best: '{wanted}' {problem}. Choose one of: {', '.join(names)}.")
    return found[0]


class Best:
    def __init__(self, settings: Eval) -> None:
        self.name, self.patience = settings.best, settings.patience
        goal = settings.goal or ("min" if self.name and self.name.endswith(_FALLING) else "max")
        self.sign = -1 if goal == "min" else 1
        self.step: int | None = None
        self.value = math.nan
        self.misses = 0

    def update(self, step: int, metrics: Mapping[str, float]) -> None:
        if self.name is None:
            return
        value = metrics[self.name]
        if math.isfinite(value) and (self.step is None or self.sign * (value - self.value) > 0):
            self.step, self.value, self.misses = step, value, 0
        elif self.step is not None and not math.isnan(value):  # no value says nothing of the model
            self.misses += 1

    @property
    def out_of_patience(self) -> bool:
        return self.patience is not None and self.misses >= self.patience

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step, "value": None if self.step is None else self.value, "misses": self.misses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["step"] is not None:
            self.step, self.value = state["step"], state["value"]
            self.misses = state["misses"]
