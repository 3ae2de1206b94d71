"""How our attention gets into any `transformers` model.

A model builds its masks from rules on positions: causal, sliding window, chunked. We take each rule in place
of its mask and bind it to the current layout, where a position is a depth in the tree. The model hands that
object to its attention layers as their mask, and they hand it back to us.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from tunery.models.temperature import DEPTHS, tempered

NAME = "tunery"

Rule = Callable[[Tensor, Tensor], Tensor]
"""Depths of queries and of keys, broadcast together, to whether the query may see the key."""


class Scoring(NamedTuple):
    """What a layer does to its scores, besides the mask and the softmax."""

    scale: float
    softcap: float | None = None
    dropout: float = 0.0
    sinks: Tensor | None = None
    """[heads]: a score that takes part in the softmax and has no value."""

    def refuse(self, *features: str) -> None:
        """Some are too small for the guard's tolerance, so a kernel names what it lacks."""
        present = {"a soft cap": self.softcap, "dropout": self.dropout}
        for feature in features:
            if present[feature]:
                raise NotImplementedError(f"the model's attention has {feature}")

    def sunk(self, output: Tensor, totals: Tensor) -> Tensor:
        """What the sinks leave of an output [..., heads, dim] that was found without them.

        `totals` [..., heads] is the log of each softmax's denominator.
        """
        if self.sinks is None:
            return output
        return (output * torch.sigmoid(totals - self.sinks.float())[..., None]).to(output.dtype)


class Attention(Protocol):
    def __call__(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> Tensor:
        """[rows, heads, tokens, dim] each, to [rows, tokens, heads, dim]."""
        ...


Bind = Callable[[Rule], Attention]


class Window(NamedTuple):
    """How many tokens before and after itself a query sees; -1 for all."""

    before: int
    after: int


CAUSAL = Window(-1, 0)


@dataclass(frozen=True)
class Chunks:
    """The rule under which a query sees back to the start of its own stretch of `size` tokens."""

    size: int

    def __call__(self, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= query - query % self.size)


@dataclass(frozen=True, eq=False)
class _StockRule:
    function: Callable[..., Tensor]
    row: int = 0

    def __call__(self, query: Tensor, key: Tensor) -> Tensor:
        return self.function(query.new_full((), self.row), query.new_zeros(()), query, key)


def for_branch(rule: Rule, index: int) -> Rule:
    """A rule differs between branches where it lets the tokens of an image see each other."""
    return replace(rule, row=index) if isinstance(rule, _StockRule) else rule


def window_of(rule: Rule, longest: int) -> Window:
    """The rule as fused kernels take it. Far more than `longest` is tried, so all batches get the same."""
    end = max(2**16, longest)
    # A prime apart, or a rule with a period could look the same from both.
    queries, keys = np.array([[0], [end - 32749], [end]]), np.arange(end + 1)[None]
    seen = rule(torch.from_numpy(queries), torch.from_numpy(keys)).expand(3, end + 1).numpy()
    before, after = int(seen[2].sum()) - 1, int(seen[0].sum()) - 1
    if not np.array_equal(seen, (keys >= queries - before) & (keys <= queries + after)):
        raise NotImplementedError("the model's attention mask is not a window")
    return Window(*(-1 if reach == end else reach for reach in (before, after)))


def window_and_chunk(rule: Rule, longest: int) -> tuple[Window, int]:
    """For kernels that also serve chunks: their size, or 0."""
    return (CAUSAL, rule.size) if isinstance(rule, Chunks) else (window_of(rule, longest), 0)


def reach_of(rule: Rule, depths: Tensor) -> Tensor | None:
    """How many tokens before itself a query at each depth sees; None for all."""
    window, chunk = window_and_chunk(rule, 0)
    if chunk:
        return depths % chunk
    return None if window.before < 0 else torch.full_like(depths, window.before)


_bind: ContextVar[Bind] = ContextVar("bind")


@contextmanager
def attending(bind: Bind) -> Iterator[None]:
    """Inside, a model's forward pass attends with `bind(rule)`. It needs a 2D `attention_mask` of ones."""
    token = _bind.set(bind)
    try:
        yield
    finally:
        _bind.reset(token)


class _Mask:
    def __init__(self, attend: Attention) -> None:
        self.attend = attend

    def __getitem__(self, index: tuple[slice, ...]) -> "_Mask":
        """Where its layers start to share keys, Gemma 4 slices its masks, keeping all queries."""
        if not isinstance(index, tuple) or any(at not in (slice(None), slice(0, None)) for at in index):
            raise NotImplementedError("the model reads its attention mask")
        return self


def _mask(
    *,
    mask_function: Callable[..., Tensor],
    config: object = None,
    local_size: int | None = None,
    **others: Any,
) -> _Mask | None:
    if local_size == 0:  # Qwen2-MoE makes the mask of a window even where no layer has one
        return None
    # The model's rule for chunks reads each row's padding from the device, and fused kernels need their size.
    chunked = local_size and local_size == getattr(config, "attention_chunk_size", None)
    overlaid = others.get("use_vmap")
    if local_size and chunked and local_size != getattr(config, "sliding_window", None) and not overlaid:
        return _Mask(_bind.get()(Chunks(local_size)))
    return _Mask(_bind.get()(_StockRule(mask_function)))


def _attend(
    layer: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Mask,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    # Small enough to slip through the guard's tolerance, so it is refused by name.
    if others.get("position_bias") is not None:
        raise NotImplementedError("the model's attention has a position bias")
    query = tempered(layer, query, others.get(DEPTHS))
    scoring = Scoring(
        query.shape[-1] ** -0.5 if scaling is None else scaling, softcap, dropout, others.get("s_aux")
    )
    return attention_mask.attend(layer, query.to(value.dtype), key.to(value.dtype), value, scoring), None


def register() -> None:
    """Not as this file is imported, since it imports all of `transformers`' code for models."""
    transformers.AttentionInterface.register(NAME, _attend)
    transformers.AttentionMaskInterface.register(NAME, _mask)
