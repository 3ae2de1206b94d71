"""Weights that were published with a model, and for which `transformers` builds no layer.

Servers read them, such as a multi-token prediction layer for speculative decoding. They are saved again.
"""

import torch

from tunery.core.types import PreTrainedModel
from tunery.models.loading.tensors import Stored


def unloaded_weights(model: PreTrainedModel, stored: Stored) -> dict[str, torch.Tensor]:
    """Under the names that they have in the files. The loader's report omits some, and renames others."""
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
