"""Reading a PEFT adapter that any tool may have written. What cannot be applied in full is refused."""

import json
import pickle
import re
from dataclasses import fields
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from tunery.core.errors import ModelError
from tunery.models.loading.locating import ModelRef, explained
from tunery.storage.models import ADAPTER_CONFIG

WEIGHTS = "adapter_model.safetensors"
Tensors = dict[str, torch.Tensor]

_NO_MERGE = ("ADAPTION_PROMPT", "POLY", "SHADOW", "XLORA")
"""With those that learn a prompt, the types that change more than weights."""
_REFUSED = ("alora_invocation_tokens", "arrow_config", "layer_replication", "megatron_config")
_CHANGED_BASE = re.compile("pissa_niter|corda|astra|lora_ga")
"""Initializations that take the adapter's start out of the base's weights, by chance or from data."""
_BOOKKEEPING = re.compile(
    r"^_|_id$|dtype|version|drop|label|cache|vocab_size|max_position|quantization|^output_|^return_"
    r"|architectures|auto_map|model_type|problem_type|tie_word|initializer|pretraining_tp|aux_loss"
)


def read_config(adapter: ModelRef) -> Any:
    with explained(adapter.name):
        file = adapter.file(ADAPTER_CONFIG)
        assert file
        saved = json.loads(file.read_bytes())
        kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING.get(saved.get("peft_type"))
        if kind is None or issubclass(kind, peft.PromptLearningConfig) or saved["peft_type"] in _NO_MERGE:
            raise ModelError(
                f"The adapter {adapter.name} has the peft_type {saved.get('peft_type')}, which cannot be "
                "merged into a model's weights. Give a LoRA adapter, or its base model."
            )
        known = {field.name for field in fields(kind)}
        if unknown := [key for key, value in saved.items() if value and key not in known]:
            raise ModelError(
                f"The adapter {adapter.name} sets {unknown[0]}, which peft {peft.__version__} does not know. "
                "Upgrade peft, or merge the adapter with the tool that trained it."
            )
        if refused := [key for key in _REFUSED if saved.get(key)]:
            raise ModelError(
                f"The adapter {adapter.name} sets {refused[0]}, so it cannot be merged into its base model's "
                "weights. Give a whole model, or a plain LoRA adapter."
            )
        if _CHANGED_BASE.match(start := str(saved.get("init_lora_weights"))):
            raise ModelError(
                f"The adapter {adapter.name} was initialized with {start}, which changed its base model "
                "irreproducibly. Save it with PEFT's path_initial_model_for_weight_conversion, or merged."
            )
        _refuse_another_model(adapter)
        return kind.from_pretrained(str(file.parent))


def _refuse_another_model(adapter: ModelRef) -> None:
    """Some tools leave the config that they trained with, which may have had other rotary scaling."""
    if not (adapter.base and adapter.file("config.json")):
        return
    base = adapter.base
    while base.base:
        base = base.base
    beside, own = (AutoConfig.from_pretrained(ref.source, **ref.options) for ref in (adapter, base))
    given = beside.get_text_config().to_dict()
    for key, value in own.get_text_config().to_dict().items():
        if given.get(key, value) != value and not _BOOKKEEPING.search(key):
            raise ModelError(
                f"The config.json of the adapter {adapter.name} has {key}: {given[key]!r:.200}, and its "
                f"base has {value!r:.200}. Name a base with that config in {ADAPTER_CONFIG}, or remove "
                "config.json to take the base as it is."
            )


def weights_file(adapter: ModelRef) -> Path:
    if file := adapter.file(WEIGHTS) or adapter.file("adapter_model.bin"):
        return file
    raise ModelError(f"The adapter {adapter.name} lacks {WEIGHTS}. Download all of its files.")


def read_weights(adapter: ModelRef) -> Tensors:
    with explained(adapter.name):
        file = weights_file(adapter)
        if file.name == WEIGHTS:
            return load_file(file)
        try:
            found = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            found = None
    if not isinstance(found, dict) or not all(isinstance(value, torch.Tensor) for value in found.values()):
        raise ModelError(
            f"{file} holds more than tensors, and unpickling it could run code. Get {WEIGHTS} instead."
        )
    return {name: value.detach().contiguous().clone() for name, value in found.items()}
