"""A recipe joins the sections, so it can be handed to a part that asks for one.

Each key is also a flag, and its docstring is its help.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import PositiveInt, field_validator, model_validator

from tunery.settings.base import Fraction, Function, Many, Section, Text
from tunery.settings.data import Data, Reading, Source
from tunery.settings.distill import Distillation
from tunery.settings.evaluating import Evaluating, Every, Generating
from tunery.settings.hardware import Hardware
from tunery.settings.methods import MethodName
from tunery.settings.model import HeadSettings, Lora, ModelSource
from tunery.settings.optimizing import Optimizing
from tunery.settings.rl import EpisodeSettings, RewardSettings
from tunery.settings.scopes import (
    Adjustable,
    Always,
    InTraining,
    Needs,
    OfLearning,
    OfModel,
    Scope,
    fields,
    keys,
)
from tunery.settings.tokenizing import Tokenizing

TrackerName = Literal["wandb", "clearml", "dvclive", "mlflow", "tensorboard"]


class Tracking(Section):
    trackers: InTraining[Adjustable[Many[TrackerName]]] = []
    """Where to send settings, metrics and samples."""
    log_model: InTraining[Adjustable[Literal["end", "checkpoint"] | None]] = None
    """Send the final model to the trackers, or each checkpoint too."""


class Save(Section):
    every: Every | None = None
    """Steps between checkpoints, or 'epoch'. The last step is always saved. Default: every ten minutes."""
    keep: PositiveInt | Literal["all"] = 2
    """How many of the latest checkpoints to keep. The best one is also kept."""


class Destination(Section):
    out: InTraining[OfLearning[Text | None]] = None
    """The run folder. Default: a new folder in runs/."""
    resume: InTraining[Adjustable[bool]] = False
    """If `out` already holds a run, resume it, so that one command serves every restart."""
    overwrite: InTraining[Adjustable[bool]] = False
    """If `out` already holds a run, replace it. It is deleted once the new run has its model."""

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if self.out == "":  # a shell variable that was not set
            raise ValueError("out is empty: give a folder, or leave it out")
        if self.resume and self.overwrite:
            raise ValueError("resume continues a run and overwrite replaces it: give one, not both")
        if self.resume and self.out is None:
            raise ValueError("resume needs out, the folder to start or resume")
        return self


class Training(Distillation, Destination, Data, ModelSource):
    method: Always[OfModel[MethodName | None]] = None
    """The training method. Default: chosen from the data."""

    lora: Always[OfModel[Lora | None]] = None
    """Train a LoRA adapter. Default: full fine-tuning."""
    quantize: Always[OfLearning[Literal["4bit"] | None]] = None
    """4bit quantizes the frozen weights under LoRA (QLoRA)."""
    from_scratch: Always[OfModel[bool]] = False
    """Take only the model's config and tokenizer, and start from random weights."""
    dropout: Annotated[OfLearning[Fraction | None], Needs.TRAINING | Needs.METHOD | Needs.DROPOUT] = None
    """Replaces every dropout rate of the model. Default: the model's own."""

    save: InTraining[Adjustable[Save]] = Save()
    callbacks: InTraining[Adjustable[Many[Function]]] = []
    """Functions called with each step; one may return 'stop', 'save' or 'evaluate'."""

    @field_validator("lora", mode="before")
    @classmethod
    def _lora_switch(cls, value: object) -> Any:
        return {} if value is True else None if value is False else value


class Recipe(
    Hardware, RewardSettings, HeadSettings, Reading, Tracking, Evaluating, Optimizing, Tokenizing, Training
):
    """A job. Settings that are None are chosen when the run starts, and recipe.yaml records the choice."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give steps or epochs, not both")
        if self.quantize and not self.lora:
            raise ValueError("quantize freezes the weights, so it needs LoRA: add --lora.rank 16")
        if self.from_scratch and self.lora:
            raise ValueError("LoRA would freeze random weights: give from_scratch or lora, not both")
        if self.teacher and not self.method and (self.has_episodes or self.rewards):
            raise ValueError(
                "a teacher means distill, which takes no tools, environment or rewards: leave out one side, "
                "or distill first and train that run with them"
            )
        if self.unfreeze and not self.freeze:
            raise ValueError("unfreeze needs freeze, the weights that start frozen")
        if self.eval.patience and not self.eval.best:
            raise ValueError("eval.patience needs eval.best, the metric to watch")
        if self.log_model and not self.trackers:
            raise ValueError("log_model needs a tracker: add --trackers NAME")
        return self

    @property
    def sources(self) -> list[Source]:
        return [source.with_defaults(self) for source in self.data]

    @property
    def eval_sources(self) -> dict[str, Source]:
        return {name: source.with_defaults(self) for name, source in self.eval.data.items()}


FIELDS = dict(fields(Recipe))
"""Every recipe key, dotted inside sections."""


def recipe_keys(scope: Scope | Needs) -> list[str]:
    return keys(Recipe, scope)


class Chatting(Hardware, EpisodeSettings, Reading, Generating, Tokenizing, ModelSource):
    """What `tunery chat` needs of a recipe."""
