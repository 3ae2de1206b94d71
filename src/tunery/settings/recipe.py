"""Every recipe key. Each is also a flag, and its docstring is its help."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from tunery.settings.base import Function, Many, Named, Section, Text
from tunery.settings.data import Reading, Source, as_source, as_sources, by_name, lists_sources
from tunery.settings.hardware import Hardware
from tunery.settings.rl import RewardSettings
from tunery.settings.text import TextSettings

Fraction = Annotated[float, Field(ge=0, lt=1)]
MethodName = Literal["sft", "text", "mlm", "classify", "dpo", "reward", "ppo", "nlpo", "a2c", "trpo", "grpo"]
TrackerName = Literal["wandb", "clearml", "dvclive", "mlflow", "tensorboard"]
Every = PositiveInt | Literal["epoch"]


class Lora(Section):
    rank: PositiveInt = 16
    """The rank of the adapter's matrices."""
    alpha: PositiveFloat | None = None
    """The adapter is scaled by alpha / rank. Default: twice the rank."""
    targets: Many[str] | None = None
    """The names of the layers to adapt. Default: all linear layers but the output head."""
    dropout: Fraction = 0.0
    """Dropout on the adapter's input."""
    train: Many[str] = []
    """Layers to train in full beside the adapter, such as embed_tokens."""


class Save(Section):
    every: Every | None = None
    """Steps between checkpoints, or 'epoch'. The last step is always saved. Default: every ten minutes."""
    keep: PositiveInt | Literal["all"] = 2
    """How many of the latest checkpoints stay. The best one stays too."""


class Eval(Section):
    data: dict[str, Source] = {}
    """A set to evaluate on, or several, as a list or by name."""
    holdout: Fraction | None = None
    """The share of the training data to evaluate on instead. Default: up to 0.05 for text and mlm, else 0."""
    every: Every | None = None
    """Steps between evaluations, or 'epoch'. The untrained and the final model are always evaluated."""
    metrics: Many[Function] = []
    """exact_match, f1, bleu, chrf, rouge, distinct-2, valid_json, tool_call_match, or functions."""
    answer_pattern: str | None = None
    """A regular expression that picks the answer out of a text for exact_match. Default: after '####'."""
    samples: NonNegativeInt | None = None
    """How many generated answers of each set are logged. Default: 4, cut short unless a metric generates."""
    best: str | None = None
    """The metric, as SET/NAME, whose best checkpoint is kept and becomes model/."""
    goal: Literal["min", "max"] | None = None
    """Whether `best` should fall or rise. Default: losses fall and the others rise."""
    patience: PositiveInt | None = None
    """Stop after this many evaluations without a new best."""
    packing: bool = True
    """Evaluate without padding."""

    @field_validator("data", mode="before")
    @classmethod
    def _name_sets(cls, value: Any) -> Any:
        if lists_sources(value):
            value = by_name(value)
        elif not isinstance(value, dict) or "path" in value:
            value = {} if value is None else {"eval": value}
        return {name: as_source(source) for name, source in value.items()}


class Training(Section):
    """What every method needs."""

    method: MethodName | None = None
    """What kind of training. Default: chosen from the data."""
    model: Named
    """A hub id, a model's folder, or an earlier run's folder."""
    revision: str | None = None
    """The model's branch, tag or commit on the hub."""
    trust_remote_code: bool = False
    """Run the code that the model's repository ships."""
    tokenizer: Named = None
    """A tokenizer other than the model's own."""
    data: Annotated[list[Source], BeforeValidator(as_sources)]
    """A file, folder, glob, hub id or function; or a list of those, with weights."""
    out: Text | None = None
    """The run folder. Default: a new folder in runs/."""

    max_length: Annotated[int, Field(ge=2)] | None = None
    """The most tokens in a sequence. Default: the model's limit, up to 4096 (text, T5: 1024; mlm: 512)."""
    long_rows: Literal["truncate", "drop", "fail"] = "truncate"
    """What happens to a row over max_length."""
    bad_rows: Literal["fail", "skip"] = "fail"
    """What happens to a malformed row."""
    train_on: Literal["answers", "last", "all"] = "answers"
    """Which tokens of a chat are trained: every answer, the last one, or all tokens."""
    template: Text | None = None
    """A Jinja file to use as the chat template. Default: the model's own."""
    template_args: dict[str, Any] = {}
    """Arguments for the chat template, such as {enable_thinking: false}."""
    bare_prompts: bool = False
    """Under sft, join a `prompt` and a `completion` that are texts as they are, without the chat template."""
    date: str | None = None
    """The day (YYYY-MM-DD) that templates print. Default: the day on which the run began."""
    new_tokens: Many[str] = []
    """Special tokens to add to the vocabulary."""
    eos_token: str | None = None
    """The end token, added to the vocabulary if it is new. Default: the tokenizer's."""
    add_special_tokens: bool = True
    """Let the tokenizer add its tokens, such as BOS, to text that no chat template renders."""
    append_eos: bool = True
    """End each document or plain completion with the end token."""

    steps: PositiveInt | None = None
    """How many updates."""
    epochs: PositiveFloat | None = None
    """How many passes over the data, in place of steps. Default: 1."""
    batch_size: PositiveInt = 16
    """Examples in one update, over all devices."""
    shuffle: bool = True
    """Take the examples in a new order each epoch."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Decides the order of examples, new weights, dropout and sampling."""
    lr: NonNegativeFloat | None = None
    """The peak learning rate. Default: by method; for sft, 0.12 / hidden size up to 2e-4 (LoRA: 2e-4)."""
    schedule: Literal["constant", "linear", "cosine"] = "cosine"
    """How the learning rate falls after the warm-up."""
    warmup: NonNegativeFloat = 0
    """Steps over which the learning rate rises; below 1, a share of the run."""
    weight_decay: NonNegativeFloat = 0
    """AdamW's decay, which spares biases and norms."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """AdamW's two decay rates."""
    eps: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    clip: NonNegativeFloat | None = 1.0
    """The largest gradient norm; 0 turns clipping off."""
    optimizer: Literal["adamw", "adamw8bit"] = "adamw"
    """adamw8bit keeps AdamW's state in a quarter of the memory."""
    lora: Lora | None = None
    """Train a LoRA adapter. Default: all weights train."""
    quantize: Literal["4bit"] | None = None
    """4bit holds the frozen weights in 4 bits under LoRA (QLoRA)."""
    freeze: Many[str] = []
    """Weights that do not train, by name or pattern, such as wte or 'h.[0-3]'."""
    unfreeze: dict[PositiveInt, Many[str]] = {}
    """The step from which frozen weights train again, as in {100: h.3, 200: 'h.*'}."""
    from_scratch: bool = False
    """Take only the model's config and tokenizer, and start from random weights."""
    dropout: Fraction | None = None
    """Replaces every dropout rate of the model. Default: the model's own."""

    save: Save = Save()
    eval: Eval = Eval()
    max_new_tokens: PositiveInt = 256
    """The longest answer, wherever the model generates."""
    callbacks: Many[Function] = []
    """Functions called with each step; one may return 'stop', 'save' or 'evaluate'."""
    trackers: Many[TrackerName] = []
    """Where to send settings, metrics and samples."""
    log_model: Literal["end", "checkpoint"] | None = None
    """Send the final model to the trackers, or each checkpoint too."""

    @field_validator("lora", mode="before")
    @classmethod
    def _lora_switch(cls, value: Any) -> Any:
        return {} if value is True else None if value is False else value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give steps or epochs, not both")
        if self.quantize and not self.lora:
            raise ValueError("quantize freezes the weights, so it needs LoRA: add --lora.rank 16")
        if self.from_scratch and self.lora:
            raise ValueError("LoRA would freeze random weights: give from_scratch or lora, not both")
        if self.unfreeze and not self.freeze:
            raise ValueError("unfreeze needs freeze, the weights that start frozen")
        if self.eval.patience and not self.eval.best:
            raise ValueError("eval.patience needs eval.best, the metric to watch")
        if self.log_model and not self.trackers:
            raise ValueError("log_model needs a tracker: add --trackers NAME")
        return self


class Recipe(Hardware, RewardSettings, TextSettings, Reading, Training):
    """A job. Settings that are None are chosen when the run starts, and recipe.yaml records the choice."""

    @property
    def sources(self) -> list[Source]:
        return [source.with_defaults(self) for source in self.data]

    @property
    def eval_sources(self) -> dict[str, Source]:
        return {name: source.with_defaults(self) for name, source in self.eval.data.items()}
