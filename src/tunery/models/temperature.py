"""Llama 4's attention temperature: layers without rotary embeddings sharpen the queries of late tokens.

`transformers` counts a token's place in the row. Without padding that is switched off, and our attention
scales each query by its depth. It starts thousands of tokens in, where the guard would never see it.
"""

from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

DEPTHS = "token_depths"
"""An argument that a block does not know, and so hands on to its attention function."""


def _has_temperature(layer: Any) -> bool:
    return (
        hasattr(layer, "attn_temperature_tuning")
        and layer.config.attn_temperature_tuning
        and not layer.use_rope
    )


class Temperature:
    """Most models have no such layer, and then this does nothing."""

    def __init__(self, blocks: list[nn.Module]) -> None:
        self._layers = [(block, m) for block in blocks for m in block.modules() if _has_temperature(m)]
        self._hooks: list[RemovableHandle] = []

    def by_depth(self, on: bool) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        for block, layer in self._layers:
            vars(layer)["attn_temperature_tuning"] = not on
            if on:
                self._hooks.append(block.register_forward_pre_hook(_hand_on_depths, with_kwargs=True))


def _hand_on_depths(block: nn.Module, arguments: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return arguments, {**options, DEPTHS: options["position_ids"]}


def tempered(layer: Any, query: Tensor, depths: Tensor | None) -> Tensor:
    """`query` is [rows, heads, tokens, dim], and `depths` [rows, tokens]."""
    if not _has_temperature(layer):
        return query
    if depths is None:
        raise NotImplementedError("the model's attention is scaled by a token's place in the row")
    steps = (depths + 1) // layer.floor_scale
    return query * (1 + layer.attn_scale * steps.float().log1p())[:, None, :, None]
