"""From their flags to recipe keys, as far as the command alone decides them."""

from tunery.compat import streaming
from tunery.compat.command import Command, Given
from tunery.compat.rules import Keys, refusal
from tunery.compat.table import GLUE, GLUE_TASKS, SCRIPT_METHODS, TRL_BETA, TRL_LOSSES, TRL_PREFERENCES
from tunery.compat.trainer import evaluation_interval, of_trainer
from tunery.core.errors import SettingError
from tunery.settings.loading import make_recipe, merge
from tunery.settings.recipe import Recipe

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


def drafted(command: Given, keys: Keys) -> Recipe:
    """The recipe so far, without its intervals."""
    known = {key: value for key, value in keys.items() if key not in INTERVALS}
    return make_recipe(merge(merge({}, known), command.ours))


def _method(command: Command) -> Keys:
    if command.script == "trl":
        return _trl_method(command)
    said = "do_train" in command.given or command.on("do_eval") or command.on("do_predict")
    if said and not command.on("do_train"):
        raise SettingError(
            "Without --do_train that script only evaluates. Add it, or use `tunery eval MODEL`."
        )
    found = [method for method, flags in SCRIPT_METHODS.items() if command.given.keys() & flags]
    return {"method": found[0]} if found else {}


def _trl_method(command: Command) -> Keys:
    """A command lacks the name of TRL's script, so --method says it where no flag does."""
    loss, ours = command["loss_type"], command.ours
    marks = {"kto": {"desirable_weight", "undesirable_weight"}, "simpo": {"simpo_gamma"}}
    told = next((name for name, keys in marks.items() if loss == name or keys & ours.keys()), "sft")
    method = str(ours.get("method") or told)
    if loss and loss not in TRL_LOSSES.get(method, ()):
        way_out = (
            "If the command is for dpo, give --method dpo." if method == "sft" else "tunery lacks that loss."
        )
        raise SettingError(refusal(f"--loss_type {loss} under {method}", way_out))
    if method not in TRL_PREFERENCES:
        return {"method": "sft"}
    keys: Keys = {"method": method, "beta": TRL_BETA} | (
        {} if "learning_rate" in command.given else {"lr": 1e-6}
    )
    if method == "kto" and "train_sampling_strategy" not in command.given:
        keys["shuffle"] = False
    return keys | (as_simpo(command) if method == "simpo" else {})


def as_simpo(command: Given) -> Keys:
    """TRL's SimPO is a loss of its CPO trainer, and has that one's defaults."""
    if command["cpo_alpha"] is None:
        what = f"{command.said('cpo_alpha')}, which defaults to 1,"
        raise SettingError(refusal(what, "For SimPO without a supervised term, set it to 0."))
    return {"simpo_gamma": 0.5}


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


def evaluates(command: Command) -> bool:
    return bool(evaluation_interval(command)) or (command.script == "examples" and command.on("do_eval"))
