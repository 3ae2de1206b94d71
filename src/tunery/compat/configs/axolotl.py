"""From an Axolotl config to recipe keys."""

import os
import re
from pathlib import Path

from tunery.compat.configs.axolotl_data import read_data
from tunery.compat.configs.axolotl_table import DEFAULTS, RULES
from tunery.compat.configs.common import of_tool, unquantized
from tunery.compat.configs.config import Config, Tool, Wanted
from tunery.compat.rules import Keys, refusal
from tunery.compat.table import TRL_BETA
from tunery.compat.translation import adapter, as_simpo
from tunery.core.errors import SettingError

_METHODS = {name: name for name in ("dpo", "kto", "orpo", "simpo")}
_FAST_PLUGINS = ("CutCrossEntropyPlugin", "LigerPlugin", "KernelsPlugin")


def translate(config: Config, path: Path) -> Wanted:
    _as_trainer(config)
    wanted = Wanted("Axolotl", config, of_tool(config, path) | _method(config) | _hardware(config))
    if not config.given.keys() & {"warmup_steps", "warmup_ratio"}:
        wanted.longest_warmup = 100
    if tokens := config.words("tokens") + config.words("special_tokens.additional_special_tokens"):
        wanted.keys["new_tokens"] = tokens
    special = ("special_tokens.bos_token", "special_tokens.unk_token")
    wanted.tokens = {key: config.text(key) for key in special if config[key]}
    _weights(config, wanted)
    wanted.language_only = config.on("freeze_mm_modules") or not config["processor_type"]
    if not wanted.language_only and (wanted.all_linear or not config["adapter"]):
        wanted.images = {"train_vision": True}
    read_data(config, wanted)
    return wanted


def _as_trainer(config: Config) -> None:
    """The Trainer's flags that Axolotl sets from keys of its own."""
    if config["learning_rate"] is None and "lr" not in config.ours:
        raise SettingError("learning_rate is required in an Axolotl config.")
    if config["batch_size"] and "gradient_accumulation_steps" not in config.given:
        accumulation = config.count("batch_size") // config.count("per_device_train_batch_size")
        config.assume("gradient_accumulation_steps", accumulation)
    if "warmup_steps" in config.given:
        config.assume("warmup_ratio", 0)
    for kind in ("eval", "save"):
        if config[f"{kind}s_per_epoch"]:
            times = config.number(f"{kind}s_per_epoch") * config.number("num_train_epochs")
            config.assume(f"{kind}_strategy", "steps" if times > 1 else "epoch")
            config.assume(f"{kind}_steps", 1 / max(times, 1))
        elif config[f"{kind}_steps"]:
            config.assume(f"{kind}_strategy", "steps")
    if config["early_stopping_patience"]:
        config.assume("load_best_model_at_end", True)
    if config["pretraining_dataset"]:
        config.assume("streaming", True)
    if config["bf16"] in ("auto", "full"):
        config.assume("bf16", None)
    if config["torch_compile"] == "auto":
        config.assume("torch_compile", None)
    if config["fsdp_config"]:
        config.assume("fsdp", config["fsdp"] or True)
    used = {
        "wandb": (config.on("use_wandb") or config["wandb_project"]) and config["wandb_mode"] != "disabled",
        "mlflow": config.on("use_mlflow") or config["mlflow_tracking_uri"],
        "tensorboard": config.on("use_tensorboard"),
    }
    if not used["wandb"]:
        config.assume("wandb_log_model", None)
    elif config["wandb_mode"] == "offline" and os.environ.get("WANDB_MODE") not in ("offline", "disabled"):
        raise SettingError(
            "wandb_mode is offline, but this run would upload. Set the variable WANDB_MODE=offline."
        )
    config.assume("report_to", [name for name, on in used.items() if on] or config["report_to"])
    for key in ("wandb_project", "mlflow_tracking_uri"):
        if config[key]:
            config.notices.append(
                f"{key} turns the tracker on. For its value, set the variable {key.upper()}."
            )


def _method(config: Config) -> Keys:
    if not config["rl"]:
        return {"method": "reward" if config.on("reward_model") else "sft"}
    betas = (config.number(key) for key in ("rl_beta", "dpo_beta", "orpo_alpha") if config[key])
    keys = {"method": config.choice("rl", _METHODS), "beta": next(betas, TRL_BETA)}
    if keys["method"] == "simpo":
        return as_simpo(config) | keys | {"simpo_gamma": config.number("simpo_gamma")}
    return keys


def _hardware(config: Config) -> Keys:
    for plugin in config.words("plugins"):
        if plugin.rpartition(".")[2] not in _FAST_PLUGINS:
            raise SettingError(refusal(f"plugins: {plugin}", "Axolotl's plugins are not run."))
    if config["plugins"]:
        config.notices.append("Ignoring plugins: these only add kernels, and tunery has its own.")
    if config.on("bf16") or config.on("bfloat16"):
        return {"precision": "bf16"}
    if config.on("fp16") or config.on("float16"):
        return {"precision": "fp16"}
    return {"precision": "fp32" if config.on("float32") or config["bf16"] is not None else "auto"}


def _weights(config: Config, wanted: Wanted) -> None:
    """Which weights train, and how the others are held."""
    if config.on("load_in_8bit"):
        unquantized(config, "load_in_8bit")
    if config.on("load_in_4bit"):
        wanted.keys["quantize"] = "4bit"
    if config["adapter"] and config.choice("adapter", {"lora": "lora", "qlora": "lora"}):
        config.count("lora_alpha")  # it has no default there
        wanted.keys["lora"] = lora = adapter(config)
        wanted.all_linear = config.on("lora_target_linear")
        if isinstance(config["lora_target_modules"], str) and lora["targets"] and not wanted.all_linear:
            wanted.targets = _compiled(config, "lora_target_modules", lora.pop("targets")[0]).pattern
    elif unused := [config.said(name) for name in config.given if name.startswith("lora_")]:
        config.notices.append(f"Ignoring {', '.join(unused)}, as Axolotl does without `adapter`.")
    if patterns := config.words("unfrozen_parameters"):
        if config["adapter"] or any(re.search(r"\[\d*:\d*\]$", pattern) for pattern in patterns):
            what = "unfrozen_parameters with an adapter or a range of rows"
            raise SettingError(refusal(what, "Beside an adapter, name whole layers in lora_modules_to_save."))
        # There a full stop stands for itself, unless a plus follows.
        found = [
            _compiled(config, "unfrozen_parameters", re.sub(r"(?<!\\)\.(?!\+)", r"\\.", p)) for p in patterns
        ]
        wanted.trains = lambda name, _: any(pattern.match(name) for pattern in found)


def _compiled(config: Config, name: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise SettingError(
            f"{config.said(name)}: {pattern!r:.80} is not a regular expression: {error}."
        ) from error


TOOL = Tool("Axolotl", "base_model", ("base_model",), RULES, DEFAULTS, translate)
