"""How a run tells the progress display and the trackers what happens."""

from dataclasses import dataclass
from pathlib import Path

from tunery.core.types import Event


@dataclass(frozen=True)
class Saved:
    """A model folder that has just been published: a checkpoint, or the run's `model/` when `final`."""

    path: Path
    step: int
    epoch: float
    final: bool = False


class Observer:
    """Runs in the main process only. Events are those of metrics.jsonl:

    {"event": "train", "step": 1, "epoch": 0.1, "loss": …, "grad_norm": …, "lr": …, "tokens": …, "seconds": …}
    {"event": "eval", "step": 1, "epoch": 0.1, "metrics": {"SET/NAME": …}}
    {"event": "samples", "step": 1, "set": "SET", "samples": [{"prompt": …, "answer": …, "reference": …}]}
    """

    def record(self, event: Event) -> None:
        pass

    def saved(self, model: Saved) -> None:
        """Rotation may delete the folder once this returns."""

    def close(self, failed: bool) -> None:
        pass
