"""Tree attention through PyTorch's flex attention, for GPUs."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from tunery.models.attention import Rule, Scoring
from tunery.models.batch import Batch


@cache
def _kernel(function: Callable[..., Any], device: str) -> Callable[..., Any]:
    # Uncompiled, both build the whole score matrix: that is only for checking the logic on a CPU.
    if device == "cpu":
        return function
    # Rules, modes and short rows each compile anew, and past this limit torch would run them uncompiled.
    torch._dynamo.config.recompile_limit = max(64, torch._dynamo.config.recompile_limit)
    return torch.compile(function, dynamic=True)


class FlexAttention:
    def __init__(self, batch: Batch, dtype: torch.dtype, rule: Rule) -> None:
        # In depth-first order, the tokens that share a branch with a token and follow it end at `last`.
        size = batch.depths.shape[1]
        ends = np.arange(size)
        for branch in batch.branches:
            ends[branch.places] = np.maximum(ends[branch.places], branch.places[-1])
        last, depths, final = batch.tensor(ends), batch.depths[0], size - 1

        def visible(row: Any, head: Any, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
            query, key = query.clamp(max=final), key.clamp(max=final)  # tiles reach past the end
            related = torch.maximum(query, key) <= last[torch.minimum(query, key)]
            return related & rule(depths[query], depths[key])

        build = _kernel(create_block_mask, depths.device.type)
        self.mask = build(visible, None, None, size, size, device=depths.device)

    def __call__(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scoring: Scoring
    ) -> torch.Tensor:
        scale, softcap, dropout = scoring
        if dropout:
            raise NotImplementedError("flex attention has no dropout")
        capped = (lambda score, *_: softcap * torch.tanh(score / softcap)) if softcap else None
        attend: Any = (
            flex_attention if torch.compiler.is_compiling() else _kernel(flex_attention, query.device.type)
        )
        return attend(query, key, value, capped, self.mask, scale, enable_gqa=True).transpose(1, 2)
