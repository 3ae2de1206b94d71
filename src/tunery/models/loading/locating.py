"""Pinning a model to a folder or a commit, with a one-line cause when loading fails."""

import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import transformers
from huggingface_hub import errors as hub_errors
from transformers.utils import cached_file

from tunery.core.errors import ModelError, TuneryError
from tunery.devices.device import is_out_of_memory
from tunery.models.loading.digests import model_digest
from tunery.models.loading.hub import outage, pin
from tunery.storage.models import ADAPTER_CONFIG, BASE_PIN


@dataclass(frozen=True)
class ModelRef:
    """A folder, or a hub id at one commit. `base` is set when it holds a PEFT adapter."""

    name: str
    revision: str | None = None
    trust_remote_code: bool = False
    base: "ModelRef | None" = None
    digest: str | None = None
    """What a folder must hold for its weights to be loaded."""
    text_only: bool = field(default=False, compare=False, kw_only=True)
    """Whether to load only the language model of a Qwen3.5 or a Llama 4, as the runs of tunery 0.1 did."""
    snapshot: str | None = field(default=None, compare=False, kw_only=True)
    """The cache's folder for a hub id, while the hub is out of reach."""
    continued: bool = field(default=False, kw_only=True)
    """Whether a run trains this very adapter, and not a new one on the merged model."""

    @property
    def frozen(self) -> "ModelRef":
        """The model under the adapter of a run that starts from this one."""
        return self.base if self.continued and self.base else self

    @property
    def source(self) -> str:
        """What `from_pretrained` is given."""
        return self.snapshot or self.name

    def pinned(self) -> Self:
        return self if self.revision else replace(self, digest=model_digest(Path(self.name)))

    def check(self) -> None:
        if self.digest and (self.revision or model_digest(Path(self.name)) != self.digest):
            problem = "holds another model than the one" if Path(self.name).is_dir() else "was the model"
            raise ModelError(
                f"model: {self.name} {problem} that training started from, which is needed. Put that back, "
                "or give its new path with `tunery resume|eval|export RUN --model FOLDER`. "
                "If it was the model of a run that has since resumed, export that run's earlier checkpoint."
            )

    @property
    def options(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    def file(self, name: str) -> Path | None:
        self.check()
        found = cached_file(
            self.source, name, revision=self.revision, _raise_exceptions_for_missing_entries=False
        )
        return Path(found) if found else None


def locate(
    name: str,
    revision: str | None = None,
    trust_remote_code: bool = False,
    base: ModelRef | None = None,
    above: tuple[str, ...] = (),
) -> ModelRef:
    """Pin `name`. `base` replaces the base that an adapter names. `above` are adapters that build on it."""
    path = Path(name).expanduser()
    if path.is_dir():
        ref = ModelRef(str(path.resolve()), None, trust_remote_code)
    elif path.exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise ModelError(f"model: {name} is not a folder. Give a model's folder, a run folder or a hub id.")
    else:
        with explained(f"{name} at revision {revision}" if revision else name):
            commit, snapshot = pin(name, revision)
        ref = ModelRef(name, commit, trust_remote_code, snapshot=snapshot)
    with explained(name):
        # An adapter's config wins, as in `transformers`: some tools leave the base's config.json beside it.
        if not (adapter := ref.file(ADAPTER_CONFIG)):
            if ref.file("config.json"):
                return ref
            raise ModelError(f"model: {name} has no config.json, so it is not a Hugging Face model.")
    if path.is_dir() and any([*path.glob("model*.safetensors"), *path.glob("pytorch_model*.bin")]):
        raise ModelError(
            f"model: {name} holds both a whole model and an adapter, which may be merged into it already. "
            "Move the adapter_* files to a folder of their own, and give the one that you mean."
        )
    return replace(ref, base=base.frozen if base else _named_base(ref, adapter, (*above, ref.name)))


def _named_base(adapter: ModelRef, config: Path, above: tuple[str, ...]) -> ModelRef:
    with explained(str(config)):
        named = json.loads(config.read_bytes())
        name, digest = named.get("base_model_name_or_path"), base_digest(Path(adapter.name))
    advice = f"Set base_model_name_or_path in its {ADAPTER_CONFIG} to the model that it was trained on."
    if not name or not isinstance(name, str) or {name, str(Path(name).expanduser().resolve())} & {*above}:
        raise ModelError(f"model: the adapter {adapter.name} names no base other than itself. {advice}")
    ModelRef(name, digest=digest).check()
    try:
        base = locate(name, named.get("revision"), adapter.trust_remote_code, above=above)
    except ModelError as error:
        raise ModelError(f"{error} It is the base of the adapter {adapter.name}. {advice}") from error
    return replace(base, digest=digest)


def base_digest(adapter: Path) -> str | None:
    """What the base of the adapter in this folder must hold, if that is a folder too."""
    return json.loads((adapter / BASE_PIN).read_bytes())["digest"] if (adapter / BASE_PIN).is_file() else None


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turn a failure to load `name` into its cause, and silence the library's own logging."""
    if "TRANSFORMERS_VERBOSITY" not in os.environ:
        transformers.logging.set_verbosity_error()
        logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # peft imports it, used or not
        transformers.logging.set_tqdm_hook(
            lambda make, args, options: make(*args, **{**options, "disable": True})
        )
    try:
        yield
    except Exception as error:
        if isinstance(error, TuneryError) or is_out_of_memory(error):
            raise
        raise ModelError(f"Cannot load {name}: {_cause(error)}") from error


def _cause(error: BaseException) -> str:
    link: BaseException | None = error
    while link:
        if isinstance(link, hub_errors.GatedRepoError):
            return "it is gated. Accept its terms on the hub, then run `hf auth login`."
        if isinstance(link, hub_errors.RevisionNotFoundError):
            return "the hub has no such revision of it. Check --revision."
        if isinstance(link, hub_errors.HfHubHTTPError) and link.response.status_code in (401, 403, 404):
            return (
                "it is not a local folder or a model on the hub. Check the name, or log in if it is private."
            )
        if isinstance(link, hub_errors.HfHubHTTPError) and (trouble := outage(link)):
            return f"the cache lacks some of its files, and {trouble}. Try again later."
        link = link.__cause__ or link.__context__
    if isinstance(error, hub_errors.RevisionResolutionError | hub_errors.LocalEntryNotFoundError):
        return "it is not a local folder and not in the cache, and the hub cannot be reached."
    if re.search(r"(?is)no (such )?file.*models--.*snapshots", str(error)):
        return "the cache lacks some of its files. Try again when the hub can be reached."
    if isinstance(error, ImportError) and (fix := re.search(r"`pip install [^`]+`", str(error))):
        return f"it needs a package that is not installed. Run {fix[0]}."
    if "Unrecognized configuration class" in str(error) and "SequenceClassification" in str(error):
        return "transformers has no classifier for this kind of model. Choose another for this method."
    if "trust_remote_code" in str(error):
        return "it needs remote code. Read that code, then allow it with --trust-remote-code."
    if "ignore_mismatched_sizes" in str(error):
        return "its weights do not have the shapes that its config.json describes."
    return str(error).strip().partition("\n")[0] or type(error).__name__
