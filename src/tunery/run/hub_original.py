"""A live model that is still the hub's: the run then names the hub id, and keeps no copy."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants
from huggingface_hub.errors import HFValidationError
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import validate_repo_id
from transformers import PreTrainedConfig, PreTrainedModel

from tunery.core.console import notice
from tunery.core.errors import ModelError
from tunery.models.loading.locating import ModelRef, locate
from tunery.models.loading.pretrained import load_model
from tunery.run.job import Job

_HARMLESS = ("_name_or_path", "transformers_version", "dtype", "use_cache", "pad_token_id")


def hub_original(job: Job) -> ModelRef | None:
    """A model does not say at which commit it was loaded, so it is compared with those in the cache."""
    live, trust = job.recipe.model, job.recipe.trust_remote_code
    name, snapshots = live.name_or_path, _snapshots(live.name_or_path)
    for snapshot in snapshots if type(live) is type(job.outline) else ():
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
