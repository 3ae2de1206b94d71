"""4-bit layers that FSDP can shard. bitsandbytes keeps their scales on the weight, which FSDP replaces."""

import copy
from typing import Any

import torch
from bitsandbytes.nn import Linear4bit, Params4bit
from torch import nn


class _Shardable4bit(Linear4bit):
    """Its weights and their scales are parameters of plain bytes, which FSDP gathers and never casts."""

    _save_to_state_dict = nn.Module._save_to_state_dict

    @property
    def weight(self) -> Params4bit:
        state: Any = copy.copy(self.quant_state)
        state.absmax = self.scales.view(self.scale_type)
        return Params4bit(self.packed, quant_state=state, bnb_quantized=True)

    def __setattr__(self, name: str, value: object) -> None:
        if name != "weight":  # PEFT puts the same one back when it has dequantized it
            super().__setattr__(name, value)


def make_shardable(module: nn.Module) -> None:
    layer: Any
    for layer in module.modules():
        if type(layer) is Linear4bit:
            weight = layer._parameters.pop("weight")
            state: Any = copy.copy(weight.quant_state)  # a snapshot may share the weight
            layer.packed = nn.Parameter(weight.data, requires_grad=False)
            layer.scales = nn.Parameter(state.absmax.view(torch.uint8), requires_grad=False)
            layer.scale_type, state.absmax = state.absmax.dtype, None
            layer.quant_state, layer.__class__ = state, _Shardable4bit
