"""Rotary embeddings that depend on a sequence's length: LongRoPE and dynamic NTK scaling.

`transformers` takes the longest position in a batch for the length of all its sequences. Here the model's own
rotary layer runs once for each scale in the batch, and each token gets the angles of its own sequence.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from transformers import PreTrainedConfig

from tunery.core.types import PreTrainedModel
from tunery.models.batch import Batch

_ORIGINAL = "original_max_position_embeddings"


class Rope:
    """Most models have no such layer, and then all of this does nothing."""

    def __init__(self, model: PreTrainedModel, blocks: Sequence[nn.Module]) -> None:
        rotary = [m for m in model.modules() if hasattr(m, "rope_type") and hasattr(m, "config")]
        found = {layer: limits for layer in rotary if (limits := _limits(layer.config))}
        limits = _limits(model.config.get_text_config()).union(*found.values())
        # A block may be compiled, or run again in the backward pass, out of a hook's reach.
        hidden = model.config.is_encoder_decoder or any(m in found for b in blocks for m in b.modules())
        self.layers = [] if hidden else list(found)
        """Empty, with a `limit`, for a model that rescales where we cannot get at it."""
        self.limit = min((length for length, _ in limits), default=0)
        """The longest sequence that is not rescaled; 0 if none ever is."""
        self._one_step = limits == {(self.limit, False)}

    def scale(self, length: int) -> int:
        """0 for a sequence that is not rescaled, or else the shortest length that is rescaled as it is."""
        if not self.layers or length <= self.limit:
            return 0
        return self.limit + 1 if self._one_step else length

    @contextmanager
    def by_sequence(self, batch: Batch) -> Iterator[None]:
        """Inside, each of the batch's sequences is scaled as it would be alone."""
        with ExitStack() as stack:
            # Padding has positions too, and may reach beyond the limit.
            if self.layers and (any(batch.scales) or not batch.layout):
                scales = [np.full(len(x), s) for x, s in zip(batch.inputs, batch.scales, strict=True)]
                of_token = batch.packed(scales) if batch.layout else batch.padded(scales, -1)
                hook = partial(_rotate, of_token, sorted(set(batch.scales)))
                for layer in self.layers:
                    stack.enter_context(layer.register_forward_hook(hook, with_kwargs=True))
            yield


def _limits(config: PreTrainedConfig) -> set[tuple[int, bool]]:
    """The lengths beyond which angles are rescaled, each with whether that then happens gradually."""
    parameters = vars(config).get("rope_parameters") or {}
    limits = set()
    for rope in (parameters, *(value for value in parameters.values() if isinstance(value, dict))):
        kind = rope.get("rope_type") or rope.get("type") or "default"
        if "dynamic" in kind:
            limits.add((getattr(config, "max_position_embeddings", None), True))
        if kind == "longrope" or (kind != "default" and "long_mscale" in rope):  # PhiMoE
            limits.add((rope.get(_ORIGINAL) or getattr(config, _ORIGINAL, None), False))
    return {(length, gradual) for length, gradual in limits if length}


def _rotate(of_token: Tensor, scales: list[int], layer: Any, args: Any, kwargs: Any, _: object) -> Any:
    call = signature(layer.forward).bind(*args, **kwargs)
    positions = call.arguments["position_ids"]

    def angles(positions: Tensor) -> Any:
        call.arguments["position_ids"] = positions
        return layer.forward(*call.args, **call.kwargs)

    merged = None
    forget = partial(angles, positions[..., :1] * 0)  # dynamic scaling keeps the longest that it has seen
    for scale in scales:
        forget()
        own = of_token == scale
        chosen = positions * own
        # One more position tells the layer the length.
        found = angles(torch.cat([chosen, torch.full_like(chosen[..., :1], max(scale - 1, 0))], -1))
        found = tree_map(lambda x: x[..., :-1, :].clone(memory_format=torch.contiguous_format), found)
        merged = found if merged is None else tree_map(partial(torch.where, own[..., None]), found, merged)
    forget()
    return merged
