"""LoRA, through PEFT, so that checkpoints are PEFT adapters."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import GenerationConfig, PreTrainedModel

from tunery.core.errors import ModelError, SettingError, in_brief
from tunery.models.loading.adapter_files import Tensors, read_config, read_weights
from tunery.models.loading.adapter_fit import Names, fit_tables, retarget
from tunery.models.loading.experts import allowing_dropout, reaching_experts
from tunery.models.loading.locating import ModelRef
from tunery.models.loading.lora_layers import (
    MAMBAS,
    check_names,
    excluded_layers,
    look_rows_up,
    other_rows,
    trained_layers,
)
from tunery.models.loading.senses import Sight, spare_other_senses
from tunery.settings.model import Lora
from tunery.storage.models import ADAPTER_CONFIG

_HANDLED = (
    "fan_in_fan_out is set to",  # PEFT corrects it for each layer
    "Model (has|with) `tie_word_embeddings=True`",  # `merge_adapter` unties what was trained apart
    "Input and output embeddings are no longer tied",
)


@contextmanager
def _without_handled_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "|".join(_HANDLED))
        yield


@_without_handled_warnings()
def add_lora(
    model: PreTrainedModel,
    lora: Lora,
    task: str,
    base: ModelRef,
    tokens: list[int],
    saved: dict[str, Any] | None = None,
    sight: Sight = Sight.NONE,
) -> peft.PeftModel:
    """`tokens` are new to the base. Their embeddings train, or they could not be learned."""
    check_names(model, lora, resumed=bool(saved))
    trained = trained_layers(model, lora, tokens)
    looked_up = other_rows(model, tokens, lora, saved)
    config = peft.LoraConfig(
        task_type=task,
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        use_dora=lora.dora,
        use_rslora=lora.rslora,
        target_modules=trained.adapted,
        exclude_modules=excluded_layers(model, lora, saved) or None,
        modules_to_save=trained.whole or None,
        trainable_token_indices=trained.rows | looked_up or None,
    )
    if saved and model.config.model_type in MAMBAS:  # the first release left their layers to PEFT
        config.target_modules = set(saved["target_modules"])
    spare_other_senses(model, config, saved, sight)
    try:
        with reaching_experts(model, config, saved):
            wrapped = peft.get_peft_model(model, config)
    except ValueError as error:
        raise SettingError(f"lora.targets: {error} Name the layers with --lora.targets.") from error
    look_rows_up(model, looked_up)
    config = wrapped.peft_config["default"]
    config.base_model_name_or_path, config.revision = base.name, base.revision
    _refuse_rows_of_zeros(model)
    return wrapped


def _refuse_rows_of_zeros(model: PreTrainedModel) -> None:
    for name, lengths in model.named_parameters():
        if "lora_magnitude_vector" in name and not (lengths.is_meta or lengths.all()):
            raise SettingError(
                f"lora.dora: {name.partition('.lora_')[0]} has a row of zeros, whose norm DoRA would "
                "divide by. Leave out lora.dora, or name other layers with --lora.targets."
            )


def load_adapter_weights(model: peft.PeftModel, adapter: ModelRef | Path) -> None:
    """Into a model that has the adapter's layers. Each of either must find its counterpart."""
    adapter = adapter if isinstance(adapter, ModelRef) else ModelRef(str(adapter))
    _fill(model, _renamed(read_weights(adapter), Names(model.get_base_model()), adapter), adapter)


def _renamed(weights: Tensors, names: Names, adapter: ModelRef) -> Tensors:
    found: Tensors = {}
    for old, new in names.keys(weights).items():
        if new in found and not torch.equal(found[new], weights[old]):
            raise _misfit(adapter.name, old)
        found[new] = weights[old]
    return found


def _fill(model: peft.PeftModel, weights: Tensors, adapter: ModelRef) -> None:
    try:
        found = peft.set_peft_model_state_dict(model, weights)
    except KeyError as error:
        raise _misfit(adapter.name, error.args[0]) from error
    except RuntimeError as error:
        if odd := re.search(r"size mismatch for (\S+): .*?(\[.*?\]).*?(\[.*?\])", str(error)):
            raise ModelError(
                f"The adapter {adapter.name} does not fit its base: {odd[1]} has the shape {odd[2]}, where "
                f"{odd[3]} is needed. Check the base and the rank that its {ADAPTER_CONFIG} names."
            ) from error
        raise
    # By tensor, as PEFT saves a shared one under only one of its names.
    tensors, missing = model.state_dict(keep_vars=True), dict.fromkeys(found.missing_keys)
    filled = {id(tensor) for key, tensor in tensors.items() if key not in missing}
    own = adapter_parameters(model)
    lacking = [key for key in missing if key in own and id(tensors[key]) not in filled]
    lacking = [key for key in lacking if ".ranknum." not in key]  # AdaLoRA's rank, which its config holds
    # A tied head has the embeddings' trained rows, and PEFT may save them for it again.
    rows = [tensor for key, tensor in own.items() if "trainable_tokens_delta" in key]
    extra = [key for key in found.unexpected_keys if not _is_among(weights.get(key), rows)]
    if odd_keys := [*extra, *lacking]:
        raise _misfit(adapter.name, odd_keys[0])


def _is_among(weight: torch.Tensor | None, others: list[torch.nn.Parameter]) -> bool:
    return weight is not None and any(torch.equal(weight.to(other), other) for other in others)


def adapter_parameters(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    named = model.named_parameters(remove_duplicate=False)
    return {name: parameter for name, parameter in named if "default" in name.split(".")}


@_without_handled_warnings()
def load_adapter(base: PreTrainedModel, adapter: ModelRef, lora: Lora | None = None) -> peft.PeftModel:
    """The adapter beside its base, unmerged, and stopping where it was trained to. With `lora`, it trains."""
    config, names, saved = read_config(adapter), Names(base), read_weights(adapter)
    weights = _renamed(saved, names, adapter)
    retarget(config, saved, names)
    fit_tables(base, weights)
    config.inference_mode = lora is None
    if lora:
        assert adapter.base
        config.lora_dropout = lora.dropout
        config.base_model_name_or_path, config.revision = adapter.base.name, adapter.base.revision
    if config.task_type == "CAUSAL_LM" and not base.can_generate():  # its body serves a classifier
        config.task_type = None
    try:
        with allowing_dropout(base, config) if config.peft_type == "LORA" else nullcontext():
            model = peft.MODEL_TYPE_TO_PEFT_MODEL_MAPPING.get(config.task_type, peft.PeftModel)(base, config)
    except ValueError as error:
        raise ModelError(f"The adapter {adapter.name} does not fit its base: {in_brief(error)}") from error
    _fill(model, weights, adapter)
    if adapter.file("generation_config.json"):
        base.generation_config = GenerationConfig.from_pretrained(adapter.source, revision=adapter.revision)
    return model.eval()


def _misfit(name: str, weight: str) -> ModelError:
    return ModelError(
        f"The adapter {name} does not fit its base: only one of the two has {weight}. Check that its files "
        "are complete and name the right base, or merge it with the tool that trained it."
    )


@_without_handled_warnings()
def merge_adapter(base: PreTrainedModel, adapter: ModelRef) -> PreTrainedModel:
    table = base.get_input_embeddings().weight
    tied = [name for name, weight in base.named_parameters(remove_duplicate=False) if weight is table]
    adapted = load_adapter(base, adapter)
    # Tied layers share one tensor, so what is merged into one would reach the others too.
    uses = Counter(weight for _, weight in base.named_parameters(remove_duplicate=False))
    layers = [layer for layer in base.modules() if isinstance(layer, peft.tuners.tuners_utils.BaseTunerLayer)]
    layers = [one for one in layers if not isinstance(one, peft.tuners.trainable_tokens.TrainableTokensLayer)]
    if any(uses[weight] > 1 for layer in layers for weight in layer.get_base_layer().parameters()):
        _untie(base)
        for layer in layers:  # rows replace what is there, so they go in before an adapter is added to them
            if isinstance(
                rows := getattr(layer, "base_layer", None), peft.utils.other.TrainableTokensWrapper
            ):
                layer.base_layer = rows.unload_and_optionally_merge_module(True, False, None)
    model = adapted.merge_and_unload()
    if len(set(map(model.get_parameter, tied))) > 1:
        _untie(model)  # or saving would keep only one of those that are still tied
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = False  # or loading would tie what was trained apart
    return model.requires_grad_()


def _untie(model: torch.nn.Module) -> None:
    seen: set[torch.Tensor] = set()
    for layer in model.modules():
        if (weight := layer._parameters.get("weight")) is not None:
            if weight in seen:
                layer.weight = torch.nn.Parameter(weight.detach().clone())
            seen.add(weight)
