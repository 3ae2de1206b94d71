"""Leaner forward passes for common layers. They are on the fast path only, so the guard checks them."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tunery.core.types import PreTrainedModel
from tunery.models.kernels.dora import dora, is_dora, lora_variants
from tunery.models.kernels.known import GATED_NORMS, MLPS, NORMS, stock_name

Forward = Callable[..., Tensor]
"""It takes the layer first, as a method does."""


def install(module: nn.Module, forward: Forward, traced: bool) -> Callable[[], object]:
    """Give `module` this forward pass, and return what takes it away again."""
    vars(module).pop("forward", None)
    if not traced:
        vars(module)["forward"] = partial(forward, module)
        return partial(_uninstall, module)
    # The compiler tells the forward passes of instances apart, and would compile each block by itself.
    before: type = type(module)
    module.__class__ = _subclass(before, forward)
    return partial(setattr, module, "__class__", before)


def _uninstall(module: nn.Module) -> None:
    vars(module).pop("forward", None)


@cache
def _subclass(kind: type, function: Forward) -> type:
    def forward(self: nn.Module, *inputs: object, **options: object) -> Tensor:
        return function(self, *inputs, **options)

    return type(kind.__name__, (kind,), {"forward": forward, "__module__": kind.__module__})


def lean_forwards(model: nn.Module, compiled: bool) -> dict[nn.Module, Forward]:
    """A replacement for the `forward` of each layer that has one. A compiler fuses norms and MLPs itself."""
    if compiled:
        found = {module: _lean_lora(module) for module in model.modules()}
    else:
        found = {m: _lean_norm(m) or _lean_mlp(m) or _lean_lora(m) for m in model.modules()}
    return {module: forward for module, forward in found.items() if forward}


def wide_forwards(
    body: PreTrainedModel, blocks: list[nn.Module], dtype: torch.dtype, others: dict[nn.Module, Forward]
) -> dict[nn.Module, Forward]:
    """Replacements, built on `others`, that keep the residual stream and the rotary angles in float32.

    The embeddings are widened, and the norms through which layers read the stream narrow it again.
    """
    if not blocks or not all(_is_norm(getattr(block, "input_layernorm", None)) for block in blocks):
        return {}
    owners = [m for m in body.modules() if any(blocks[0] in child.children() for child in m.children())]
    types = {norm: dtype for owner in (*owners, *blocks) for norm in owner.children() if _is_norm(norm)}
    types[body.get_input_embeddings()] = torch.float32
    return {m: _casting(others.get(m) or type(m).forward, kind) for m, kind in types.items()}


def _is_norm(module: object) -> bool:
    return type(module).__name__.endswith("RMSNorm")


@cache
def _casting(forward: Forward, dtype: torch.dtype) -> Forward:
    return lambda *inputs: forward(*inputs).to(dtype)


def _lean_norm(module: nn.Module) -> Forward | None:
    if stock_name(module) in GATED_NORMS and getattr(module, "activation", "silu") == "silu":
        return _gated_norm
    if stock_name(module) not in NORMS or not hasattr(module, "weight"):
        return None
    epsilon = vars(module)["eps" if "eps" in vars(module) else "variance_epsilon"]
    return partial(_norm, NORMS[stock_name(module)], epsilon)


def _norm(offset: float, epsilon: float, module: Any, states: Tensor) -> Tensor:
    weight = module.weight.float() + offset if offset else module.weight.float()
    # The same arithmetic with and without a gradient, so that a policy equals its reference to the bit.
    if torch.is_grad_enabled():
        return _RmsNorm.apply(states, weight, epsilon)
    return _normalize(states, weight, epsilon)[0]


def _gated_norm(module: Any, states: Tensor, gate: Tensor) -> Tensor:
    return _Gate.apply(gate, _norm(0.0, module.variance_epsilon, module, states))


def _normalize(states: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    wide = states.to(torch.float32, copy=True)
    inverse = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(len(weight))
    return wide.mul_(inverse.add_(epsilon).rsqrt_()).mul_(weight).to(states.dtype), inverse


class _RmsNorm(torch.autograd.Function):
    """Keeps its input alone, where the standard layer also keeps two float32 tensors of that size."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        normalized, inverse = _normalize(states, weight, epsilon)
        ctx.save_for_backward(states, weight, inverse)
        return normalized

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        states, weight, inverse = ctx.saved_tensors
        wide, scaled = states.float(), grad.to(torch.float32, copy=True).mul_(inverse)
        product = scaled * wide
        along = (product @ weight)[..., None] * inverse.square() / -len(weight)
        grad_states = scaled.mul_(weight).addcmul_(wide, along).to(states.dtype)
        return grad_states, product.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None, None


def _lean_mlp(module: nn.Module) -> Forward | None:
    from transformers.activations import SiLUActivation  # it takes a second to import

    return _mlp if stock_name(module) in MLPS and type(module.act_fn) in (nn.SiLU, SiLUActivation) else None


def _mlp(module: Any, states: Tensor) -> Tensor:
    return module.down_proj(_Gate.apply(module.gate_proj(states), module.up_proj(states)))


class _Gate(torch.autograd.Function):
    """Keeps two of the three widest tensors in a block, and computes the third again."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return functional.silu(gate).mul_(up)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad * up, gate), functional.silu(gate).mul_(grad)


def _lean_lora(module: nn.Module) -> Forward | None:
    return _lora if is_plain_lora(module) else dora if is_dora(module) else None


def is_plain_lora(module: nn.Module) -> bool:
    return lora_variants(module) == []


def _lora(module: Any, states: Tensor) -> Tensor:
    """Scales the narrow product and adds it inside the matmul: PEFT makes three passes over the wide one."""
    # Compiled, sums are fused into what reads them. Sums of matrices would become addmm, with a copy each.
    fused = torch.compiler.is_compiling()
    inputs = states if fused else states.flatten(0, -2)
    output = module.base_layer(inputs)
    if not module.disable_adapters:
        (name,) = module.active_adapters
        narrow = module.lora_dropout[name](inputs) @ module.lora_A[name].weight.T
        narrow, widening = narrow * module.scaling[name], module.lora_B[name].weight.T
        output = output + narrow @ widening if fused else output.addmm(narrow, widening)
    return output.view(*states.shape[:-1], output.shape[-1])
