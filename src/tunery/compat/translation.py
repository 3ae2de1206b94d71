"""From their flags to recipe keys, as far as the command alone decides them."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any, get_args

from tunery.compat import streaming
from tunery.compat.command import Command, Given
from tunery.compat.rules import Keys, refusal
from tunery.compat.table import GLUE, GLUE_TASKS, METRIC_NAMES, PRECISIONS, SCRIPT_METHODS
from tunery.core.console import warn
from tunery.core.errors import SettingError
from tunery.settings.loading import make_recipe, merge, read_yaml
from tunery.settings.recipe import Recipe, TrackerName

INTERVALS = ("eval.every", "save.every")


def translate(command: Command) -> Keys:
    """Dotted keys. `batch_size` is one process's, and an interval may still be a share of the run."""
    keys = of_trainer(command) | _method(command) | _data(command) | _lora(command)
    if command.script == "trl" and command["bf16"] is None and not command.on("fp16"):
        keys["precision"] = "auto"  # TRL's default is bf16, which would crawl where it is only emulated
    if command.on("shuffle_dataset") or command.on("shuffle_train_dataset"):
        keys["shuffle"] = True  # even with a sequential sampler
    draft = drafted(command, keys)  # to refuse before torch is imported
    return keys | streaming.first_limits(command, keys, draft) if streaming.is_on(command) else keys


def of_trainer(command: Given) -> Keys:
    """What every tool that is built on the Trainer leaves to it."""
    _refuse_combinations(command)
    keys = command.renamed() | _optimizer(command) | _hardware(command) | _evaluation(command)
    return keys | _saving(command) | _trackers(command)


def drafted(command: Given, keys: Keys) -> Recipe:
    """The recipe so far, without its intervals."""
    known = {key: value for key, value in keys.items() if key not in INTERVALS}
    return make_recipe(merge(merge({}, known), command.ours))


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
        warn("--eval_delay is not applied, so an earlier evaluation can be the best too.")
    if {"train", "validation"} & set(str(command["remove_splits"]).split(",")):
        way_out = "Name the splits to use, with --train_split_name and --validation_split_name."
        raise SettingError(refusal("--remove_splits with train or validation", way_out))
    if command["cache_dir"]:
        _warn_of_second_download(Path(str(command["cache_dir"])).expanduser())
    if (template := command["chat_template_path"]) and not Path(str(template)).expanduser().is_file():
        raise SettingError(
            f"--chat_template_path {template} is no file, and another model's template is not copied. "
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


def _method(command: Command) -> Keys:
    if command.script == "trl":
        return {"method": "sft"}
    said = "do_train" in command.given or command.on("do_eval") or command.on("do_predict")
    if said and not command.on("do_train"):
        raise SettingError(
            "Without --do_train that script only evaluates. Add it, or use `tunery eval MODEL`."
        )
    found = [method for method, flags in SCRIPT_METHODS.items() if command.given.keys() & flags]
    return {"method": found[0]} if found else {}


def _data(command: Command) -> Keys:
    keys: Keys = {}
    task = command["task_name"] and str(command["task_name"]).lower()
    if task and task not in GLUE_TASKS:
        raise SettingError(f"--task_name {task} is not supported. Give one of: {', '.join(GLUE_TASKS)}.")
    if task:
        keys["task"] = "regression" if task == "stsb" else "single_label"
    sets: dict[str, Keys] = {}
    if command["train_file"] and command["dataset_name"]:
        raise SettingError("--train_file is not read where there is a --dataset_name. Give one of them.")
    if command["train_file"]:
        train = {"path": command["train_file"]}
    else:
        config = task or command["dataset_config_name"] or command["dataset_config"]
        hub = {"path": GLUE if task else command["dataset_name"], "config": config}
        train = hub | {"split": command["dataset_train_split"] or command["train_split_name"]}
        splits = [command["dataset_test_split"] or command["validation_split_name"]]
        splits = ["validation_matched", "validation_mismatched"] if task == "mnli" else splits
        if hub["path"] and evaluates(command) and not command.ours.keys() & {"eval.data", "eval.holdout"}:
            sets = {split or "validation": hub | {"split": split} for split in splits}
    if command["validation_file"]:
        sets = {"validation": {"path": command["validation_file"]}}
    if train["path"]:
        keys["data"] = _source(train, command.number("max_train_samples"))
    elif "data" not in command.ours:
        raise SettingError("There is no data to train on. Give --train_file, --dataset_name or --task_name.")
    if sets:
        keys["eval.data"] = {
            name: _source(found, command.number("max_eval_samples")) for name, found in sets.items()
        }
    if names := command["text_column_names"]:
        keys["columns.text"] = [name.strip() for name in str(names).split(",")]
        if len(keys["columns.text"]) > 1:
            command.notices.append("--text_column_names are joined by a blank line here.")
    elif command["remove_columns"]:
        raise SettingError(
            "--remove_columns: name the columns to train on instead, with --text_column_names."
        )
    return keys


def _source(settings: Keys, limit: object) -> Keys:
    return {key: value for key, value in (settings | {"limit": limit or None}).items() if value is not None}


def _optimizer(command: Given) -> Keys:
    keys: Keys = {
        "batch_size": command.count("per_device_train_batch_size")
        * command.count("gradient_accumulation_steps")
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
    elif warmup:
        keys["warmup"] = warmup
    if command.given.keys() & {"adam_beta1", "adam_beta2"}:
        keys["betas"] = [command.number("adam_beta1"), command.number("adam_beta2")]
    return keys


def _lora(command: Command) -> Keys:
    if not command.on("use_peft"):
        if unused := [
            f"--{name}" for name in command.given if name.startswith(("lora_", "use_dora", "use_rslora"))
        ]:
            command.notices.append(f"Ignoring {', '.join(unused)}, as TRL does without --use_peft.")
        return {}
    return {"lora": adapter(command)}


def adapter(command: Given) -> Keys:
    lora: Keys = {"rank": command.count("lora_r")}
    lora |= {"alpha": command.number("lora_alpha"), "dropout": command.number("lora_dropout")}
    if targets := command.words("lora_target_modules"):
        lora["targets"] = None if targets == ["all-linear"] else targets
    if trained := command.words("lora_modules_to_save"):
        lora["train"] = trained
    return lora | {key: True for key in ("dora", "rslora") if command.on(f"use_{key}")}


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


def _evaluation_interval(command: Given) -> Any:
    strategy = "evaluation_strategy" if "evaluation_strategy" in command.given else "eval_strategy"
    return _interval(command, strategy, "eval_steps" if command.number("eval_steps") else "logging_steps")


def evaluates(command: Command) -> bool:
    return bool(_evaluation_interval(command)) or (command.script == "examples" and command.on("do_eval"))


def _evaluation(command: Given) -> Keys:
    keys: Keys = {}
    if every := _evaluation_interval(command):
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
    command.notices.append("One checkpoint is kept all the same, so that the run can be resumed.")
    return {"save.keep": 1}


def _trackers(command: Given) -> Keys:
    known, wanted = get_args(TrackerName), command.words("report_to")
    if wanted == ["all"]:
        wanted = [name for name in known if find_spec(name)]
    if others := [name for name in wanted if name not in (*known, "none")]:
        command.notices.append(f"Not reporting to {', '.join(others)}. The trackers are {', '.join(known)}.")
    trackers = [name for name in wanted if name in known]
    return {"trackers": trackers} if trackers else {}
