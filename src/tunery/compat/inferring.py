"""The rest of the translation: what depends on the model, the data or the launcher."""

import bisect
import math
from typing import Any

import yaml
from transformers import PreTrainedConfig

from tunery.compat import scripts, streaming
from tunery.compat.command import Command, Given
from tunery.compat.rules import Keys
from tunery.compat.translation import INTERVALS, drafted, evaluates, translate
from tunery.core.console import notice, silenced
from tunery.devices.accelerators import find_device_type
from tunery.devices.distributed.rendezvous import given_place
from tunery.run.job import Job, new_job
from tunery.settings.data import Source
from tunery.settings.hardware import Hardware
from tunery.settings.loading import as_plain, make_recipe, merge

_SCRIPTS = {"trl": "TRL's script", "examples": "a transformers example script"}
_SAMPLE = 1000
"""As many rows as TRL packs together."""


def settle(command: Command, keys: Keys) -> Keys:
    """The whole recipe, which is printed with the command's notices."""
    with silenced():  # the run says all this again
        split = scripts.train_split(command, drafted(command, keys))
        inputs = scripts.Inputs(drafted(command, keys | split))
        if command.guessed and not inputs.config.is_encoder_decoder and inputs.has_answers:
            keys = translate(command := Command(command.values, "trl"))
        keys = (
            keys
            | split
            | (scripts.as_trl if command.script == "trl" else scripts.as_example)(command, inputs)
        )
        keys |= _evaluation(command, keys, inputs)
        if "lora" in keys and "targets" not in keys["lora"]:
            keys["lora"] |= {"targets": usual_targets(inputs.config)}
        if "batch_size" not in command.ours:
            keys["batch_size"] = batch_size(command, keys, command.on("packing"), command.on("line_by_line"))
    scoring = drafted(command, keys).eval
    if evaluates(command) and not scoring.data and scoring.holdout is None:
        command.notices.append(
            "There is nothing to evaluate on. Give --eval.data FILE or --eval.holdout 0.1."
        )
    return finish(command, keys, f"command as a recipe, with the defaults of {_SCRIPTS[command.script]}")


def finish(command: Given, keys: Keys, title: str) -> Keys:
    """What waits for the batch size: how far to stream, and the intervals that are shares of the run."""
    with silenced():
        if streaming.follows_steps(command, draft := drafted(command, keys)):
            keys["data.limit"] = streaming.enough_rows(command, draft, new_job)
        if streaming.is_on(command) and keys.get("eval.data"):
            streaming.note_evaluation(command, keys["eval.data"])
        for key in INTERVALS:
            if isinstance(share := keys.get(key), float) and share < 1:
                keys[key] = math.ceil(share * new_job(drafted(command, keys)).steps)
    settings = merge(merge({}, {key: value for key, value in keys.items() if value != {}}), command.ours)
    settings = _with_numbers(settings, as_plain(make_recipe(settings)))
    if not ((place := given_place()) and place.rank):
        for line in command.notices:
            notice(line)
        text = yaml.safe_dump(
            as_plain(settings), sort_keys=False, allow_unicode=True, default_flow_style=None
        )
        notice(f"# The {title}:\n{text}")
    return settings


def _evaluation(command: Command, keys: Keys, inputs: scripts.Inputs) -> Keys:
    """Data that has no splits, or only one, is not evaluated on the rows that it trains on."""
    sets = keys.get("eval.data", {})
    if not command["validation_file"]:
        sets = {
            name: source
            for name, source in sets.items()
            if (inputs.opened.split and "split" in source) or inputs.is_apart(Source(**source))
        }
    if "eval.best" not in keys:
        return {"eval.data": sets}
    first_set = "".join(f"{name}/" for name in list(sets)[:1])
    metric = scripts.metric_name(keys["eval.best"], keys["method"], inputs)
    return {"eval.data": sets, "eval.best": first_set + metric}


def usual_targets(config: PreTrainedConfig) -> list[str] | None:
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as usual  # it takes a second

    return list(usual[config.model_type]) if config.model_type in usual else None


def batch_size(command: Given, keys: Keys, packed: bool, by_line: bool) -> int:
    """Over all processes, and in examples where theirs counts `packed` blocks or goes `by_line`."""
    draft = drafted(command, keys)
    theirs = keys["batch_size"] * _processes(command, draft)
    if packed:
        ratio = _examples_per_block(new_job(draft))
        said = f"With {command.said('packing')} a batch is {theirs} blocks. "
        said += f"One holds {ratio:.1f} examples on average"
    elif by_line:
        ratio = 1 / _documents_per_example(new_job(draft))
        said = f"Their batch is {theirs} lines. An example holds {1 / ratio:.1f} on average"
    else:
        return theirs
    ours = max(1, round(theirs * ratio))
    command.notices.append(f"{said}, so batch_size is {ours}.")
    return ours


def _processes(command: Given, draft: Hardware) -> int:
    if place := given_place():
        return place.size
    device_type = find_device_type(draft.device)
    if draft.devices == 1 and device_type.kind != "cpu" and (count := device_type.count()) > 1:
        command.notices.append(
            f"Their script would use all {count} devices, and a batch on each. Give --devices {count}."
        )
    return draft.devices


def _examples_per_block(job: Job) -> float:
    """Under best-fit decreasing, for an even sample of each source."""
    size, lengths = job.recipe.max_length or 0, []
    for store in job.stores["train"].values():
        lengths += store.lengths()[:: math.ceil(len(store) / _SAMPLE)].clip(max=size).tolist()
    rooms: list[int] = []
    for length in sorted(lengths, reverse=True):
        fitting = bisect.bisect_left(rooms, length)
        bisect.insort(rooms, (rooms.pop(fitting) if fitting < len(rooms) else size) - length)
    return len(lengths) / len(rooms)


def _documents_per_example(job: Job) -> float:
    counts = [
        len(store[index].parts)
        for store in job.stores["train"].values()
        for index in range(0, len(store), math.ceil(len(store) / _SAMPLE))
    ]
    return sum(counts) / len(counts)


def _with_numbers(given: object, checked: object) -> Any:
    """Flags are text until the recipe has read them."""
    if isinstance(given, dict) and isinstance(checked, dict):
        return {key: _with_numbers(value, checked.get(key)) for key, value in given.items()}
    return checked if isinstance(given, str) and isinstance(checked, int | float) else given
