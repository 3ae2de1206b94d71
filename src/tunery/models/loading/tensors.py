"""The tensors in a model's files, by the names that they have there. None is read until it is indexed."""

import json
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from tunery.core.types import PreTrainedModel
from tunery.models.loading.locating import ModelRef
from tunery.storage.damage import WEIGHTS
from tunery.storage.parts import read_parts
from tunery.storage.weights import has_parts

Stored = dict[str, Any]
"""`stored[name][...]` is a tensor."""


class _Unread:
    """It is read into memory of its own. A mapped file would stay in memory for as long as it is open."""

    def __init__(self, part: Any) -> None:
        self._part, self.get_dtype, self.get_shape = part, part.get_dtype, part.get_shape

    def __getitem__(self, index: Any) -> Tensor:
        return self._part[index].clone()  # torch can free only what it has allocated


def stored_tensors(ref: ModelRef) -> Stored:
    """Empty if the weights are not in safetensors."""
    if has_parts(Path(ref.name)):
        return dict(read_parts(Path(ref.name, WEIGHTS)).tensors)
    names = ["model.safetensors"]
    if not ref.file(names[0]):
        index = ref.file("model.safetensors.index.json")
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values())) if index else []
    stored: Stored = {}
    for name in names:
        if (file := ref.file(name)) is None:
            raise FileNotFoundError(f"it lacks {name}. Download all of its files.")
        opened = safe_open(file, "pt", backend="pread")
        stored |= {key: _Unread(opened.get_slice(key)) for key in opened.keys()}  # noqa: SIM118
    return stored


def unloaded_weights(model: PreTrainedModel, stored: Stored) -> dict[str, Tensor]:
    """Published weights that `transformers` builds no layer for, such as a multi-token prediction layer.

    Servers read them, so they are saved again under their own names. The loader's report omits some.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping  # these take seconds to import
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    # A layer's own leftovers are what it now computes, such as the masks in old files of GPT-2.
    layers = dict(model.named_modules(remove_duplicate=False))
    prefix, own = model.base_model_prefix, model.state_dict()

    def belongs(name: str) -> bool:
        renamed, _ = rename_source_key(name, renamings, converters, prefix, own)
        forms = (name, renamed, f"{prefix}.{renamed}")
        return name.endswith("rotary_emb.inv_freq") or any(
            form in own or ("." in form and form.rpartition(".")[0] in layers) for form in forms
        )

    return {name: part[...] for name, part in stored.items() if not belongs(name)}
