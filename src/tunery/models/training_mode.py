"""Layers that train in evaluation mode, as their training mode makes results depend on the micro-batch.

Some draw random numbers that no dropout rate stands for: Mixtral's jitter, PhiMoE's sampling of experts.
No setting is changed to stop them, as PhiMoE's `router_jitter_noise` also decides the routing at inference.
"""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import nn

from tunery.core.console import notice, warn
from tunery.core.types import Example
from tunery.models.loading.dropout import has_dropout
from tunery.models.networks.network import Network


def steady(network: Network, probe: Sequence[Example], dropout: float | None) -> None:
    """Find those layers, and say what becomes of them. While dropout is on, so is all other noise."""
    if pooling := list(filter(_pools_examples, network.model.modules())):
        network.in_eval_mode += pooling
        network.train()
        notice(f"Keeping {_kinds(pooling)} in evaluation mode, or a micro-batch's examples would mix.")
    if dropout != 0 and has_dropout(network.model, adapters=False):
        return
    # Twice, as a first pass may build layers, with random weights.
    if not (_noisy_layers(network, probe) and (noisy := _noisy_layers(network, probe))):
        return
    network.in_eval_mode += noisy
    stubborn = _noisy_layers(network.train(), probe)
    if silenced := [layer for layer in noisy if layer not in stubborn]:
        notice(f"Dropout is off, and so is the training noise of {_kinds(silenced)}.")
    if stubborn:
        network.dropout = True
        warn(
            f"Nothing turns off the random numbers in {_kinds(stubborn)}, so runs with different "
            "micro-batches agree in distribution only."
        )


def _pools_examples(layer: nn.Module) -> bool:
    """Batch norms, and NLLB-MoE's routers, whose experts are full only in batches larger than a probe."""
    limited = vars(layer).get("moe_eval_capacity_token_fraction", 0) > 0
    return limited or isinstance(layer, nn.modules.batchnorm._BatchNorm)


def _kinds(layers: Sequence[nn.Module]) -> str:
    return " and ".join(sorted({type(layer).__name__ for layer in layers}))


def _noisy_layers(network: Network, examples: Sequence[Example]) -> list[nn.Module]:
    """The layers whose own code draws random numbers. An adapter's dropout was asked for."""
    running: list[nn.Module] = []
    noisy: dict[nn.Module, None] = {}
    state = network.device.random_state()

    def note() -> None:
        nonlocal state
        before, state = state, network.device.random_state()
        if running and state != before:
            noisy[running[-1]] = None

    def enter(layer: nn.Module, *_: object) -> None:
        note()
        running.append(layer)

    def leave(*_: object) -> None:
        note()
        running.pop()

    with torch.no_grad(), ExitStack() as stack:
        for layer in network.model.modules():
            stack.enter_context(layer.register_forward_pre_hook(enter))
            stack.enter_context(layer.register_forward_hook(leave))
        network.probed(examples)
    return [layer for name, layer in network.named_modules() if layer in noisy and "lora_dropout" not in name]
