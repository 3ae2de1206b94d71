"""How our attention gets into any `transformers` model.

A model builds its masks from rules on positions: causal, sliding window, chunked. We take each rule in place
of its mask and bind it to the current layout, where a position is a depth in the tree. The model hands that
object to its attention layers as their mask, and they hand it back to us.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import torch
from transformers import AttentionInterface, AttentionMaskInterface

NAME = "tunery"

Rule = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""Depths of queries and of keys, broadcast together, to whether the query may see the key."""


class Scoring(NamedTuple):
    """What a layer does to its scores, besides the mask and the softmax."""

    scale: float
    softcap: float | None
    dropout: float


class Attention(Protocol):
    def __call__(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scoring: Scoring
    ) -> torch.Tensor:
        """[rows, heads, tokens, dim] each, to [rows, tokens, heads, dim]."""
        ...


_bind: ContextVar[Callable[[Rule], Attention]] = ContextVar("bind")


@contextmanager
def attending(bind: Callable[[Rule], Attention]) -> Iterator[None]:
    """Inside, a model's forward pass attends with `bind(rule)`. It needs a 2D `attention_mask` of ones."""
    token = _bind.set(bind)
    try:
        yield
    finally:
        _bind.reset(token)


def _mask(*, mask_function: Callable[..., torch.Tensor], **_: Any) -> Attention:
    def rule(query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        zero = query.new_zeros(())
        return mask_function(zero, zero, query, key)

    return _bind.get()(rule)


def _attend(
    layer: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Attention,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    # Small enough to slip through the guard's tolerance, so they are refused by name.
    if others.get("s_aux") is not None or others.get("position_bias") is not None:
        raise NotImplementedError("its attention has sinks or a position bias")
    if getattr(layer, "attn_temperature_tuning", False):  # Llama 4, and only thousands of tokens in
        raise NotImplementedError("its attention is scaled by a token's place in the row")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return attention_mask(query, key, value, Scoring(scale, softcap, dropout)), None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _mask)
