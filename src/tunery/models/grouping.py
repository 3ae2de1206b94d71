"""The stage that gives experts grouped matmuls, on every backend.

The guard's own comparison would not do: PEFT's forward pass keeps a second copy of all experts for the
backward pass. So one layer is compared, on its real inputs, which also routes both sides alike.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from tunery.core.types import Example
from tunery.models.guard import Guard, Objection, disagreement
from tunery.models.kernels.experts import grouped_forwards
from tunery.models.kernels.layers import Forward, install
from tunery.models.networks.network import Network


def group_experts(network: Network, guard: Guard) -> str | None:
    """Install the forward passes permanently, or return why not."""
    forwards = grouped_forwards(network.model)
    if forwards and (found := guard.verdict(partial(_objection, network, forwards, guard.probe(0)[:1]))):
        return found.reason
    for layer, forward in forwards.items():
        install(layer, forward, traced=True)
    return None


def _objection(
    network: Network, forwards: dict[nn.Module, Forward], probe: Sequence[Example]
) -> Objection | None:
    def kind(layer: nn.Module) -> object:
        return tuple((type(part), *(p.shape for p in part.parameters(False))) for part in layer.modules())

    objections: list[Objection | None] = []

    def compare(layer: nn.Module, inputs: tuple[Any, ...], options: dict[str, Any]) -> None:
        expected, found = (
            _trial(f, layer, *inputs, **options) for f in (type(layer).forward, forwards[layer])
        )
        output, gradient = (float((a - b).norm() / a.norm()) for a, b in zip(expected, found, strict=True))
        objections.append(disagreement(network, {"a layer's output": output, "a layer's gradient": gradient}))

    with torch.no_grad(), network.without_dropout(), ExitStack() as stack:
        for layer in {kind(layer): layer for layer in forwards}.values():
            stack.enter_context(layer.register_forward_pre_hook(compare, with_kwargs=True))
        network.probed(probe)
    return next(filter(None, objections), None)


@torch.enable_grad()
def _trial(
    forward: Forward, layer: nn.Module, states: Tensor, *inputs: object, **options: object
) -> tuple[Tensor, Tensor]:
    """The layer's output, and the gradient at its input and its adapters."""
    states = states.detach().requires_grad_()
    factors = [p for name, p in layer.named_parameters() if "lora_" in name and p.requires_grad]
    output = tree_leaves(forward(layer, states, *inputs, **options))[0]
    direction = output.detach() / output.detach().abs().max()  # of a size that fp16 can hold
    gradients = torch.autograd.grad(output, [states, *factors], direction)
    return output.detach().float(), torch.cat([gradient.flatten().float() for gradient in gradients])
