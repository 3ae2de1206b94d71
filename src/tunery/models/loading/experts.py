"""Applying LoRA to fused experts, which are stacks of matrices in one parameter and no linear layers."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import peft
from peft.tuners.tuners_utils import _maybe_include_all_linear_layers, check_target_module_exists
from torch import nn
from transformers import PreTrainedModel

from tunery.core.console import notice, warn
from tunery.core.errors import SettingError

_NAMES = {
    "gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"),
    "up_proj": ("w3",),
    "down_proj": ("w2",),
}
"""A stack's other names: those of its matrices in checkpoints, and in other tools' recipes."""
_OLD_NAMES = {name for names in _NAMES.values() for name in names} | {*_NAMES, "gate"}
_LAYERS = ("target_modules", "target_parameters", "rank_pattern", "alpha_pattern", "exclude_modules")


def stacks(model: nn.Module) -> list[str]:
    """The parameters that hold one matrix for each expert."""
    return [
        f"{path}.{name}"
        for path, module in model.named_modules()
        if "Experts" in type(module).__name__
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.ndim == 3 and parameter.is_floating_point()
    ]


def named_stacks(model: nn.Module, target: str) -> list[str]:
    def spellings(stack: str) -> list[str]:
        layer, _, name = stack.rpartition(".")
        return [layer, *(f"{layer}.{other}" for other in (name, *_NAMES.get(name, ())))]

    return [stack for stack in stacks(model) if any(_is(name, target) for name in spellings(stack))]


@contextmanager
def reaching_experts(
    model: PreTrainedModel, config: peft.LoraConfig, saved: Mapping[str, Any] | None = None
) -> Iterator[None]:
    """The adapter that is built from `config` inside also covers the experts that its targets mean.

    A resumed run keeps the layers of its `saved` adapter config, whatever its targets would mean today.
    """
    if not stacks(model):
        yield
        return
    if saved:
        for key in _LAYERS:
            setattr(config, key, saved.get(key))
    else:
        _aim(model, config)
    layers = config.target_modules
    with allowing_dropout(model, config):
        yield
    if layers:  # PEFT shortens a long list to bare names
        config.target_modules = layers


@contextmanager
def allowing_dropout(model: PreTrainedModel, config: peft.LoraConfig) -> Iterator[None]:
    """PEFT neither builds nor loads an adapter on experts with dropout, so its layers get that afterwards."""
    rate = config.lora_dropout
    if config.target_parameters:
        config.lora_dropout = 0.0
    yield
    if rate != config.lora_dropout:
        for layer in list(model.modules()):
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                layer.lora_dropout.update({name: nn.Dropout(rate) for name in layer.lora_dropout})


def _aim(model: PreTrainedModel, config: peft.LoraConfig) -> None:
    by_default = not isinstance(config.target_modules, set | list)
    targets = [] if by_default else sorted(config.target_modules)
    chosen = stacks(model) if by_default else [s for target in targets for s in named_stacks(model, target)]
    whole = config.modules_to_save or ()
    chosen = [stack for stack in chosen if not any(f".{layer}." in f".{stack}" for layer in whole)]
    if chosen and config.use_dora:
        if not by_default:
            raise SettingError(
                f"lora.dora: PEFT has no DoRA for fused experts, and lora.targets names {chosen[0]}. "
                "Leave out lora.dora, or name only other layers."
            )
        warn("The experts get no adapter, as PEFT has no DoRA for them. Plain LoRA adapts them.")
        chosen = []
    _note_halves(chosen, targets)

    modules, routers = dict(model.named_modules()), []
    if config.target_modules:  # else PEFT knows which
        _maybe_include_all_linear_layers(config, model)
        matched = [name for name in modules if check_target_module_exists(config, name)]
        routers = [name for name in matched if _is_bare_router(modules[name])]
        apart = {*routers, *(stack.rpartition(".")[0] for stack in stacks(model))}
        config.target_modules = _shortened([name for name in matched if name not in apart], list(modules))
    parameters = [name for name, _ in model.named_parameters()]
    config.target_parameters = _shortened([*chosen, *(f"{name}.weight" for name in routers)], parameters)


def _note_halves(chosen: list[str], targets: list[str]) -> None:
    names = {target.rpartition(".")[2] for target in targets}
    half = bool(names & {"gate_proj", "w1"}) != bool(names & {"up_proj", "w3"})
    if half and "gate_up_proj" not in names and any(_is(stack, "gate_up_proj") for stack in chosen):
        notice("An expert's gate_proj and up_proj are one matrix, so LoRA adapts both.")


def _is_bare_router(module: nn.Module) -> bool:
    routes = type(module).__name__.endswith(("Router", "Gate"))
    return routes and not isinstance(module, nn.Linear) and module._parameters.get("weight") is not None


def _shortened(chosen: list[str], everything: list[str]) -> list[str]:
    """Endings that pick `chosen` out of `everything`.

    None is one of the experts' old names alone, which PEFT would rewrite as it loads, to other ranks.
    """
    others = set(everything) - set(chosen)
    taken = {ending for name in others for ending in _endings(name)} | _OLD_NAMES
    return sorted({next((end for end in _endings(name) if end not in taken), name) for name in chosen})


def _endings(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[-count:]) for count in range(1, len(parts) + 1)]


def _is(name: str, target: str) -> bool:
    return f".{name}".endswith(f".{target}")
