"""A method names its parts. Each part is made from the resolved recipe."""

import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Protocol, Self, TypeVar

import torch
from transformers import PreTrainedConfig

from tunery.core.errors import SettingError
from tunery.core.metric import Metric
from tunery.core.types import Example, Feed, Ids, Lineage, PreTrainedModel, Stateful, Tokenizer
from tunery.data.readers.base import Opened
from tunery.data.store.feed import DataFeed
from tunery.data.store.prepare import Encoder
from tunery.data.store.store import Store
from tunery.loop.executor import Executor
from tunery.loop.objective import M, Objective
from tunery.loop.update import AdamW, Update
from tunery.methods.rewards.rewards import Rewards
from tunery.models.batch import Batch
from tunery.models.loading.locating import ModelRef
from tunery.models.networks.network import N, Network
from tunery.models.networks.teacher import Teacher
from tunery.sampling.generator import Sample
from tunery.settings.methods import FAMILIES
from tunery.settings.recipe import Recipe

S = TypeVar("S", bound="ScoredObjective")
Stores = Mapping[str, Store]


@dataclass(frozen=True)
class Companion:
    """A frozen model that runs beside the one that trains, for `tunery plan` to count."""

    name: str
    ref: ModelRef | None = None
    """None for a copy of the trained model, which under LoRA shares its weights."""
    network: type[Network] | None = None
    """If it is of another kind than the trained model."""
    passes: float = 1
    """Its forward passes over each example, or over each completion of a rollout."""
    whole: bool = False
    """Whether each process holds all of it even in a sharded run."""


@dataclass(frozen=True, kw_only=True)
class Resolved:
    """A recipe with nothing left open, and all that it names found. No row is prepared, no weight loaded."""

    method: "Method"
    recipe: Recipe
    base: ModelRef | None
    """The model that training starts from; None for a live one, until the run folder has a copy."""
    config: PreTrainedConfig
    tokenizer: Tokenizer
    network: type[Network]
    rewards: Rewards | None = None
    teacher: Teacher | None = None
    """Only while a learner is assembled, for its objective and the memory plan."""
    rows: Sequence[Opened] = ()
    eval_rows: Mapping[str, Opened] = field(default_factory=dict)
    asked: Recipe | None = None
    """A new run's recipe as the user gave it."""
    lineage: Lineage | None = None
    companions: tuple[Companion, ...] = ()

    def beside(self, *companions: Companion) -> Self:
        return replace(self, companions=(*self.companions, *companions))

    def with_settings(self, **changes: object) -> Self:
        return replace(self, recipe=self.recipe.changed(**changes))

    def with_defaults(self, **values: object) -> Self:
        return self.with_settings(**{k: v for k, v in values.items() if getattr(self.recipe, k) is None})

    @property
    def balanced(self) -> bool:
        """Whether training adds the experts' balancing loss."""
        return bool(self.recipe.balancing_loss) and self.method.uses_adamw

    def keeps_columns(self, evaluation: bool) -> bool:
        """Whether a source's examples need their row's columns: any of them may be held out."""
        return evaluation or bool(self.recipe.eval.holdout)

    def load(self, ref: ModelRef, dtype: torch.dtype, **options: object) -> PreTrainedModel:
        return self.network.load(ref, self.config, dtype, bool(self.recipe.lora), **options)


class ScoredObjective(Objective[M], Protocol[M]):
    def records(self, network: M, batch: Batch) -> list[dict[str, Any]]:
        """For evaluation's metrics: plain JSON about each example."""
        ...


@dataclass(frozen=True)
class Learner:
    """A model on its device, and what it minimizes."""

    executor: Executor
    objective: ScoredObjective


@dataclass(frozen=True)
class Scores:
    """What every evaluation reports."""

    metrics: Mapping[str, Metric]
    answer_text: Callable[[Ids, Sample], str] | None = None
    """What metrics see of the answer to a prompt; None if the model does not generate."""
    temperature: float = 0.0
    shown: Callable[[Example], Example] = lambda example: example
    """An example as the model is given it."""
    answered: Callable[[Executor, Mapping[int, Example]], Iterable[Example]] = lambda _, found: found.values()
    """The examples to score, from some of a set's by index, if the model first has to answer them."""
    play: Callable[[Executor, Sequence[Example], Sequence[int]], list[dict[str, Any]]] | None = None
    """Where an answer is a whole episode: from examples and their seeds to what metrics see of each."""


class FeedPlan(Generic[S]):
    """What is known of the feed before weights load. This one gives the data as it is."""

    def __init__(self, job: Resolved, data: DataFeed) -> None:
        self.job, self.data, self.steps_per_epoch = job, data, data.steps_per_epoch

    @property
    def generates(self) -> bool:
        """Whether the model samples what it is trained on, so that no step is known ahead."""
        return bool(self.job.rewards)

    def largest(self, example: Example) -> Example:
        """The most that an example of the data can grow to in training, for the memory plan."""
        return example

    def start(self, objective: S, executor: Executor, steps: int) -> tuple[Feed, Mapping[str, Stateful]]:
        """The feed, and what checkpoints must hold for it."""
        return self.data, {}


def _adamw(job: Resolved, objective: Objective, executor: Executor, steps: int) -> Update:
    return AdamW(executor, objective, job.recipe, steps)


@dataclass(frozen=True, kw_only=True)
class Method(Generic[N, S]):
    network: Callable[[PreTrainedConfig], type[N]]
    """The kind that suits this model. It raises if none does."""
    encoder: Callable[[Resolved, Opened, bool], Encoder]
    """For one source, and whether that is evaluated on."""
    objective: Callable[[Resolved, N], S]
    """It is made before memory is planned, so it may load more, such as a reference."""
    scores: Callable[[Resolved], Scores]
    feed: Callable[[Resolved, DataFeed], FeedPlan[S]] = FeedPlan
    update: Callable[[Resolved, S, Executor, int], Update] = _adamw

    resolve: Callable[[Resolved], Resolved] = lambda job: job
    """Fills in the method's defaults, and refuses what cannot work."""
    adapt: Callable[[Resolved, Stores], Resolved] = lambda job, train: job
    """Takes from the training examples what the model and other sets depend on, such as the labels."""
    suits: Callable[[Resolved, Stores], bool] = lambda job, train: True
    """Whether every example suits what `adapt` found. If not, the rows are read again, with that known."""
    check: Callable[[Resolved, Stores], None] = lambda job, train: None
    """Before training starts or goes on: refuses, or warns of, examples that do not suit the settings."""
    configure: Callable[[Resolved, PreTrainedModel], None] = lambda job, model: None
    """Sets what the saved model must know to be used as it was trained."""

    reads: tuple[str, ...] = ()
    """Those of the keys that need a method which reads them; `key=value` if it reads only that value."""
    running_text: bool = False
    """Whether examples are cut from one text. Its end is then held out, and repeats are looked for."""
    shardable: bool = True

    @property
    def uses_adamw(self) -> bool:
        return self.update is _adamw


def find_method(name: str) -> Method:
    return importlib.import_module(f"tunery.methods.{FAMILIES[name]}.{name}").METHOD


def without_dropout(job: Resolved) -> Resolved:
    """Dropout would make two forward passes over one response disagree, and their difference is the loss."""
    recipe = job.recipe
    return job.with_settings(dropout=0.0, lora=recipe.lora and recipe.lora.changed(dropout=0.0))


def against_reference(job: Resolved) -> Resolved:
    if job.recipe.from_scratch:
        raise SettingError(
            f"from_scratch: {job.recipe.method} keeps the model close to its starting point, so it needs "
            "a trained one. Train with sft or text first, and give that run as --model."
        )
    return without_dropout(job).beside(Companion("reference"))
