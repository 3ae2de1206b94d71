"""Fine-tune Hugging Face language models: a recipe decides what is learned, the hardware only how fast."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tunery.core.errors import TuneryError

if TYPE_CHECKING:
    from tunery.commands.evaluate import evaluate
    from tunery.commands.export import export
    from tunery.commands.plan import plan
    from tunery.commands.predict import predict
    from tunery.commands.resume import resume
    from tunery.commands.sweep import sweep
    from tunery.commands.train import train
    from tunery.storage.folder import Run

__version__ = "0.1.0"
__all__ = ["Run", "TuneryError", "evaluate", "export", "plan", "predict", "resume", "sweep", "train"]

# Imported on first use, as torch takes seconds.
_HOMES = {"Run": "storage.folder"} | {
    name: f"commands.{name}" for name in ("plan", "train", "resume", "sweep", "evaluate", "predict", "export")
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tunery' has no attribute '{name}'")
    return getattr(import_module(f"tunery.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
