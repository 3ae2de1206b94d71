"""DoRA without the adapted weight, which PEFT builds in every pass only to take the lengths of its rows."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def lora_variants(module: Any) -> list[str] | None:
    """Empty for plain LoRA, and None for anything but PEFT's linear layers. It does not import peft."""
    kind = f"{type(module).__module__}.{type(module).__name__}"
    if kind not in ("peft.tuners.lora.layer.Linear", "peft.tuners.lora.bnb.Linear4bit"):
        return None
    return [type(variant).__name__ for variant in module.lora_variant.values()]


def is_dora(module: nn.Module) -> bool:
    return lora_variants(module) == ["DoraLinearVariant"] and isinstance(module.base_layer, nn.Linear)


def dora(module: Any, states: Tensor) -> Tensor:
    base = module.base_layer
    output = base(states)
    if module.disable_adapters:
        return output
    (name,) = module.active_adapters
    down, up, scale = module.lora_A[name].weight, module.lora_B[name].weight, module.scaling[name]
    weight, magnitude = _weight(base).to(down.dtype), module.lora_magnitude_vector[name].weight
    # Rounded as the magnitude is, so that a new adapter changes nothing.
    ratio = magnitude.float() / _row_lengths(weight, down, up, scale).to(magnitude.dtype).float()
    if module.training and not isinstance(dropout := module.lora_dropout[name], nn.Identity):
        states = dropout(states)
        plain = functional.linear(states, weight)
    else:
        plain = output if base.bias is None else output - base.bias
    widening = (up * (scale * ratio)[:, None]).to(up.dtype)
    return output + plain * (ratio - 1).to(plain.dtype) + states @ down.T @ widening.T


def _weight(layer: nn.Linear) -> Tensor:
    if type(layer) is nn.Linear:
        return layer.weight
    from peft.utils.integrations import dequantize_module_weight

    return dequantize_module_weight(layer)


@torch.no_grad()
def _row_lengths(weight: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """Of weight + scale * up @ down, by expanding the square. The paper treats them as constants."""
    across, down, up = (weight @ down.T).float(), down.float(), scale * up.float()
    own = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32).square()
    return (own + ((2 * across + up @ (down @ down.T)) * up).sum(1)).sqrt()
