"""A multimodal model's image and audio layers, and which of them train."""

import re
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

from torch import nn

from tunery.core.console import warn

if TYPE_CHECKING:
    from peft import LoraConfig

_PROJECTOR = re.compile(
    r"\.(multi_modal_projector|connector|embed_vision|merger|deepstack_merger_list\.\d+)$"
)


class Sight(Enum):
    """The image layers that train."""

    NONE = auto()
    PROJECTOR = auto()
    TOWER = auto()
    """And the projector."""


def other_senses(model: nn.Module) -> dict[str, nn.Module]:
    return {
        f"{path}.{name}".lstrip("."): layer
        for path, body in model.named_modules()
        if {"language_model", "text_model"} & dict(body.named_children()).keys()
        for name, layer in body.named_children()
        if re.search("vision|visual|audio|multi_modal|connector", name)
    }


def sense_layers(model: nn.Module) -> set[nn.Module]:
    return {layer for sense in other_senses(model).values() for layer in sense.modules()}


def projectors(model: nn.Module) -> dict[str, nn.Module]:
    """The layers that turn the vision encoder's output into embeddings. Qwen's lie inside the encoder."""
    return {
        name: layer
        for path, sense in other_senses(model).items()
        for name, layer in sense.named_modules(prefix=path)
        if _PROJECTOR.search(f".{name}") and "audio" not in path
    }


def resting(model: nn.Module, sight: Sight) -> dict[str, nn.Module]:
    """The largest layers that hold nothing which trains."""
    senses = other_senses(model)
    if sight is Sight.TOWER:
        return {name: layer for name, layer in senses.items() if "audio" in name}
    trained = set(projectors(model).values()) if sight is Sight.PROJECTOR else set()
    found = {}
    while senses:
        name, layer = senses.popitem()
        if trained.isdisjoint(layer.modules()):
            found[name] = layer
        elif layer not in trained:
            senses |= {f"{name}.{own}": child for own, child in layer.named_children()}
    return dict(reversed(found.items()))


def spare_other_senses(
    model: nn.Module, config: "LoraConfig", saved: dict[str, Any] | None, sight: Sight
) -> None:
    """Keep an adapter's `config` off the frozen layers, unless it resumes from a `saved` one.

    They are often named as the language model's, and Gemma 4's cannot take an adapter.
    """
    if saved and other_senses(model):
        config.exclude_modules, config.modules_to_save = (
            saved.get(key) for key in ("exclude_modules", "modules_to_save")
        )
        return
    _warn_of_idle_names(model, config, sight)
    if senses := [rf"{re.escape(name)}(\..*)?" for name in resting(model, sight)]:
        others = [rf"(.*\.)?{re.escape(name)}" for name in sorted(config.exclude_modules or ())]
        config.exclude_modules = "|".join([*senses, *others])
    if sight is not Sight.NONE and config.target_modules == "all-linear":
        for name, layer in projectors(model).items():  # Gemma 3's is a bare matrix, so it trains in full
            if not any(isinstance(part, nn.Linear) for part in layer.modules()):
                config.modules_to_save = [*(config.modules_to_save or ()), name]


def _warn_of_idle_names(model: nn.Module, config: "LoraConfig", sight: Sight) -> None:
    idle = {part for layer in resting(model, sight).values() for part in layer.modules()}
    for setting, names in (("targets", config.target_modules), ("train", config.modules_to_save)):
        for wanted in sorted(names) if idle and names and not isinstance(names, str) else ():
            found = {layer for name, layer in model.named_modules() if f".{name}".endswith(f".{wanted}")}
            if found and found <= idle:
                warn(
                    f"lora.{setting}: '{wanted}' does nothing, as it names only image or audio layers that "
                    "are frozen. To train the vision encoder, give rows with images and --train-vision."
                )
