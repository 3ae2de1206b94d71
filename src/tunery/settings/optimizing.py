"""Settings of the steps: their examples, their rate and the weights that they change."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from tunery.settings.base import Fraction, Function, Many, Section
from tunery.settings.scopes import Adjustable, Always, InTraining, Needs, OfLearning, OfModel


class Seeded(Section):
    seed: Always[OfLearning[Annotated[int, Field(ge=0, lt=2**32)]]] = 0
    """Decides the order of examples, new weights, dropout and sampling."""


class Optimizing(Seeded):
    steps: InTraining[Adjustable[PositiveInt | None]] = None
    """How many updates."""
    epochs: InTraining[Adjustable[PositiveFloat | None]] = None
    """How many passes over the data, in place of steps. Default: 1."""
    batch_size: InTraining[OfLearning[PositiveInt]] = 16
    """Examples in one update, over all devices."""
    shuffle: InTraining[OfLearning[bool]] = True
    """Take the examples in a new order each epoch."""
    lr: InTraining[Adjustable[NonNegativeFloat | None]] = None
    """The peak learning rate. Default: by method, LoRA and the size of the model."""
    schedule: InTraining[Adjustable[Literal["constant", "linear", "cosine"] | None]] = None
    """How the learning rate falls after the warm-up. Default: cosine; for RL, constant."""
    warmup: InTraining[Adjustable[NonNegativeFloat]] = 0
    """Steps over which the learning rate rises; below 1, a share of the run."""
    weight_decay: Annotated[Adjustable[NonNegativeFloat], Needs.TRAINING | Needs.ADAMW] = 0
    """AdamW's decay, which spares biases and norms."""
    betas: InTraining[OfLearning[tuple[Fraction, Fraction]]] = (0.9, 0.999)
    """AdamW's two decay rates."""
    eps: InTraining[OfLearning[PositiveFloat]] = 1e-8
    """AdamW's epsilon."""
    clip: Annotated[Adjustable[NonNegativeFloat | None], Needs.TRAINING | Needs.ADAMW] = 1.0
    """The largest gradient norm; 0 turns clipping off."""
    optimizer: Annotated[OfLearning[Literal["adamw", "adamw8bit"]], Needs.TRAINING | Needs.ADAMW] = "adamw"
    """adamw8bit keeps AdamW's state in a quarter of the memory."""
    loss: Annotated[Adjustable[Function | None], Needs.TRAINING | Needs.METHOD] = None
    """A function from log-probabilities to a loss for each token. Default: the method's own."""
    balancing_loss: Annotated[Adjustable[NonNegativeFloat], Needs.TRAINING | Needs.ADAMW] = 0
    """The weight of the loss that spreads tokens over a model's experts, such as 0.001."""
    train_vision: Annotated[OfModel[bool], Needs.TRAINING | Needs.IMAGES] = False
    """Train the vision encoder too. Default: only the language model and the projector learn from images."""
    freeze: InTraining[OfLearning[Many[str]]] = []
    """Weights that do not train, by name or pattern, such as wte or 'h.[0-3]'."""
    unfreeze: Annotated[OfLearning[dict[PositiveInt, Many[str]]], Needs.TRAINING | Needs.STEP] = {}
    """The step from which frozen weights train again, as in {100: h.3, 200: 'h.*'}."""
