"""What users' callbacks ask of a run."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tunery.core.console import notice
from tunery.core.errors import TrainingError
from tunery.core.imports import load_function
from tunery.core.types import Event, Step
from tunery.core.users_code import calling
from tunery.settings.base import Function
from tunery.tracking.base import Observer

REQUESTS = ("stop", "save", "evaluate")


def load_callbacks(callbacks: Sequence[Function]) -> list[Callable[[Step], Any]]:
    return [load_function(callback, "callbacks") for callback in callbacks]


class LatestEvaluation(Observer):
    """`earlier` events are those of the run before a resume."""

    def __init__(self, earlier: Sequence[Event] = ()) -> None:
        self._event: Event = {"step": None, "metrics": {}}
        for event in earlier:
            self.record(event)

    def record(self, event: Event) -> None:
        if event["event"] == "eval":
            self._event = event

    def added_to(self, step: Step) -> Step:
        # metrics.jsonl holds NaN as null.
        found = {name: math.nan if x is None else x for name, x in self._event["metrics"].items()}
        return replace(step, evaluation=found, evaluated_at=self._event["step"])


def ask(callbacks: Sequence[Callable[[Step], Any]], step: Step) -> set[str]:
    """Call each callback. It returns nothing, one of `REQUESTS` or a list of them."""
    requests: set[str] = set()
    for callback in callbacks:
        name = getattr(callback, "__name__", type(callback).__name__)
        try:
            with calling(f"the callback {name}", patient=True):
                answer = callback(step)
        except SystemExit:
            notice(f"The callback {name} called sys.exit().")
            raise
        except Exception as error:
            raise TrainingError(
                f"The callback {name} failed at step {step.number}: {type(error).__name__}: {error}"
            ) from error
        wanted = list(answer) if isinstance(answer, list | tuple | set) else [answer] if answer else []
        if any(request not in REQUESTS for request in wanted):
            raise TrainingError(f"The callback {name} returned {answer!r}. Return None or any of {REQUESTS}.")
        requests.update(wanted)
    return requests
