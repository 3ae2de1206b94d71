"""Which layers a new LoRA adapter reaches, which train in full or by row, and which it must leave alone."""

from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from tunery.core.errors import SettingError
from tunery.models.loading.experts import named_stacks
from tunery.settings.model import Lora

MAMBAS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")


class Trained(NamedTuple):
    adapted: list[str] | str | None
    whole: list[str]
    rows: dict[str, list[int]]
    """The tokens whose rows train, by layer."""


def check_names(model: PreTrainedModel, lora: Lora, resumed: bool) -> None:
    """Each name must find a layer, and a new adapter must be one that can be merged."""
    read = _read_directly(model)
    for target in lora.targets or []:
        # A block of layers cannot be adapted as one.
        found = {name: m for name, m in _named(model, target).items() if list(m.parameters(recurse=False))}
        if not resumed and any(getattr(m, "groups", 1) > 1 or name in read for name, m in found.items()):
            raise SettingError(
                f"lora.targets: an adapter on '{target}' could not be merged. Leave it out, "
                "or train a convolution in full with --lora.train."
            )
        if target != "all-linear" and not (found or named_stacks(model, target)):
            raise _no_such_layer(model, "targets", target)
    for target in lora.train:
        if target != "all-linear" and not _named(model, target):
            raise _no_such_layer(model, "train", target)


def trained_layers(model: PreTrainedModel, lora: Lora, tokens: list[int]) -> Trained:
    """The recipe's layers, and what it takes for the embeddings and the head to learn the new `tokens`."""
    names = {module: name for name, module in model.named_modules()}
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    tied = head is not None and head.weight is embeddings.weight
    layers = [names[layer] for layer in (embeddings, head) if layer is not None]
    whole = list(lora.train)
    by_row = [layer for layer in layers if not layer.endswith(tuple(whole))] if tokens else []
    if tied and len(by_row) == 1:  # PEFT cannot train rows of a layer whose twin trains in full
        whole.append(by_row.pop())
    rows = dict.fromkeys(by_row[:1] if tied else by_row, tokens)  # a tied head follows the embeddings
    targets = lora.targets
    if adapted := [layer for layer in rows if layer.endswith(tuple(targets or ()))]:
        # An adapter reaches every row of its layer, and PEFT does not put both on one.
        rows = {layer: tokens for layer in rows if layer not in adapted}
        targets = [*(targets or ()), *by_row[1:] * tied]
    return Trained("all-linear" if _is_everywhere(lora) else targets, whole, rows)


def excluded_layers(model: PreTrainedModel, lora: Lora, saved: dict[str, Any] | None) -> list[str]:
    # Some routers of experts are linear layers by class alone: they return the experts that they chose.
    found = [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and type(module).__name__.endswith("Router")
    ]
    found += [n for n in _read_directly(model) if not saved or n in (saved.get("exclude_modules") or ())]
    if _is_everywhere(lora) and model.config.model_type in MAMBAS:  # PEFT refuses it in these models
        found.append("out_proj")
    return found


def _is_everywhere(lora: Lora) -> bool:
    return lora.targets in (None, ["all-linear"])


def _named(model: PreTrainedModel, target: str) -> dict[str, torch.nn.Module]:
    return {name: module for name, module in model.named_modules() if f".{name}".endswith(f".{target}")}


def _read_directly(model: PreTrainedModel) -> list[str]:
    """A Mamba 1 mixer reads this layer's weight itself, past any adapter."""
    return [f"{name}.dt_proj" for name, module in model.named_modules() if hasattr(module, "x_proj")]


def _no_such_layer(model: PreTrainedModel, setting: str, target: str) -> SettingError:
    leaves = {name.rpartition(".")[2] for name, module in model.named_modules() if hasattr(module, "weight")}
    return SettingError(
        f"lora.{setting}: the model has no layer '{target}'. It has {', '.join(sorted(leaves))}."
    )
