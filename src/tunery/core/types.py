"""What passes between data, methods and the loop."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypedDict, TypeVar

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:  # it would bring in torch
    from transformers import PreTrainedModel as PreTrainedModel
    from transformers import PreTrainedTokenizerBase
else:  # for annotations: the class takes seconds to import, and `tunery inspect` builds no model
    PreTrainedModel = Any

T = TypeVar("T")
U = TypeVar("U")
R = TypeVar("R", bound="Info")
Tokenizer: TypeAlias = "PreTrainedTokenizerBase"
Ids = NDArray[np.int32]
Numbers = NDArray[np.float64]
Event = dict[str, Any]
"""One line of metrics.jsonl."""


Label = str | list[str] | dict[str, bool]
"""As the row has it: one name or number, a list of names, or a flag for each name."""


@dataclass(frozen=True, kw_only=True)
class Info:
    """What an example carries beside its tokens. Run folders hold its fields' names, as JSON."""

    columns: Mapping[str, Any] | None = None
    """The example's row, where a reward or a metric may ask for it."""
    images: Sequence[str] | None = None
    """The keys of its images, in hexadecimal."""

    def as_json(self) -> dict[str, Any]:
        known = {name: value for name, value in vars(self).items() if value is not None and value != ()}
        return dict(sorted(known.items(), key=lambda item: item[0] == "columns"))  # the longest comes last


@dataclass(frozen=True, kw_only=True)
class Answered(Info):
    """Of a chat's last answer, or a preference pair's chosen one."""

    prompt_length: int | None = None
    reference: str | None = None
    tool_calls: list[Any] | None = None
    chat: Mapping[str, Any] | None = None
    """If earlier turns call tools, what evaluation needs to ask for those calls too."""


@dataclass(frozen=True, kw_only=True)
class Prompted(Answered):
    """Of a prompt whose completions are to be sampled and rewarded."""

    prompt_length: int
    line: int
    continued: bool
    """Whether it is a text that the model continues as it is."""
    given: str | list[Any] | None = None
    """The prompt as a reward function gets it."""
    opening: Mapping[str, Any] | None = None
    """What an episode starts from: the `messages`, the row's own `tools`, and the template's `args`."""


@dataclass(frozen=True, kw_only=True)
class Rated(Answered):
    """Of an answer with a thumb up or down. A bad one is no `reference`."""

    prompt_length: int
    desirable: bool


@dataclass(frozen=True, kw_only=True)
class Labelled(Info):
    label: Label | None

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | ({"unlabelled": True} if self.label is None else {})


@dataclass(frozen=True, kw_only=True)
class TextBlock(Info):
    bytes: int
    """The UTF-8 size of the text of its trained tokens."""


@dataclass(frozen=True, kw_only=True)
class Completion(Info):
    """Of a rollout. Each sequence has a number for each sampled token, once that is known."""

    answer: str = ""
    logprobs: Sequence[float]
    reference: Sequence[float] = ()
    """The log-probabilities under the model that the run started from."""
    masked: Sequence[float] = ()
    """The same under the policy as it sampled, if only some tokens were allowed."""
    values: Sequence[float] = ()
    advantages: Sequence[float] = ()
    returns: Sequence[float] = ()


def read_info(stored: dict[str, Any]) -> Info:
    """The reverse of `as_json`, for an example of the data."""
    if stored.pop("unlabelled", False):
        stored["label"] = None
    if "desirable" in stored:
        return Rated(**stored)
    told_by = {"label": Labelled, "bytes": TextBlock, "continued": Prompted, "reference": Answered}
    return next((kind for name, kind in told_by.items() if name in stored), Info)(**stored)


@dataclass(frozen=True, eq=False)
class Tokens:
    """One sequence for the model.

    `weights[i]` is the loss weight of token `i`. A causal model predicts that token from those before it,
    so its `weights[0]` is 0. An encoder-decoder reads `context`, and `ids` opens with its start token.
    """

    ids: Ids
    weights: NDArray[np.float32]
    context: Ids | None = None
    types: Ids | None = None
    """Which text of a pair each token belongs to, for encoders that ask."""
    labels: Ids | None = None
    """For a masked model, what to predict at each position in place of the next token."""

    def __len__(self) -> int:
        return len(self.ids) + (0 if self.context is None else len(self.context))


@dataclass(frozen=True, eq=False)
class Example:
    """What `batch_size` counts: one row of data, or one block of running text.

    Most have one part. A preference pair has two, and a chat has one per answer where its template
    rewrites earlier turns.
    """

    parts: tuple[Tokens, ...]
    info: Info = field(default_factory=Info)
    source: str = ""

    def read(self, kind: type[R]) -> R:
        """Its `info`, which the method's encoder has made of this kind."""
        assert isinstance(self.info, kind)
        return self.info

    @property
    def prompt(self) -> Ids | None:
        """What a model is given to generate the last answer."""
        last, length = self.parts[-1], self.info.prompt_length if isinstance(self.info, Answered) else None
        return last.context if last.context is not None else last.ids[:length] if length else None

    @property
    def tokens(self) -> int:
        return sum(len(part) for part in self.parts)

    @property
    def weight(self) -> float:
        return float(sum(part.weights.sum(dtype=np.float64) for part in self.parts))


class Feed(Protocol):
    """Step number (from 1) to that step's examples, the same on every process.

    A feed that generates its examples may also have `metrics`, a dict that joins each step's, and `samples`,
    a list of {"prompt", "answer"} that the run logs and clears.
    """

    @property
    def steps_per_epoch(self) -> int: ...

    def examples(self, step: int) -> Sequence[Example]: ...


class Stateful(Protocol):
    """A part of a run that a checkpoint holds: tensors and plain data only, as no pickled code is loaded."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> Any: ...


class Stage(TypedDict):
    """An earlier run, as run.json keeps it. It holds no path."""

    method: str
    steps: int | None
    lora: bool
    data: list[str]
    framing: dict[str, list[Any]]
    """For each setting that framed its prompts, the different values that its sources had."""
    bare: bool | None
    """Whether its prompts were bare text; None if it had none."""


class Lineage(TypedDict):
    """The model that the first of a series of runs started from, and those runs in order."""

    origin: str
    on_hub: bool
    from_scratch: bool
    stages: list[Stage]


@dataclass(frozen=True)
class Step:
    """One finished update. `metrics` is what its line in metrics.jsonl holds."""

    number: int
    total: int
    epoch: float
    metrics: Mapping[str, float]
    evaluation: Mapping[str, float] = field(default_factory=dict)
    """The latest evaluation's results, as SET/NAME."""
    evaluated_at: int | None = None
    """The step of that evaluation."""
