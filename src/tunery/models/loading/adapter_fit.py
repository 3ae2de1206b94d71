"""Fitting an adapter to the model as it is loaded here: the names of its layers, and its vocabulary."""

import re
from collections import defaultdict
from typing import TYPE_CHECKING

import torch
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from transformers import PreTrainedModel

from tunery.models.loading.adapter_files import Tensors
from tunery.models.loading.vocabulary import grow_vocabulary

if TYPE_CHECKING:
    from peft import PeftConfig

PREFIX = "base_model.model."
_WRAPPERS = ("base_model", "model", "language_model", "text_model", "vision_model")
"""The parts of a layer's name that depend on which class holds it, and on the version of `transformers`."""
_IN_MEMORY = re.compile(r"\.(default|modules_to_save)(?=\.|$)")
"""Parts of a parameter's name that do not belong in a file. PEFT itself leaves some in a second copy."""


class Names:
    """Finds a model's layers by the names that they have in another class of the same architecture."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._wrappers = {*_WRAPPERS, model.base_model_prefix, "default"}  # the last is an adapter's name
        self._layers: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for name, _ in model.named_modules(remove_duplicate=False):
            if name and name.rpartition(".")[2] not in self._wrappers:
                self._layers[self._bare(name.split("."))].append(name)

    def _bare(self, parts: list[str]) -> tuple[str, ...]:
        return tuple(part for part in parts if part not in self._wrappers)

    def layer(self, name: str) -> tuple[str, str]:
        """The innermost layer in `name`: as it is called there, and in the model. Empty if there is none."""
        parts = name.split(".")
        for end in range(len(parts), 0, -1):
            found = self._layers.get(self._bare(parts[:end]), [])
            if found and parts[end - 1] not in self._wrappers:
                theirs = ".".join(parts[:end])
                return theirs, found[0] if len(found) == 1 else theirs
        return "", ""

    def translate(self, name: str) -> str:
        theirs, ours = self.layer(name)
        return ours + name.removeprefix(theirs)

    def keys(self, weights: Tensors) -> dict[str, str]:
        """The key that PEFT expects for each of `weights`."""
        found = {}
        for key in weights:
            name = key.removeprefix(PREFIX)
            found[key] = PREFIX + _IN_MEMORY.sub("", self.translate(name)) if self.layer(name)[0] else key
        return found


def retarget(config: "PeftConfig", weights: Tensors, names: Names) -> None:
    """Make `config` mean the layers that it meant, where they have other names here."""
    layers = dict(names.layer(key.removeprefix(PREFIX)) for key in weights)
    if all(theirs == ours for theirs, ours in layers.items()):
        return
    # In full, as a short name such as q_proj may also match a vision encoder that the adapter never saw.
    every = config.target_modules == "all-linear"
    layers = {old: new for old, new in layers.items() if every or check_target_module_exists(config, old)}
    config.target_modules = set(layers.values())
    for key in ("exclude_modules", "layers_to_transform", "layers_pattern"):
        if hasattr(config, key):
            setattr(config, key, None)
    for key in ("rank_pattern", "alpha_pattern"):
        if pattern := getattr(config, key, None):
            matched = {new: get_pattern_key(pattern, old) for old, new in layers.items()}
            rest = {at: value for at, value in pattern.items() if at not in matched.values()}
            setattr(config, key, {new: pattern[at] for new, at in matched.items() if at in pattern} | rest)
    for key in ("modules_to_save", "target_parameters", "trainable_token_indices"):
        given = getattr(config, key, None)
        if isinstance(given, dict):
            setattr(config, key, {names.translate(name): value for name, value in given.items()})
        elif given and key != "trainable_token_indices":
            setattr(config, key, [names.translate(name) if "." in name else name for name in given])


def fit_tables(model: PreTrainedModel, weights: Tensors) -> None:
    """Give the embeddings and the head the rows that the adapter had, and untie them if it did."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    sizes, saved = set(), []
    for name, layer in model.named_modules():
        for key, value in weights.items() if layer is embeddings or layer is head else ():
            part = key.removeprefix(f"{PREFIX}{name}.")
            if re.fullmatch(r"(token_adapter\.)?(base_layer\.)?weight", part):
                sizes.add(len(value))
                saved.append(value)
            elif part in ("lora_B.weight", "lora_embedding_A"):
                sizes.add(value.shape[part == "lora_embedding_A"])
    known = len(embeddings.weight)
    size = sizes.pop() if len(sizes) == 1 else known
    if size > known:
        grow_vocabulary(model, size)
    elif size < known:
        model.resize_token_embeddings(size)
    if len(saved) == 2 and not torch.equal(*saved):
        head = model.get_output_embeddings()
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
