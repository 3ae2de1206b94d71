"""Leaner forward passes for common layers. They are on the fast path only, so the guard checks them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP

Forward = Callable[..., torch.Tensor]


def lean_forwards(model: nn.Module) -> dict[nn.Module, Forward]:
    """A replacement for the `forward` of each layer that has one."""
    found = {
        module: _lean_norm(module) or _lean_mlp(module) or _lean_lora(module) for module in model.modules()
    }
    return {module: forward for module, forward in found.items() if forward}


def _lean_norm(module: Any) -> Forward | None:
    """Every family has an RMSNorm class of its own, so they are recognized by what they compute."""
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not type(module).__name__.endswith("RMSNorm") or epsilon is None:
        return None
    weight = getattr(module, "weight", None)
    if weight is None or weight.ndim != 1:
        return None
    with torch.no_grad():
        states = torch.linspace(-1, 3, len(weight), device=weight.device).to(weight.dtype)[None]
        expected = type(module).forward(module, states)
        for offset in (0.0, 1.0):  # Gemma scales by 1 + weight
            found = _RmsNorm.apply(states, weight.float() + offset, epsilon)
            if found.dtype == expected.dtype and (found - expected).norm() < 0.02 * expected.norm():
                return partial(_norm, module, offset, epsilon)
    return None


def _norm(module: Any, offset: float, epsilon: float, states: torch.Tensor) -> torch.Tensor:
    weight = module.weight.float() + offset if offset else module.weight.float()
    # The same arithmetic with and without a gradient, so that a policy equals its reference to the bit.
    if torch.is_grad_enabled():
        return _RmsNorm.apply(states, weight, epsilon)
    return _normalize(states, weight, epsilon)[0]


def _normalize(
    states: torch.Tensor, weight: torch.Tensor, epsilon: float
) -> tuple[torch.Tensor, torch.Tensor]:
    wide = states.to(torch.float32, copy=True)
    inverse = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(len(weight))
    return wide.mul_(inverse.add_(epsilon).rsqrt_()).mul_(weight).to(states.dtype), inverse


class _RmsNorm(torch.autograd.Function):
    """Keeps its input alone, where the stock layer also keeps two float32 tensors of that size."""

    @staticmethod
    def forward(ctx: Any, states: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        normalized, inverse = _normalize(states, weight, epsilon)
        ctx.save_for_backward(states, weight, inverse)
        return normalized

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None, None]:
        states, weight, inverse = ctx.saved_tensors
        wide, scaled = states.float(), grad.to(torch.float32, copy=True).mul_(inverse)
        product = scaled * wide
        along = (product @ weight)[..., None] * inverse.square() / -len(weight)
        grad_states = scaled.mul_(weight).addcmul_(wide, along).to(states.dtype)
        return grad_states, product.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None, None


def _lean_mlp(module: Any) -> Forward | None:
    """Llama's gated MLP, which many families copy word for word."""
    forward, llama = getattr(type(module).forward, "__code__", None), LlamaMLP.forward.__code__
    same = forward and (forward.co_code, forward.co_names) == (llama.co_code, llama.co_names)
    return partial(_mlp, module) if same and type(module.act_fn) in (nn.SiLU, SiLUActivation) else None


def _mlp(module: Any, states: torch.Tensor) -> torch.Tensor:
    return module.down_proj(_Gate.apply(module.gate_proj(states), module.up_proj(states)))


class _Gate(torch.autograd.Function):
    """Keeps two of the three widest tensors in a block, and computes the third again."""

    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(gate, up)
        return functional.silu(gate).mul_(up)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad * up, gate), functional.silu(gate).mul_(grad)


def _lean_lora(module: Any) -> Forward | None:
    plain = type(module).__module__ == "peft.tuners.lora.layer" and type(module).__name__ == "Linear"
    return partial(_lora, module) if plain and not module.lora_variant else None


def _lora(module: Any, states: torch.Tensor) -> torch.Tensor:
    """Scales the narrow product and adds it inside the matmul: PEFT makes three passes over the wide one."""
    flat = states.flatten(0, -2)
    output = module.base_layer(flat)
    if not module.disable_adapters:
        (name,) = module.active_adapters
        narrow = module.lora_dropout[name](flat) @ module.lora_A[name].weight.T
        output = torch.addmm(output, narrow, module.lora_B[name].weight.T, alpha=module.scaling[name])
    return output.unflatten(0, states.shape[:-1])
