"""Scores a model on named sets."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext

from tunery.core.types import Event, Example
from tunery.loop.executor import Executor
from tunery.methods.base import Method

_CHUNK = 64


class Evaluator:
    """Made before any weights load, so that a wrong metric is refused early."""

    def __init__(self, method: Method, sets: Mapping[str, Sequence[Example]]) -> None:
        self.method, self.sets = method, sets

    @property
    def names(self) -> list[str]:
        return [f"{name}/loss" for name in self.sets]

    def run(self, executor: Executor, progress: Callable[[int, int], None]) -> list[Event]:
        """An eval event, then any others, without their step. `progress(done, total)` may raise to stop."""
        objective, metrics = self.method.objective, {}
        done, total = 0, sum(map(len, self.sets.values()))
        with nullcontext() if self.method.recipe.eval.packing else executor.network.taking("plain"):
            for name, examples in self.sets.items():
                loss = count = 0.0
                for start in range(0, len(examples), _CHUNK):
                    progress(done, total)
                    chunk = list(examples[start : start + _CHUNK])
                    loss += sum(executor.map(lambda n, batch: objective(n, batch).sums.tolist(), chunk))
                    count += sum(map(objective.count, chunk))
                    done += len(chunk)
                metrics[f"{name}/loss"] = loss / count
        return [{"event": "eval", "metrics": metrics}]
