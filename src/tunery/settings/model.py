"""Settings that say which model to load, and what adapter or head it gets."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from tunery.settings.base import Fraction, Many, Named, Section
from tunery.settings.scopes import Adjustable, Always, ByMethod, InChat, Needs, OfLearning, OfModel


class ModelSource(Section):
    model: Always[OfModel[Named]]
    """A hub id, a model's folder, or an earlier run's folder."""
    revision: Annotated[OfModel[str | None], Needs.HUB_MODEL] = None
    """The model's branch, tag or commit on the hub."""
    trust_remote_code: Always[InChat[Adjustable[bool]]] = False
    """Run the code that the model's repository ships."""
    tokenizer: Always[OfModel[Named]] = None
    """A tokenizer other than the model's own."""


class Lora(Section):
    rank: PositiveInt = 16
    """The rank of the adapter's matrices."""
    alpha: PositiveFloat | None = None
    """The adapter is scaled by alpha / rank. Default: twice the rank."""
    targets: Many[str] | None = None
    """The names of the layers to adapt. Default: all linear layers and experts, but not the LM head."""
    dropout: Annotated[Fraction, Needs.TRAINING | Needs.METHOD] = 0.0
    """Dropout on the adapter's input."""
    train: Many[str] = []
    """Layers to train in full beside the adapter, such as embed_tokens."""
    dora: bool = False
    """Also learn the magnitude of each row of an adapted weight (DoRA)."""
    rslora: bool = False
    """Scale the adapter by alpha / sqrt(rank) instead (rank-stabilized LoRA)."""


TaskName = Literal["single_label", "multi_label", "regression"]


class HeadSettings(Section):
    mask_rate: ByMethod[OfLearning[Annotated[float, Field(gt=0, le=1)]]] = 0.15
    """The fraction of tokens that mlm masks."""
    task: ByMethod[OfModel[TaskName | None]] = None
    """What a classifier predicts: one label, any number of them, or a number. Default: detected."""
    labels: ByMethod[OfModel[Many[str] | None]] = None
    """A classifier's labels, in order. They also name labels that the data numbers from 0. Default: found."""

    @field_validator("labels")
    @classmethod
    def _distinct(cls, labels: list[str] | None) -> list[str] | None:
        if labels and len(set(labels)) < len(labels):
            raise ValueError("name each label once")
        return labels or None
