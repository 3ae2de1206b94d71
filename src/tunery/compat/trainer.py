"""The Trainer's own flags as recipe keys. Every tool that is translated is built on it."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any, get_args

from tunery.compat.command import Given
from tunery.compat.rules import Keys, refusal
from tunery.compat.table import METRIC_NAMES, PRECISIONS
from tunery.core.console import warn
from tunery.core.errors import SettingError
from tunery.settings.loading import read_yaml
from tunery.settings.recipe import TrackerName


def of_trainer(command: Given) -> Keys:
    _refuse_combinations(command)
    keys = command.renamed() | _optimizer(command) | _hardware(command) | _evaluation(command)
    return keys | _saving(command) | _destination(command) | _trackers(command)


def _refuse_combinations(command: Given) -> None:
    """Flags that are harmless or supported, except with these values or companions."""
    if command.on("shuffle_train_dataset") and command["max_train_samples"]:
        way_out = "A limit takes the first rows here: shuffle the file itself."
        raise SettingError(refusal("--shuffle_train_dataset with --max_train_samples", way_out))
    accelerator = command["accelerator_config"]
    if isinstance(accelerator, str) and Path(accelerator).is_file():
        accelerator = read_yaml(Path(accelerator))
    if isinstance(accelerator, dict) and accelerator.get("split_batches"):
        way_out = "In its place, give --batch-size, which is over all devices."
        raise SettingError(refusal("--accelerator_config with split_batches", way_out))
    if isinstance(accelerator, dict) and "num_steps" in str(accelerator.get("gradient_accumulation_kwargs")):
        way_out = "In its place, give --gradient_accumulation_steps."
        raise SettingError(refusal("--accelerator_config with num_steps", way_out))
    if command.number("eval_delay") and command.on("load_best_model_at_end"):
        warn("--eval_delay is not applied, so an earlier checkpoint may be chosen as the best.")
    if {"train", "validation"} & set(str(command["remove_splits"]).split(",")):
        way_out = "Name the splits to use, with --train_split_name and --validation_split_name."
        raise SettingError(refusal("--remove_splits with train or validation", way_out))
    if command["cache_dir"]:
        _warn_of_second_download(Path(str(command["cache_dir"])).expanduser())
    if (template := command["chat_template_path"]) and not Path(str(template)).expanduser().is_file():
        raise SettingError(
            f"--chat_template_path {template} is not a file, and another model's template is not copied. "
            "Give its chat_template.jinja, with --new-tokens and --eos_token for the tokens that it needs."
        )


def _warn_of_second_download(cache: Path) -> None:
    from huggingface_hub.constants import HF_HUB_CACHE

    for entry in (*cache.glob("models--*"), *cache.glob("datasets--*")):
        if not Path(HF_HUB_CACHE, entry.name).exists():
            warn(
                f"--cache_dir is not read, so what {cache} holds is downloaded again. "
                "To use it, set the variable HF_HUB_CACHE to that folder."
            )
            return


def _optimizer(command: Given) -> Keys:
    keys: Keys = {
        "batch_size": command.count("per_device_train_batch_size")
        * command.count("gradient_accumulation_steps"),
        "betas": [command.number("adam_beta1"), command.number("adam_beta2")],
    }
    if command.number("max_steps") > 0:
        keys["steps"] = command.count("max_steps")
    else:
        keys["epochs"] = command.number("num_train_epochs")
    warmup = command.number("warmup_steps") or min(command.number("warmup_ratio"), 0.999999)
    if warmup and command["lr_scheduler_type"] == "constant":
        command.notices.append(
            "Their `constant` schedule has no warm-up. For one, give constant_with_warmup."
        )
        warmup = 0
    return keys | {"warmup": warmup}


def _hardware(command: Given) -> Keys:
    stored = next((name for name in ("dtype", "torch_dtype") if command[name]), None)
    if command.on("bf16") or command.on("fp16"):
        precision = "bf16" if command.on("bf16") else "fp16"
    else:
        precision = command.choice(stored, PRECISIONS) if stored else "fp32"
    sharded = command["fsdp"] not in (None, False, "no_shard")
    return {"precision": precision} | ({"shard": True} if sharded else {})


def _interval(command: Given, strategy: str, steps: str, *others: str) -> Any:
    choices = {"steps": command.number(steps), "epoch": "epoch"} | dict.fromkeys(("no", *others))
    return command.choice(strategy, choices)


def evaluation_interval(command: Given) -> Any:
    strategy = "evaluation_strategy" if "evaluation_strategy" in command.given else "eval_strategy"
    return _interval(command, strategy, "eval_steps" if command.number("eval_steps") else "logging_steps")


def _evaluation(command: Given) -> Keys:
    keys: Keys = {}
    if every := evaluation_interval(command):
        keys["eval.every"] = every
    if command.on("load_best_model_at_end"):
        metric = str(command["metric_for_best_model"] or "loss").removeprefix("eval_")
        keys["eval.best"] = METRIC_NAMES.get(metric, metric)
        if command["greater_is_better"] is not None:
            keys["eval.goal"] = "max" if command.on("greater_is_better") else "min"
    elif command["metric_for_best_model"]:
        command.notices.append("Ignoring --metric_for_best_model, as there is no --load_best_model_at_end.")
    lengths = ("generation_max_length", "val_max_target_length", "max_target_length")
    if length := next((name for name in lengths if command[name]), None):
        keys["max_new_tokens"] = command.count(length)
    return keys


def _saving(command: Given) -> Keys:
    if every := _interval(command, "save_strategy", "save_steps", "best"):
        limited = command.number("save_total_limit") > 0
        return {"save.every": every, "save.keep": command.count("save_total_limit") if limited else "all"}
    command.notices.append("One checkpoint is still kept, so that the run can be resumed.")
    return {"save.keep": 1}


def _destination(command: Given) -> Keys:
    """A checkpoint wins over overwriting, as in their scripts."""
    if command.ours.keys() & {"resume", "overwrite"}:
        return {}
    checkpoint = str(command["resume_from_checkpoint"] or "false")
    if checkpoint.lower() == "false":
        return {"overwrite": True} if command.on("overwrite_output_dir") else {}
    out = Path(str(command.ours.get("out") or command["output_dir"])).expanduser().absolute()
    place = Path(checkpoint).expanduser().absolute()
    if checkpoint.lower() != "true" and place not in (out, out / "checkpoints" / "last"):
        raise SettingError(
            f"{command.said('resume_from_checkpoint')} {checkpoint}: give true to resume from the last "
            "checkpoint in the output folder, or `tunery resume RUN --checkpoint STEP --out NEW`. "
            "A Trainer's checkpoint can be the model of a new run."
        )
    return {"resume": True}


def _trackers(command: Given) -> Keys:
    known, wanted = get_args(TrackerName), command.words("report_to")
    if wanted == ["all"]:
        wanted = [name for name in known if find_spec(name)]
    if others := [name for name in wanted if name not in (*known, "none")]:
        command.notices.append(f"Not reporting to {', '.join(others)}. The trackers are {', '.join(known)}.")
    trackers = [name for name in wanted if name in known]
    return {"trackers": trackers} if trackers else {}
