"""The commit that a hub id stands for, from the cache if the hub is busy or out of reach."""

import re
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import HfApi, constants, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RevisionResolutionError

from tunery.core.console import notice
from tunery.core.errors import ModelError, in_brief
from tunery.storage.models import ADAPTER_CONFIG


class Pinned(NamedTuple):
    commit: str
    snapshot: str | None = None
    """The cache's folder, to load from if the hub must not be asked. Given a hub id, `transformers` and PEFT
    ask even with `local_files_only`, and wait or fail."""


def pin(name: str, revision: str | None) -> Pinned:
    api = HfApi()
    try:
        # Resolving has no time limit, and asks nothing about a commit, so it cannot tell how the hub is.
        api.model_info(name, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return Pinned(api.resolve_revision(name, revision=revision).resolved)
    except Exception as error:  # the HTTP client has its own kinds
        trouble = outage(error)
        if trouble is None and revision and re.fullmatch("[0-9a-f]{40}", revision):
            return Pinned(revision)  # a run resumes from the cache after its base has left the hub
        if trouble is None:
            raise
        if (cached := _cached(name, revision)) is None:
            raise ModelError(
                f"Cannot load {name}: it is not a local folder and not in the cache, and {trouble}. "
                "Check the name, or try again later."
            ) from error
    if not constants.is_offline_mode():
        notice(f"Using the cached copy of {name} (commit {cached.commit[:7]}), as {trouble}.")
    return cached


def outage(error: Exception) -> str | None:
    """What is wrong with the hub. None if it is the request that is wrong."""
    if isinstance(error, HFValidationError):
        return None
    if not isinstance(error, HfHubHTTPError):
        cause = "HF_HUB_OFFLINE is set" if constants.is_offline_mode() else in_brief(error)
        return f"the hub cannot be reached ({cause})"
    status = error.response.status_code
    if status == 429:
        return "the hub is limiting requests (HTTP 429)"
    return f"the hub is failing (HTTP {status})" if status == 408 or status >= 500 else None


def _cached(name: str, revision: str | None) -> Pinned | None:
    try:
        commit = HfApi().resolve_revision(name, revision=revision, local_files_only=True).resolved
    except RevisionResolutionError:
        return None
    for file in ("config.json", ADAPTER_CONFIG):
        if isinstance(path := try_to_load_from_cache(name, file, revision=commit), str):
            return Pinned(commit, str(Path(path).parent))
    return None
