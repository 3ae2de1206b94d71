"""A model that runs without weights, so that its saved activations can be measured quickly at any size.

Each weight is one number, spread over the weight's shape. An operator that reads one is not run: its result
is ones of the right shape. All else is real, so code that routes or branches on values still works.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
_FEWEST = 2**14
"""Smaller weights are real, as reading them costs less than not reading them."""


def fill_hollow(outline: nn.Module, dtype: torch.dtype) -> None:
    """Give a model on the meta device hollow weights, tied as they were."""
    filled: dict[Tensor, nn.Parameter] = {}
    for layer in outline.modules():
        for name, old in layer._parameters.items():
            if old is not None and old.is_meta:
                kind = dtype if old.is_floating_point() else old.dtype
                new = nn.Parameter(_ones(old.shape, kind), old.requires_grad)
                layer._parameters[name] = filled.setdefault(old, new)
        for name, buffer in layer._buffers.items():
            if buffer is not None and buffer.is_meta:  # whole numbers are places in some table
                zeros = torch.zeros(buffer.shape, dtype=buffer.dtype)
                layer._buffers[name] = _ones(buffer.shape, dtype) if buffer.is_floating_point() else zeros


def _ones(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    ones = torch.ones((), dtype=dtype).expand(shape)
    return ones if ones.numel() >= _FEWEST else ones.contiguous()


def _is_hollow(value: object) -> bool:
    return isinstance(value, Tensor) and value.numel() > 1 and not any(value.stride())


class Hollow(TorchDispatchMode):
    """Inside, hollow weights cost nothing to use. Under autograd, which so saves what it always does."""

    def __init__(self) -> None:
        super().__init__()
        self._shapes: dict[str, Any] = {}

    def __torch_dispatch__(
        self, operator: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        product = operator is aten.bmm.default  # attention's, slow where 16 bits are emulated
        if operator.is_view or not (product or any(_is_hollow(x) and x.is_floating_point() for x in args)):
            return operator(*args, **kwargs)
        if operator._schema.is_mutable:
            return kwargs.get("out", args[0])
        if not operator._schema.returns[0].type.isSubtypeOf(torch.TensorType.get()):
            return operator(*args, **kwargs)
        if operator is aten._grouped_mm.default:  # on the meta device it takes only bf16
            return args[0].new_ones(len(args[0]), args[1].shape[-1])
        key = str([operator, kwargs, *((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in args)])
        if key not in self._shapes:  # every block asks the same
            empty = tree_map_only(Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), args)
            self._shapes[key] = operator(
                *empty, **kwargs | ({"device": "meta"} if "device" in kwargs else {})
            )
        weights = [x for x in args if _is_hollow(x)]
        alone = len(weights) == sum(isinstance(x, Tensor) for x in args) and operator is not aten.index.Tensor
        pointwise = torch.Tag.pointwise in operator.tags

        def result(like: Tensor) -> Tensor:
            """What is made of weights alone, or of each number of one, is a weight."""
            hollow = alone or (pointwise and any(like.shape == weight.shape for weight in weights))
            return _ones(like.shape, like.dtype) if hollow else torch.ones(like.shape, dtype=like.dtype)

        return tree_map_only(Tensor, result, self._shapes[key])
