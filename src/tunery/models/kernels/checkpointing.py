"""Gradient checkpointing: a block keeps only its input, on the device or offloaded to the host."""

from collections.abc import Callable
from contextlib import nullcontext
from contextvars import copy_context
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint


def checkpointed(offload: bool, block: Callable[..., Any], *inputs: object) -> Any:
    with torch.autograd.graph.saved_tensors_hooks(_to_host, _back) if offload else nullcontext():
        # The second run needs the first one's context, where layers that carry state find their tree.
        return checkpoint(partial(copy_context().run, block), *inputs, use_reentrant=False)


def _to_host(tensor: Tensor) -> tuple[Tensor, torch.device]:
    """Both copies join the device's queue, so they keep their order without a wait."""
    return tensor.detach().to("cpu", non_blocking=True, copy=True), tensor.device


def _back(kept: tuple[Tensor, torch.device]) -> Tensor:
    return kept[0].to(kept[1], non_blocking=True)
