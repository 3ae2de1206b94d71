"""A LoRA run whose model is an adapter continues training that adapter, on the adapter's own base.

The run keeps the adapter as it found it in base/: that is its reference, and its untrained model.
"""

import json
import re
import shutil
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors.torch import save_file

from tunery.core.console import notice, silenced, warn
from tunery.core.errors import SettingError
from tunery.methods.method import Resolved
from tunery.models.loading.locating import ModelRef
from tunery.models.loading.pretrained import load_tokenizer
from tunery.models.loading.senses import Sight, other_senses
from tunery.models.networks.network import LanguageNetwork
from tunery.settings.model import Lora
from tunery.storage.folder import is_run, read_json
from tunery.storage.models import ADAPTER_CONFIG, BASE_PIN, write_tokenizer
from tunery.storage.staging import staged

if TYPE_CHECKING:
    from peft import LoraConfig

_PLAIN = re.compile(
    r"r|lora_(alpha|dropout)|use_(dora|rslora)|\w+_pattern|\w*modules\w*|target_parameters|layers_to_transform"
    r"|trainable_token_indices|ensure_weight_tying|fan_in_fan_out|peft_\w+|task_type|auto_mapping"
    r"|base_model_name_or_path|revision|inference_mode"
)
"""The fields of an adapter's config that may differ from PEFT's defaults."""
_OF_THE_BASE = re.compile(r"(base_layer|original_module)\.(weight|bias)$")


def with_adapter(job: Resolved) -> Resolved:
    """Decide whether a new run goes on with its model's adapter. If so, its recipe describes that one."""
    if not (job.base and job.base.base):
        _mention_adapter(job)
        return job
    from tunery.models.loading.adapter_files import read_config  # peft takes a second to import

    config, lora = read_config(job.base), job.recipe.lora  # it may refuse, before any weight is loaded
    _warn_of_lost_rows(job, config)
    if not lora:
        return job
    if obstacle := _obstacle(job, config) or _other_shape(job, config):
        notice(
            f"Merging the adapter and training a new one on top, as {obstacle}. "
            "The result can be exported as a whole model only."
        )
        return job
    if lora.dropout and config.target_parameters:
        raise SettingError("lora.dropout: PEFT has none for an adapter that reaches fused experts. Give 0.")
    notice(f"Continuing with the adapter {job.base.name}, of rank {config.r}, on {job.base.base.name}.")
    named = None if isinstance(config.target_modules, str) else sorted(config.target_modules or ())
    lora = lora.changed(**_shape(config), targets=lora.targets or named, train=config.modules_to_save or [])
    return replace(job.with_settings(lora=lora), base=replace(job.base, continued=True))


def _warn_of_lost_rows(job: Resolved, config: "LoraConfig") -> None:
    from tunery.models.loading.adapter_files import read_weights

    assert job.base
    rows = getattr(job.config.get_text_config(), "vocab_size", None)
    if not rows or len(job.tokenizer) <= rows or getattr(config, "trainable_token_indices", None):
        return
    size = len(load_tokenizer(job.base))
    if size > rows and all(max(weight.shape, default=0) < size for weight in read_weights(job.base).values()):
        warn(
            f"The tokenizer of {job.base.name} has {size - rows} more tokens than its base, and the adapter "
            "holds no embeddings for them. They start from the mean of the others, not as they were trained."
        )


def _shape(config: "LoraConfig") -> dict[str, Any]:
    alpha = float(config.lora_alpha)
    return {"rank": config.r, "alpha": alpha, "dora": config.use_dora, "rslora": config.use_rslora}


def _obstacle(job: Resolved, config: "LoraConfig") -> str | None:
    from tunery.models.loading.adapter_files import read_weights

    assert job.base and job.base.base
    if config.peft_type != "LORA":
        return f"it is of the type {config.peft_type.value}"
    if job.base.base.base:
        return "its own base is an adapter"
    if not issubclass(job.network, LanguageNetwork) or config.task_type not in (None, job.network.lora_task):
        return f"--method {job.recipe.method} needs a head of its own"
    usual, keys = type(config)(), [field.name for field in fields(config) if not _PLAIN.fullmatch(field.name)]
    for key in keys:
        value = getattr(config, key)
        if value and value != getattr(usual, key) and (key, value) != ("init_lora_weights", "gaussian"):
            return f"it sets {key}"
    whole = config.modules_to_save or []
    for key in read_weights(job.base):
        own = ".lora_" in key or "trainable_tokens" in key or any(f"{name}." in key for name in whole)
        if not own or _OF_THE_BASE.search(key):
            return "it also replaces weights of its base"
    before = load_tokenizer(job.base)
    named = {*job.recipe.new_tokens} - {*before.get_added_vocab()}
    if named or len(job.tokenizer) > len(before) or job.recipe.eos_token not in (None, before.eos_token):
        return "it has no embeddings for the new tokens"
    return None


def _other_shape(job: Resolved, config: "LoraConfig") -> str | None:
    """What the recipe leaves unsaid is the adapter's."""
    assert job.asked and job.asked.lora
    asked = job.asked.lora
    for key, value in _shape(config).items():
        if key in asked.model_fields_set and getattr(asked, key) not in (None, value):
            return f"lora.{key} is {getattr(asked, key)} and the adapter's is {value}"
    if asked.train and not {*asked.train} <= {*(config.modules_to_save or ())}:
        return "lora.train names other layers"
    if asked.targets and not _same_layers(job, asked, config):
        return "lora.targets names other layers"
    return None


def _same_layers(job: Resolved, asked: Lora, config: "LoraConfig") -> bool:
    """By what the names reach, since PEFT saves others than it was given."""
    from tunery.models.loading.adapter_files import read_weights
    from tunery.models.loading.adapter_fit import Names
    from tunery.models.loading.lora import add_lora

    assert job.base
    if {*(asked.targets or ())} == config.target_modules:
        return True
    outline = job.network.outline(job.config, job.recipe.trust_remote_code)
    theirs = Names(outline).keys(read_weights(job.base)).values()
    lora = Lora(rank=1, alpha=1, targets=asked.targets, train=config.modules_to_save or [])
    sight = Sight.TOWER if job.recipe.train_vision else Sight.PROJECTOR
    with silenced():
        ours = add_lora(outline, lora, job.network.lora_task, job.base, [], sight=sight).state_dict()
    found, wanted = (
        {key.partition(".lora_")[0] for key in keys if ".lora_" in key} for keys in (theirs, ours)
    )
    # Which image layers get an adapter depends on the rows too, which are not read yet.
    senses = [f".{name}." for name in other_senses(outline)]
    return all(any(name in f"{layer}." for name in senses) for layer in found ^ wanted)


def _mention_adapter(job: Resolved) -> None:
    """A run's folder stands for its merged model, so an adapter on that is not one for the run's own base."""
    if not (job.recipe.lora and job.lineage and job.asked):
        return
    last, folder = job.lineage["stages"][-1], Path(job.asked.model).expanduser()
    if last["lora"] and last["steps"] and is_run(folder):
        notice(
            f"Training a new adapter on the merged model of {folder}. To continue that run's own adapter, "
            f"on its base, give --model {folder / 'checkpoints' / 'best'}."
        )


def keep_adapter(job: Resolved, base: ModelRef, target: Path) -> None:
    """With its base pinned as it is now, which an adapter from elsewhere seldom does."""
    from tunery.models.loading.adapter_files import WEIGHTS, read_weights

    assert job.base
    config = job.base.file(ADAPTER_CONFIG)
    assert config
    pin = {"base_model_name_or_path": base.name, "revision": base.revision}
    with staged(target) as stage:
        write_tokenizer(job.tokenizer, stage)
        save_file(read_weights(job.base), stage / WEIGHTS, {"format": "pt"})
        (stage / ADAPTER_CONFIG).write_text(json.dumps(read_json(config) | pin, indent=2), encoding="utf-8")
        if base.digest:
            (stage / BASE_PIN).write_text(json.dumps({"digest": base.digest}), encoding="utf-8")
        if file := job.base.file("generation_config.json"):
            shutil.copyfile(file, stage / file.name)
