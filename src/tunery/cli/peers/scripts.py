"""What each of their scripts makes of a model and a table, as recipe keys."""

from typing import Any

from transformers import PreTrainedConfig

from tunery.cli.peers.command import Command
from tunery.cli.peers.translation import Keys
from tunery.core.errors import DataError
from tunery.data.columns import Columns
from tunery.data.readers import Opened, open_source
from tunery.data.shapes import ROLES
from tunery.methods.choosing import choose_method
from tunery.models.classifier import has_head
from tunery.models.encoder import is_encoder
from tunery.settings.recipe import Recipe


def first_row(opened: Opened) -> dict[str, Any]:
    return getattr(next(iter(opened.rows()), None), "fields", {})


def has_answers(row: dict[str, Any]) -> bool:
    """Whether the row has one of TRL's shapes, which no example script reads."""
    return bool(row.keys() & {"messages", "conversations"}) or {"prompt", "completion"} <= row.keys()


def as_trl(command: Command, row: dict[str, Any]) -> Keys:
    field = command["dataset_text_field"] or "text"
    keys: Keys = {"train_on": "all"}
    completions = command["completion_only_loss"] is None or command.on("completion_only_loss")
    if command.on("assistant_only_loss") or (completions and {"prompt", "completion"} <= row.keys()):
        keys["train_on"] = "answers"
    if not has_answers(row) and "input_ids" not in row and (field in row or command["dataset_text_field"]):
        return keys | {"columns.text": field}
    if completions and keys["train_on"] == "all":
        command.notices.append(
            "As in TRL, users' turns are trained too, unless you give --assistant_only_loss."
        )
    if isinstance(row.get("prompt"), str):
        command.notices.append(
            "A prompt goes through the model's chat template, if it has one. TRL would not apply it."
        )
    return keys


def as_example(
    command: Command, draft: Recipe, config: PreTrainedConfig, opened: Opened, row: dict[str, Any]
) -> Keys:
    method = draft.method or _method(command, draft, config, opened, row)
    keys: Keys = {"method": method}
    texts = [name for name, value in row.items() if isinstance(value, str) and name not in ("label", "id")]
    if method == "classify":
        keys["max_length"] = draft.max_length or 128
        if "label" in row and len(texts) > 1 and not (draft.columns or command["task_name"]):
            pair = ["sentence1", "sentence2"] if {"sentence1", "sentence2"} <= row.keys() else texts
            keys["columns"] = {"text": pair[0], "text_pair": pair[1], "label": "label"}
    elif method == "sft":
        known = has_answers(row) or {"prompt", "completion"} <= _roles(row)
        if len(texts) > 1 and config.is_encoder_decoder and not known:
            keys["columns"] = {"prompt": texts[0], "completion": texts[1]}  # --text_column and the like win
            keys["columns"] |= draft.columns or {}
    else:
        keys |= _language_modelling(command, draft, opened, row)
    return keys


def _roles(row: dict[str, Any]) -> set[str]:
    return set(Columns(ROLES, None).match(list(row)))


def _method(
    command: Command, draft: Recipe, config: PreTrainedConfig, opened: Opened, row: dict[str, Any]
) -> str:
    """Which script a command was for, when none of its flags tells."""
    if config.is_encoder_decoder:
        return "sft"
    # run_clm has no --max_seq_length, and reads labelled sets such as IMDB as plain text.
    if has_head(config) or ("label" in row and (is_encoder(config) or command["max_seq_length"])):
        return "classify"
    if "text" in row or (not is_encoder(config) and _roles(row) == {"text"} and "label" not in row):
        return "mlm" if is_encoder(config) else "text"
    return choose_method(draft, [opened], config)[0]


def _language_modelling(command: Command, draft: Recipe, opened: Opened, row: dict[str, Any]) -> Keys:
    keys: Keys = {}
    if not opened.running_text:
        command.notices.append("Each row is a document here, and does not see the row before it.")
        if "text" in row:
            keys["columns.text"] = "text"
    if command["max_train_samples"] or command["max_eval_samples"]:
        command.notices.append(
            "--max_train_samples and --max_eval_samples count lines or rows here, not blocks."
        )
    if command["validation_file"]:
        return keys
    if _has_validation_split(draft):
        return keys | {"eval.holdout": 0}
    keys |= {"eval.data": {}, "eval.holdout": command.number("validation_split_percentage") / 100}
    return keys | ({"eval.best": draft.eval.best.rpartition("/")[2]} if draft.eval.best else {})


def _has_validation_split(draft: Recipe) -> bool:
    source = draft.sources[0].model_copy(update={"split": "validation"})
    try:
        return bool(open_source(source, evaluation=True).features)
    except DataError:
        return False
