"""Finding and loading models and tokenizers, with a one-line cause when that fails."""

import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from huggingface_hub import errors as hub_errors
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file

from tunery.checkpoints.saving import ADAPTER_CONFIG, HEAD_CONFIG, PROCESSOR_FILES
from tunery.core.console import warn
from tunery.core.errors import ModelError, TuneryError
from tunery.devices.brands import is_out_of_memory


@dataclass(frozen=True)
class ModelRef:
    """A folder, or a hub id at one commit. `base` is set when it holds a PEFT adapter."""

    name: str
    revision: str | None = None
    trust_remote_code: bool = False
    base: "ModelRef | None" = None

    @property
    def options(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    def file(self, name: str) -> Path | None:
        found = cached_file(
            self.name, name, revision=self.revision, _raise_exceptions_for_missing_entries=False
        )
        return Path(found) if found else None


def locate(
    name: str, revision: str | None = None, trust_remote_code: bool = False, base: ModelRef | None = None
) -> ModelRef:
    """Pin `name`. `base` replaces the base that an adapter names."""
    path = Path(name).expanduser()
    if path.is_dir():
        ref = ModelRef(str(path.resolve()), None, trust_remote_code)
    elif path.exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise ModelError(f"model: {name} is not a folder. Give a model's folder, a run folder or a hub id.")
    else:
        with explained(f"{name} at revision {revision}" if revision else name):
            commit = huggingface_hub.HfApi().resolve_revision(
                name, revision=revision, local_files_only=huggingface_hub.is_offline_mode()
            )
        ref = ModelRef(name, str(commit.resolved), trust_remote_code)
    with explained(name):
        if ref.file("config.json"):
            return ref
        adapter = ref.file(ADAPTER_CONFIG)
    if adapter is None:
        raise ModelError(f"model: {name} has no config.json, so it is not a Hugging Face model.")
    named = json.loads(adapter.read_text(encoding="utf-8"))
    base = base or locate(named["base_model_name_or_path"], named.get("revision"), trust_remote_code)
    return replace(ref, base=base)


def load_config(ref: ModelRef) -> PreTrainedConfig:
    with explained(ref.name):
        if not ref.base:
            return _as_language_model(AutoConfig.from_pretrained(ref.name, **ref.options))
        config = load_config(ref.base)
        if file := ref.file(HEAD_CONFIG):
            head = json.loads(file.read_bytes())
            config.id2label = dict(enumerate(head["labels"]))
            config.label2id = {name: index for index, name in config.id2label.items()}
            config.problem_type = head["problem_type"]
            config.architectures = ["AutoModelForSequenceClassification"]
            config.get_text_config().pad_token_id = head["pad_token_id"]
        return config


def _as_language_model(config: PreTrainedConfig) -> PreTrainedConfig:
    """`transformers` lists some multimodal models, such as Gemma 3, as causal ones, and others not."""
    kind = type(config)
    if hasattr(config, "vision_config") and not config.is_encoder_decoder:
        multimodal = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if kind in multimodal and kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            transformers.AutoModelForCausalLM.register(kind, multimodal[kind], exist_ok=True)
    return config


def load_tokenizer(ref: ModelRef) -> Any:
    """A multimodal model's processor rides along as `processor_files`, to be saved with the tokenizer."""
    with explained(ref.name):
        if ref.base and not ref.file("tokenizer_config.json"):
            return load_tokenizer(ref.base)
        tokenizer = AutoTokenizer.from_pretrained(ref.name, **ref.options)
        found = {name: ref.file(name) for name in PROCESSOR_FILES}
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # made up from the config alone
        raise ModelError(f"{ref.name} has no tokenizer files. Name a tokenizer with --tokenizer.")
    tokenizer.processor_files = {name: path.read_bytes() for name, path in found.items() if path}
    return tokenizer


_NO_NEW_HEAD = re.compile(r"\.\d+\.|embed|^lm_head\.weight$")


def load_model(
    ref: ModelRef, auto_class: Any, dtype: torch.dtype | str = torch.float32, **options: Any
) -> PreTrainedModel:
    """A plain model: an adapter is merged into its base. `options` go to `from_pretrained`."""
    if ref.base:
        from tunery.models.lora import merge_adapter  # peft takes a second to import

        if ref.file(HEAD_CONFIG):
            options = {"config": load_config(ref), "ignore_mismatched_sizes": True, **options}
        model = load_model(ref.base, auto_class, dtype, **options)
        fit_vocabulary(model, load_tokenizer(ref))
        with explained(ref.name):
            return merge_adapter(model, ref)
    config = options.get("config") or load_config(ref)
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # SDPA has no soft cap
    with explained(ref.name):
        # Hub kernels are remote code, and transformers would fetch them unasked.
        model, found = auto_class.from_pretrained(
            ref.name, dtype=dtype, use_kernels=False, **ref.options, **options | {"output_loading_info": True}
        )
    # A new head is expected. Anything else that `transformers` makes up spoils the model without a sign.
    if lacking := sorted(key for key in found["missing_keys"] if _NO_NEW_HEAD.search(key)):
        warn(
            f"{ref.name} lacks {len(lacking)} of the weights that its config.json describes, such as "
            f"{lacking[0]}. They start at random, so check that the files are complete and belong together."
        )
    return (model, found) if options.get("output_loading_info") else model


def fit_vocabulary(model: PreTrainedModel, tokenizer: Any) -> None:
    """Give added tokens their rows, starting from the mean of the others."""
    known = model.get_input_embeddings().weight.shape[0]
    if len(tokenizer) > known:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        with torch.no_grad():
            for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
                layer.weight[known:] = layer.weight[:known].mean(0, dtype=torch.float32)


def position_limit(config: PreTrainedConfig, tokenizer: Any) -> int | None:
    """The longest sequence that the model takes, if it has a limit."""
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    if limit and 0 < limit - tokenizer.model_max_length <= 2:  # RoBERTa counts two reserved positions
        return tokenizer.model_max_length
    return limit if limit and limit > 0 else None


_DROPOUT = re.compile("dropout|pdrop|layerdrop")


def set_dropout(owner: PreTrainedConfig | torch.nn.Module, rate: float) -> None:
    """Replace every rate in a config, or in a model that was built from one."""
    for part in owner.modules() if isinstance(owner, torch.nn.Module) else [owner]:
        if isinstance(part, torch.nn.Dropout):
            part.p = rate
        for key, value in vars(part).items():
            if isinstance(value, PreTrainedConfig):
                set_dropout(value, rate)
            elif (
                _DROPOUT.search(key)
                and type(value) in (int, float)
                and value != rate  # some configs allow only the integer 0
                and (rate == 0 or "layerdrop" not in key)
            ):
                setattr(part, key, rate)


def has_dropout(model: torch.nn.Module, adapters: bool = True) -> bool:
    return any(
        (isinstance(module, torch.nn.Dropout) and module.p > 0)
        or any(
            _DROPOUT.search(key) and isinstance(rate, float) and rate > 0
            for key, rate in vars(module).items()
        )
        for name, module in model.named_modules()
        if adapters or "lora_dropout" not in name
    )


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turn a failure to load `name` into its cause, and keep the library's own chatter down."""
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
                "it is no folder here and no model on the hub. Check the name; a private one needs a login."
            )
        link = link.__cause__ or link.__context__
    if isinstance(error, hub_errors.RevisionResolutionError | hub_errors.LocalEntryNotFoundError):
        return "it is no folder here and not in the cache, and the hub cannot be reached."
    if "trust_remote_code" in str(error):
        return "it runs code of its own. Read that code, then allow it with --trust-remote-code."
    if "ignore_mismatched_sizes" in str(error):
        return "its weights do not have the shapes that its config.json describes."
    return str(error).strip().partition("\n")[0] or type(error).__name__
