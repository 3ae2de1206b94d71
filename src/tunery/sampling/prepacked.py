"""Linear layers whose weights are laid out for the CPU's kernels once, rather than at every token.

With the few rows of a decoding step, that rearranging takes a quarter of a matmul's time in bf16, and over
half in float32.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

_MOST_BYTES = 2**30
"""The copies take the memory that activations use during training."""
_FEWEST_WEIGHTS = 2**16
_TYPICAL_ROWS = 32


@contextmanager
def prepacked(layers: Iterable[nn.Module]) -> Iterator[None]:
    """Inside, the plain linear layers among these use copies of their weights, and give no gradient."""
    room = _MOST_BYTES
    layer: Any
    with ExitStack() as stack:
        for layer in layers:
            if _suits(layer) and layer.weight.nbytes <= room:
                weight = layer.weight.data if type(layer) is nn.Linear else layer.weight.data.T.contiguous()
                packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
                layer.forward = partial(_linear, packed, layer.bias)
                stack.callback(delattr, layer, "forward")
                room -= weight.nbytes
        yield


def prepacked_bytes(model: nn.Module) -> int:
    layers: list[Any] = list(filter(_suits, model.modules()))
    return min(_MOST_BYTES, sum(layer.weight.nbytes for layer in layers))


def _suits(layer: Any) -> bool:
    return (
        type(layer) in (nn.Linear, Conv1D)
        and "forward" not in vars(layer)
        and type(weight := layer.weight) is nn.Parameter
        and weight.is_cpu
        and weight.numel() >= _FEWEST_WEIGHTS
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and (
            weight.dtype == torch.float32
            or (weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
        )
    )


def _linear(packed: torch.Tensor, bias: torch.Tensor | None, inputs: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, packed, bias, "none", [], "")
