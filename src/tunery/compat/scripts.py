"""What each of their scripts makes of a model and a table, as recipe keys."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from tunery.compat.command import Command, Given
from tunery.compat.rules import Keys
from tunery.compat.table import TRL_PREFERENCES
from tunery.core.errors import DataError
from tunery.core.types import Tokenizer
from tunery.data.readers import open_source
from tunery.data.schema.columns import Columns
from tunery.data.schema.shapes import ROLES
from tunery.methods.choosing import choose_method
from tunery.models.loading.pretrained import load_config, position_limit
from tunery.models.networks.classifier import has_head
from tunery.models.networks.encoder import is_encoder
from tunery.run.resolving import find_model, find_tokenizer
from tunery.settings.data import Source
from tunery.settings.recipe import Recipe


class Inputs:
    """The model and the first source of a draft recipe, without weights or tokens."""

    def __init__(self, draft: Recipe) -> None:
        self.draft = draft
        live = not isinstance(draft.model, str)
        self._model = None if live else find_model(draft.model, draft.revision, draft.trust_remote_code)
        self.config = load_config(self._model) if self._model else draft.model.config
        self.opened = open_source(draft.sources[0])
        self.row: dict[str, Any] = getattr(next(iter(self.opened.rows()), None), "fields", {})

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return find_tokenizer(self.draft, self._model)

    @property
    def has_answers(self) -> bool:
        """Whether the rows have one of TRL's shapes, which no example script reads."""
        names = self.row.keys()
        return bool(names & {"messages", "conversations"}) or {"prompt", "completion"} <= names

    @property
    def roles(self) -> set[str]:
        return set(Columns(ROLES, None).match(list(self.row)))

    def is_apart(self, source: Source) -> bool:
        """Whether to evaluate on `source` is to read other files, or another split, than training does."""
        other = open_source(source, evaluation=True)
        return (
            set(other.files).isdisjoint(self.opened.files)
            if other.files
            else other.split != self.opened.split
        )


def train_split(command: Command, draft: Recipe) -> Keys:
    """Of a folder they read the files named for training, where a recipe reads all that are not held out."""
    source = draft.sources[0]
    if command["dataset_name"] == source.path and Path(source.path).is_dir() and not source.split:
        with suppress(DataError):  # none is named so
            open_source(source.changed(split="train"))
            return {"data.split": "train"}
    return {}


def as_trl(command: Command, inputs: Inputs) -> Keys:
    row, field = inputs.row, command["dataset_text_field"] or "text"
    keys: Keys = {}
    if command["router_aux_loss_coef"] is None:
        keys |= _own_balancing(command, inputs)
    if command["max_length"] is None and not command["max_seq_length"]:  # TRL then truncates nothing
        keys["max_length"] = position_limit(inputs.config, inputs.tokenizer)
    if inputs.draft.method in TRL_PREFERENCES:
        return keys
    keys["train_on"] = "answers" if _trains_answers(command, row) else "all"
    if "input_ids" in row:
        return keys
    if not inputs.has_answers and (field in row or command["dataset_text_field"]):
        return keys | {"columns.text": field}
    if command["completion_only_loss"] is None and keys["train_on"] == "all":
        command.notices.append(
            "As in TRL, user turns are trained on too, unless you give --assistant_only_loss."
        )
    bare = isinstance(row.get("prompt"), str) and "completion" in row
    return keys | ({"bare_prompts": True} if bare else {})


def built_in_balancing(command: Given, inputs: Inputs) -> Keys:
    """A model whose config asks for its routers' logits adds that loss to its own."""
    adds = getattr(inputs.config.get_text_config(), "output_router_logits", False)
    return _own_balancing(command, inputs) if adds else {}


def _own_balancing(command: Given, inputs: Inputs) -> Keys:
    weight = getattr(inputs.config.get_text_config(), "router_aux_loss_coef", 0)
    if not weight or "balancing_loss" in command.ours:
        return {}
    command.notices.append(f"The model's own router_aux_loss_coef becomes --balancing-loss {weight}.")
    return {"balancing_loss": weight}


def _trains_answers(command: Command, row: dict[str, Any]) -> bool:
    pair, unsaid = {"prompt", "completion"} <= row.keys(), command["completion_only_loss"] is None
    completions = pair if unsaid else command.on("completion_only_loss")
    if "input_ids" in row:
        return bool(row.keys() & {"labels", "assistant_masks"}) or (completions and "completion_mask" in row)
    return command.on("assistant_only_loss") or (completions and pair)


def as_example(command: Command, inputs: Inputs) -> Keys:
    method = inputs.draft.method or _method(command, inputs)
    if method == "classify":
        keys = _classification(command, inputs)
    elif method == "sft":
        keys = _summarization(command, inputs)
    else:
        keys = _language_modelling(command, inputs, masked=method == "mlm") | _held_out(command, inputs)
    if method == "text":
        keys |= built_in_balancing(command, inputs)
    return {"method": method} | keys


def metric_name(name: str, method: str, inputs: Inputs) -> str:
    """Ours for the names that mean another thing in each script."""
    if method in ("text", "mlm") and name == "accuracy":
        return "token_accuracy"
    label = inputs.row.get(str((inputs.draft.columns or {}).get("label", "label")))
    return "f1_micro" if method == "classify" and name == "f1" and isinstance(label, list) else name


def _method(command: Command, inputs: Inputs) -> str:
    """Which script a command was for, when none of its flags tells."""
    config, row = inputs.config, inputs.row
    if config.is_encoder_decoder:
        return "sft"
    # run_clm has no --max_seq_length, and reads labelled sets such as IMDB as plain text.
    if has_head(config) or ("label" in row and (is_encoder(config) or command["max_seq_length"])):
        return "classify"
    if "text" in row or (not is_encoder(config) and inputs.roles == {"text"} and "label" not in row):
        return "mlm" if is_encoder(config) else "text"
    return choose_method([inputs.opened], config, bool(inputs.draft.rewards))[0]


def _texts(row: dict[str, Any]) -> list[str]:
    return [name for name, value in row.items() if isinstance(value, str) and name not in ("label", "id")]


def _classification(command: Command, inputs: Inputs) -> Keys:
    row, texts = inputs.row, _texts(inputs.row)
    keys: Keys = {"max_length": inputs.draft.max_length or 128}
    if "label" in row and len(texts) > 1 and not (inputs.draft.columns or command["task_name"]):
        pair = ["sentence1", "sentence2"] if {"sentence1", "sentence2"} <= row.keys() else texts
        keys["columns"] = {"text": pair[0], "text_pair": pair[1], "label": "label"}
    return keys


def _summarization(command: Command, inputs: Inputs) -> Keys:
    if not inputs.config.is_encoder_decoder:
        return {}
    keys: Keys = {} if "max_new_tokens" in inputs.draft.model_fields_set else {"max_new_tokens": 128}
    command.notices.append(
        "--max_target_length (default 128) limits generation only. Targets are truncated at max_length."
    )
    texts = _texts(inputs.row)
    if len(texts) > 1 and not (inputs.has_answers or {"prompt", "completion"} <= inputs.roles):
        keys["columns"] = {"prompt": texts[0], "completion": texts[1]}  # --text_column and the like win
        keys["columns"] |= inputs.draft.columns or {}
    return keys


def _language_modelling(command: Command, inputs: Inputs, masked: bool) -> Keys:
    keys: Keys = {"append_eos": False}
    if masked:
        keys = {"mask_rate": command["mlm_probability"] or 0.15}
    if not inputs.draft.max_length:
        limit, stated = (
            position_limit(inputs.config, inputs.tokenizer) or 1024,
            inputs.tokenizer.model_max_length,
        )
        # run_clm believes the tokenizer wherever the model has that many positions.
        keys["max_length"] = stated if stated <= limit and not masked else min(stated, limit, 1024)
    if not command.on("line_by_line"):
        keys["join_documents"] = True
    if not inputs.opened.running_text and "text" in inputs.row:
        keys["columns.text"] = "text"
    if command["max_train_samples"] or command["max_eval_samples"]:
        command.notices.append(
            "--max_train_samples and --max_eval_samples count lines or rows here, not blocks."
        )
    return keys


def _held_out(command: Command, inputs: Inputs) -> Keys:
    if command["validation_file"] or command.ours.keys() & {"eval.data", "eval.holdout"}:
        return {}
    with suppress(DataError):  # there is no such split
        split = inputs.draft.sources[0].changed(split="validation")
        if command["dataset_name"] and inputs.is_apart(split):
            return {"eval.holdout": 0}
    return {"eval.data": {}, "eval.holdout": command.number("validation_split_percentage") / 100}
