"""From a LLaMA-Factory config to recipe keys."""

import math
import re
from collections.abc import Callable
from pathlib import Path

from tunery.compat.configs.common import of_tool, unquantized
from tunery.compat.configs.config import Config, Tool, Wanted
from tunery.compat.configs.dataset_info import read_sources
from tunery.compat.configs.llamafactory_table import DEFAULTS, RULES
from tunery.compat.rules import Keys, refusal
from tunery.compat.translation import adapter
from tunery.core.errors import SettingError

_STAGES = {"sft": "sft", "pt": "text", "rm": "reward", "dpo": "dpo", "kto": "kto"}
_LOSSES = {"sigmoid": "dpo", "orpo": "orpo", "simpo": "simpo"}
_MARKS = ("stage", "finetuning_type", "dataset", "dataset_dir", "cutoff_len", "lora_rank", "lora_target")


def translate(config: Config, path: Path) -> Wanted:
    if "do_train" in config.given and not config.on("do_train"):
        raise SettingError(
            "Without do_train LLaMA-Factory only evaluates. Set it, or use `tunery eval MODEL`."
        )
    if config.on("pure_bf16"):
        config.assume("bf16", True)
    if config["early_stopping_steps"]:
        config.assume("load_best_model_at_end", True)
    keys = of_tool(config, path) | _method(config) | {"bad_rows": "skip"}
    keys |= _tokens(config, keys["method"]) | _weights(config) | _data(config, path, keys["method"])
    wanted = Wanted("LLaMA-Factory", config, keys, held_out=config.number("val_size"))
    if keys["method"] != "text":
        wanted.template = config.text("template")
    wanted.all_linear = config["lora_target_modules"] == ["all-linear"]
    resized = config.on("resize_vocab") or "new_tokens" in keys
    wanted.embeddings = resized and not config["lora_modules_to_save"]
    if config["finetuning_type"] == "freeze":
        wanted.trains = _unfrozen(config)
    _images(config, wanted)
    return wanted


def _images(config: Config, wanted: Wanted) -> None:
    encoder, projector = config.on("freeze_vision_tower"), config.on("freeze_multi_modal_projector")
    wanted.language_only = encoder and projector
    if wanted.trains and not wanted.language_only:
        what = "finetuning_type freeze with trainable vision layers"
        raise SettingError(
            refusal(what, "Give finetuning_type full, and list the frozen layers in --freeze.")
        )
    if "image_max_pixels" in config.given or any(
        "images" in s.get("format", ()) for s in wanted.keys["data"]
    ):
        wanted.images["image_size"] = math.isqrt(config.count("image_max_pixels"))
    if not encoder:
        wanted.images["train_vision"] = True
        if projector:
            config.notices.append(
                "freeze_multi_modal_projector: the projector always trains with the vision encoder."
            )


def _method(config: Config) -> Keys:
    method = config.choice("stage", _STAGES)
    if method not in ("dpo", "kto"):
        return {"method": method}
    keys = {"method": config.choice("pref_loss", _LOSSES) if method == "dpo" else method}
    gamma = {"simpo_gamma": config.number("simpo_gamma")} if keys["method"] == "simpo" else {}
    return keys | {"beta": config.number("pref_beta")} | gamma


def _tokens(config: Config, method: str) -> Keys:
    keys: Keys = {}
    if tokens := config.names("add_tokens") + config.names("add_special_tokens"):
        keys["new_tokens"] = tokens
    if args := {
        key: config.on(key) for key in ("enable_thinking", "preserve_thinking") if key in config.given
    }:
        keys["template_args"] = args
    if args.get("enable_thinking") is False:
        config.notices.append("enable_thinking: reasoning that the rows hold is not removed here.")
    if config.on("neat_packing") or (method == "text" and config["packing"] is None):
        config.assume("packing", True)
    if method == "text":
        return keys | {"join_documents": config.on("packing")}
    if config.on("packing") and not config.on("neat_packing"):
        config.notices.append("packing: examples never attend to each other here, as with neat_packing.")
    if method == "sft":
        last = "last" if config.on("mask_history") else "answers"
        keys["train_on"] = "all" if config.on("train_on_prompt") else last
    return keys


def _weights(config: Config) -> Keys:
    keys: Keys = {}
    if config["quantization_bit"]:
        config.assume("quantization_bit", str(config["quantization_bit"]))
        if config.choice("quantization_bit", {"4": True, "8": False}):
            keys["quantize"] = "4bit"
        else:
            unquantized(config, "quantization_bit 8")
    if config.choice("finetuning_type", {"lora": True, "full": False, "freeze": False}):
        targets = config.names("lora_target_modules")
        config.assume("lora_target_modules", ["all-linear"] if targets == ["all"] else targets)
        config.assume("lora_modules_to_save", config.names("lora_modules_to_save"))
        keys["lora"] = adapter(config)
        if not config["lora_alpha"]:  # twice the rank in both, also where --lora.rank changes that
            del keys["lora"]["alpha"]
    elif unused := [config.said(name) for name in config.given if name.startswith("lora_")]:
        config.notices.append(f"Ignoring {', '.join(unused)}, as finetuning_type is not lora.")
    return keys


def _unfrozen(config: Config) -> Callable[[str, int], bool]:
    """The last layers, or the first for a negative count."""
    count, extra = config.number("freeze_trainable_layers"), config.names("freeze_extra_modules")
    parts = tuple("" if part == "all" else part for part in config.names("freeze_trainable_modules"))

    def trains(name: str, layers: int) -> bool:
        if not (inside := re.search(r"\.(\d+)\.(.*)", name)):
            return any(module in name for module in extra)
        number = int(inside[1])
        return inside[2].startswith(parts) and (number >= layers - count if count > 0 else number < -count)

    return trains


def _data(config: Config, path: Path, method: str) -> Keys:
    if not config["dataset"] and "data" not in config.ours:
        raise SettingError("There is no data to train on. Give `dataset`, or --data.")
    limit = {"limit": config.count("max_samples")} if config["max_samples"] else {}
    keys: Keys = {}
    for name, key in (("dataset", "data"), ("eval_dataset", "eval.data")):
        try:
            keys[key] = [source | limit for source in read_sources(config, name, path, method)]
        except SettingError:
            if key not in config.ours:  # otherwise these rows are not read
                raise
            keys[key] = [{"path": "", **limit}]
    if config["mix_strategy"] != "concat" and len(keys["data"]) > 1:
        weights = config.names("interleave_probs")
        if len(weights) != len(keys["data"]):
            raise SettingError(
                refusal("mix_strategy without a share for each data set", "Give interleave_probs.")
            )
        keys["data"] = [
            source | {"weight": weight} for source, weight in zip(keys["data"], weights, strict=True)
        ]
        config.notices.append("mix_strategy: the shares are kept, and an epoch is as long as all data sets.")
    if method == "text" and any(str(source["path"]).endswith(".txt") for source in keys["data"]):
        keys["documents"] = "line"
    return keys


TOOL = Tool("LLaMA-Factory", "model_name_or_path", _MARKS, RULES, DEFAULTS, translate)
