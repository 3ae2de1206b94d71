"""The rest of the translation: what depends on the model, the data or the launcher."""

import bisect
import math

import yaml
from transformers import PreTrainedConfig

from tunery.cli.peers.command import Command
from tunery.cli.peers.translation import INTERVALS, Keys, drafted
from tunery.core.console import notice, silenced
from tunery.core.errors import DataError
from tunery.data.readers import Opened, open_source
from tunery.devices.joining import given_place
from tunery.methods.choosing import choose_method
from tunery.models.loading import load_config
from tunery.run.job import Job, new_job
from tunery.run.resolving import find_model
from tunery.settings.loading import merge
from tunery.settings.recipe import Recipe

_SCRIPTS = {"trl": "TRL's SFT script", "examples": "a transformers example script"}
_PACKED_AT_A_TIME = 1000
"""The rows that TRL packs together."""


def settle(command: Command, keys: Keys) -> Keys:
    """The whole recipe, which is printed with the command's notices."""
    place, draft = given_place(), drafted(command, keys)
    with silenced():  # the run says all this again
        model = find_model(draft.model, draft.revision, draft.trust_remote_code)
        config, opened = load_config(model), open_source(draft.sources[0])
        keys = keys | (_as_trl if command.script == "trl" else _as_example)(command, draft, config, opened)
        if "lora" in keys and "targets" not in keys["lora"]:
            keys["lora"] |= {"targets": _usual_targets(config)}
        keys["batch_size"] *= place.size if place else draft.devices
        if command.on("packing"):
            blocks, per_block = keys["batch_size"], _examples_per_block(new_job(drafted(command, keys)))
            keys["batch_size"] = round(blocks * per_block)
            command.notices.append(
                f"With --packing a batch is {blocks} blocks. One holds {per_block:.1f} examples on average, "
                f"so batch_size is {keys['batch_size']}."
            )
        for key in INTERVALS:
            if isinstance(share := keys.get(key), float) and share < 1:
                keys[key] = math.ceil(share * new_job(drafted(command, keys)).steps)
    settings = merge(merge({}, {key: value for key, value in keys.items() if value != {}}), command.ours)
    if not (place and place.rank):
        for line in command.notices:
            notice(line)
        recipe = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, default_flow_style=None)
        notice(f"# The same job as a recipe, with the defaults of {_SCRIPTS[command.script]}:\n{recipe}")
    return settings


def _as_trl(command: Command, draft: Recipe, config: PreTrainedConfig, opened: Opened) -> Keys:
    columns = _columns(opened)
    completions = command["completion_only_loss"] is None or command.on("completion_only_loss")
    if command.on("assistant_only_loss") or (completions and {"prompt", "completion"} <= columns):
        return {"train_on": "answers"}
    if completions and not columns & {"text", command["dataset_text_field"]}:
        command.notices.append(
            "As in TRL, users' turns are trained too. --assistant_only_loss leaves them out."
        )
    return {"train_on": "all"}


def _as_example(command: Command, draft: Recipe, config: PreTrainedConfig, opened: Opened) -> Keys:
    method = draft.method or (
        "sft" if config.is_encoder_decoder else choose_method(draft, [opened], config)[0]
    )
    if not draft.method and method == "sft" and not config.is_encoder_decoder and "text" in _columns(opened):
        method = "text"
    keys: Keys = {"method": method}
    if method == "classify" and not draft.max_length:
        keys["max_length"] = 128
    if method in ("text", "mlm"):
        if not opened.running_text:
            command.notices.append("Each row is a document here, and does not see the row before it.")
        if not command["validation_file"]:
            if _has_validation_split(draft):
                keys["eval.holdout"] = 0
            else:
                keys |= {"eval.data": {}, "eval.holdout": command.number("validation_split_percentage") / 100}
                if draft.eval.best:
                    keys["eval.best"] = draft.eval.best.rpartition("/")[2]
    return keys


def _has_validation_split(draft: Recipe) -> bool:
    source = draft.sources[0].model_copy(update={"split": "validation"})
    try:
        return bool(open_source(source, evaluation=True).features)
    except DataError:
        return False


def _columns(opened: Opened) -> set[str]:
    return set(getattr(next(iter(opened.rows()), None), "fields", ()))


def _usual_targets(config: PreTrainedConfig) -> list[str] | None:
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as usual  # it takes a second

    return list(usual[config.model_type]) if config.model_type in usual else None


def _examples_per_block(job: Job) -> float:
    """Under best-fit decreasing, for an even sample of each source."""
    size, lengths = job.recipe.max_length or 0, []
    for store in job.stores["train"].values():
        lengths += store.lengths()[:: math.ceil(len(store) / _PACKED_AT_A_TIME)].clip(max=size).tolist()
    rooms: list[int] = []
    for length in sorted(lengths, reverse=True):
        fitting = bisect.bisect_left(rooms, length)
        bisect.insort(rooms, (rooms.pop(fitting) if fitting < len(rooms) else size) - length)
    return len(lengths) / len(rooms)
