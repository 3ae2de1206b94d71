"""The one way in which a model gets to disk: staged, then renamed, and never without its tokenizer."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from tunery.core.types import PreTrainedModel, Tokenizer
from tunery.storage.damage import STATE, WEIGHTS
from tunery.storage.staging import link_or_copy, staged
from tunery.storage.state import write_state
from tunery.storage.weights import has_parts, join_parts, write_weights

ADAPTER_CONFIG = "adapter_config.json"
HEAD_CONFIG = "head_config.json"
"""What an adapter's classification head predicts, which its base's config cannot say."""
BASE_PIN = "base_pin.json"
"""The digest of an adapter's base, where that is a folder. On the hub, the revision pins it."""
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


@dataclass(frozen=True)
class Carried:
    """What was published with a model and is no part of it in memory. It is saved with it again."""

    weights: dict[str, torch.Tensor] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)


def carried(model: PreTrainedModel) -> Carried:
    return getattr(model, "carried", None) or Carried()


def save_model(
    model: PreTrainedModel,
    tokenizer: Tokenizer,
    target: Path,
    state: Mapping[str, Any] | None = None,
    base_digest: str | None = None,
) -> None:
    """Write a model or a PEFT adapter. With the training `state`, the folder is a checkpoint."""
    with saving_model(model, tokenizer, target, state, base_digest):
        pass


@contextmanager
def saving_model(
    model: PreTrainedModel,
    tokenizer: Tokenizer,
    target: Path,
    state: Mapping[str, Any] | None,
    base_digest: str | None,
    in_parts: bool = False,
) -> Iterator[Path]:
    """Inside, a sharded run adds its parts to the stage: the state's, and if `in_parts` the weights'."""
    with staged(target) as stage:
        write_model(model, tokenizer, stage, weights=not in_parts)
        if in_parts:
            (stage / "model.safetensors").unlink(missing_ok=True)  # an empty one
            (stage / WEIGHTS).mkdir()
        if base_digest and is_adapter(stage):
            (stage / BASE_PIN).write_text(json.dumps({"digest": base_digest}), encoding="utf-8")
        if state is not None:
            write_state(state, stage / STATE)
        yield stage


def write_model(model: PreTrainedModel, tokenizer: Tokenizer, stage: Path, weights: bool = True) -> None:
    """Into a folder that is not published yet."""
    options: dict[str, Any] = {} if weights else {"state_dict": {}}
    if hasattr(model, "peft_config"):
        if not weights:  # PEFT looks its keys up
            options["state_dict"] = {name: torch.empty(0) for name in model.state_dict()}
        model.save_pretrained(stage, save_embedding_layers=False, **options)  # it holds new tokens' rows
        (stage / "README.md").unlink(missing_ok=True)  # an empty form
        if model.peft_config["default"].task_type == "SEQ_CLS":
            head = {
                "labels": [model.config.id2label[index] for index in range(model.config.num_labels)],
                "problem_type": model.config.problem_type,
                "pad_token_id": model.config.get_text_config().pad_token_id,
            }
            (stage / HEAD_CONFIG).write_text(json.dumps(head), encoding="utf-8")
    else:
        if weights and carried(model).weights:
            options = {"state_dict": _as_published(model), "save_original_format": False}
        with _blank_generation_config(model):
            model.save_pretrained(stage, **options)
    if model.can_generate():
        model.generation_config.to_json_file(stage / "generation_config.json", keys_to_pop=["compile_config"])
    write_tokenizer(tokenizer, stage, carried(model).files)


def stream_model(model: PreTrainedModel, tokenizer: Tokenizer, stage: Path) -> None:
    """As `write_model`, for a model without an adapter, reading its weights one after another."""
    write_model(model, tokenizer, stage, weights=False)
    (stage / "model.safetensors").unlink(missing_ok=True)
    weights = _as_published(model)
    write_weights(stage, weights, weights.items())


def write_tokenizer(tokenizer: Tokenizer, stage: Path, otherwise: Mapping[str, bytes] | None = None) -> None:
    """With the processor's files that it carries, or `otherwise` these."""
    tokenizer.save_pretrained(stage)
    for name, content in (getattr(tokenizer, "processor_files", None) or otherwise or {}).items():
        (stage / name).write_bytes(content)


def _as_published(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    """The carried weights join once the others have their names on disk, or they would be renamed too."""
    from transformers.core_model_loading import revert_weight_conversion  # it takes seconds to import

    return carried_weights(model) | revert_weight_conversion(model, own_weights(model))


def own_weights(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    """Those that are saved, by the names that they have in memory."""
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    ignored = model._keys_to_ignore_on_save or ()
    kept = {name: weight for name, weight in model.state_dict().items() if name not in ignored}
    return remove_tied_weights_from_state_dict(kept, model)


def carried_weights(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    return {
        name: weight.to(model.dtype) if weight.ndim > 1 and weight.dtype == torch.float32 else weight
        for name, weight in carried(model).weights.items()
    }


@contextmanager
def _blank_generation_config(model: PreTrainedModel) -> Iterator[None]:
    """`transformers` loads some that it refuses to save, such as a temperature without `do_sample`."""
    own = getattr(model, "generation_config", None)
    if own is not None:
        model.generation_config = GenerationConfig()
    try:
        yield
    finally:
        if own is not None:
            model.generation_config = own


def copy_model(source: Path, target: Path, outline: PreTrainedModel | None = None) -> None:
    """Copy what `save_model` wrote, less the training state. Weights are linked where possible.

    With the model's `outline`, weights that are in parts are put together.
    """

    def copy(file: str, to: str) -> None:
        (link_or_copy if file.endswith(".safetensors") else shutil.copyfile)(file, to)

    with staged(target) as stage:
        shutil.copytree(source, stage, ignore=shutil.ignore_patterns(STATE), copy_function=copy)
        if outline is not None and has_parts(stage):
            join_parts(stage, outline)


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file()
