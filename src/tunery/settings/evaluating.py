"""Settings for evaluating and generating."""

from typing import Annotated, Any, Literal

from pydantic import NonNegativeInt, PositiveInt, field_validator

from tunery.settings.base import Fraction, Function, Many, Section
from tunery.settings.data import Source, as_source, by_name, lists_sources
from tunery.settings.optimizing import Seeded
from tunery.settings.scopes import Adjustable, Always, ByMethod, InChat, InEval, InTraining, Needs, OfLearning

Every = PositiveInt | Literal["epoch"]


class Eval(Section):
    data: Always[Adjustable[dict[str, Source]]] = {}
    """A validation set, or several, as a list or by name."""
    holdout: InTraining[OfLearning[Fraction | None]] = None
    """The fraction of the data held out for evaluation. Default: up to 0.05 for text and mlm, else 0."""
    holdout_seed: InTraining[OfLearning[NonNegativeInt | None]] = None
    """Decides which rows are held out, so that runs with different seeds can share them. Default: seed."""
    every: Annotated[Adjustable[Every | None], Needs.TRAINING | Needs.EVALUATION] = None
    """Steps between evaluations, or 'epoch'. The untrained and the final model are always evaluated."""
    metrics: InEval[Adjustable[Many[Function]]] = []
    """exact_match, f1, bleu, chrf, rouge, distinct-2, valid_json, tool_call_match, or functions."""
    answer_pattern: Annotated[OfLearning[str | None], Needs.EXACT_MATCH] = None
    """A regular expression that picks the answer out of a text for exact_match. Default: after '####'."""
    samples: Annotated[
        Adjustable[NonNegativeInt | None], Needs.TRAINING | Needs.METHOD | Needs.EVALUATION | Needs.PROMPTS
    ] = None
    """How many completions of each set are logged. Default: 4, truncated unless a metric generates."""
    best: InTraining[Adjustable[str | None]] = None
    """The metric, as SET/NAME, whose best checkpoint is kept and becomes model/."""
    goal: Annotated[Adjustable[Literal["min", "max"] | None], Needs.TRAINING | Needs.BEST] = None
    """Whether `best` should fall or rise. Default: losses fall and the others rise."""
    patience: Annotated[Adjustable[PositiveInt | None], Needs.TRAINING | Needs.INTERVAL] = None
    """Stop after this many evaluations without a new best."""
    packing: InEval[Adjustable[bool]] = True
    """Evaluate without padding."""

    @field_validator("data", mode="before")
    @classmethod
    def _name_sets(cls, value: object) -> Any:
        if lists_sources(value):
            value = by_name(value)
        elif not isinstance(value, dict) or "path" in value:
            value = {} if value is None else {"eval": value}
        return {name: as_source(source) for name, source in value.items()}


class Generating(Seeded):
    max_new_tokens: ByMethod[InChat[Adjustable[PositiveInt]]] = 256
    """The most tokens in a completion, wherever the model generates."""


class Evaluating(Generating):
    eval: Eval = Eval()
