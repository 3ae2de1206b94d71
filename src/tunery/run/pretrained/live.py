"""A model object from the caller: scoring it without changing it, and finding its original on the hub."""

import copy
import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants
from huggingface_hub.errors import HFValidationError
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import validate_repo_id
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from tunery.core.console import notice
from tunery.core.errors import ModelError, SettingError
from tunery.models.loading.locating import ModelRef, locate
from tunery.models.loading.pretrained import load_model

_HARMLESS = ("_name_or_path", "transformers_version", "dtype", "use_cache", "pad_token_id")


def borrowed(model: object) -> nn.Module:
    """A twin with layers and a config of its own, over the same weights, which scoring never writes to."""
    if not isinstance(model, nn.Module) or not isinstance(stock := stock_of(model), PreTrainedModel):
        raise SettingError(
            f"{model!r:.60} is not a run folder, a model's folder, a hub id or a transformers model."
        )
    if stock is not model and model.active_peft_config.is_prompt_learning:  # type: ignore[union-attr]
        raise SettingError("model: this live model learned a soft prompt, which cannot be scored. Use LoRA.")
    # Quantized weights are of other classes, which know how to copy themselves.
    views = {id(p): nn.Parameter(p.detach(), False) for p in model.parameters() if type(p) is nn.Parameter}
    twin = copy.deepcopy(model, views)
    stock_of(twin).config.architectures = [type(stock).__name__]  # it still names the checkpoint's class
    return twin


def stock_of(model: nn.Module) -> PreTrainedModel:
    return getattr(model, "get_base_model", lambda: model)()


def weights_digest(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for weight in model.state_dict().values():
        digest.update(weight.cpu().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()


def hub_original(live: PreTrainedModel, kind: type[PreTrainedModel], trust: bool) -> ModelRef | None:
    """A model does not say at which commit it was loaded, so it is compared with those in the cache."""
    name, snapshots = live.name_or_path, _snapshots(live.name_or_path)
    for snapshot in snapshots if type(live) is kind else ():
        with suppress(ModelError):
            if _same(live, load_model(ModelRef(str(snapshot), None, trust), type(live), "auto")):
                return locate(name, snapshot.name, trust)
    if snapshots:
        notice(f"This live model is no longer the hub's {name}, so its base is a copy in the run folder.")
    return None


def _snapshots(name: str) -> list[Path]:
    """The cache's folders for a hub id, the newest first."""
    try:
        validate_repo_id(name)
    except HFValidationError:
        return []
    cached = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"), "snapshots")
    found = [] if Path(name).exists() else cached.glob("*")
    return sorted(found, key=lambda path: path.stat().st_mtime, reverse=True)


def _same(live: PreTrainedModel, stored: PreTrainedModel) -> bool:
    """Weights that were widened are the same, and those that were rounded are not."""
    ours, theirs = live.state_dict(), stored.state_dict()
    return (
        _settings(live.config) == _settings(stored.config)
        and ours.keys() == theirs.keys()
        and all(torch.equal(ours[key].cpu().float(), theirs[key].float()) for key in ours)
    )


def _settings(config: PreTrainedConfig) -> dict[str, Any]:
    def kept(values: dict[str, Any]) -> dict[str, Any]:
        return {k: kept(v) if isinstance(v, dict) else v for k, v in values.items() if k not in _HARMLESS}

    return kept(config.to_dict())
