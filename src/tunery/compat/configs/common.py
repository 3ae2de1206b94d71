"""What Axolotl and LLaMA-Factory mean alike."""

import re
from pathlib import Path

from tunery.compat.configs.config import Config
from tunery.compat.rules import Alias, Combined, Ignored, Key, Keys, Refused, Rule, by_name, refusal
from tunery.compat.table import OPTIMIZERS, RULES, TRAINER
from tunery.compat.trainer import of_trainer
from tunery.core.errors import SettingError
from tunery.settings.loading import read_yaml

SHARED: dict[str, Rule] = {
    **{name: rule for name, rule in TRAINER.items() if name not in ("dataset_name", "dataset_config")},
    **{name: RULES[name] for name in ("cache_dir", "tokenizer_name")},
    **by_name(
        {
            "lora_r lora_alpha lora_dropout lora_target_modules lora_modules_to_save": Combined("lora"),
            "use_dora use_rslora": Combined("lora"),
            "packing": Combined("batch_size"),
            "optim": Key("optimizer", OPTIMIZERS | {"adamw_torch_4bit": "adamw8bit"}),
            "deepspeed": Combined("shard"),
            "simpo_gamma": Combined("simpo_gamma"),
            "loraplus_lr_ratio": Refused("An adapter's matrices share one learning rate."),
            "loraplus_lr_embedding": Ignored("it only matters with loraplus_lr_ratio"),
            "fp8": Refused("Give --precision bf16 and --fp8 false."),
        }
    ),
}
NO_ADAPTER = Refused("To continue an adapter, give it as --model and set this key to null.")
FOUR_BITS = Ignored("4-bit weights are stored in one way, as NF4")
IN_TRACKER = Ignored("set it with the tracker's own variables, such as WANDB_PROJECT")
MAX_LENGTH = Alias("max_seq_length")
_STOCK_DEEPSPEED = re.compile(r"(?:zero|ds_z)([0-3])\w*\.json")


def of_tool(config: Config, path: Path) -> Keys:
    if config["optim"] == "adamw_torch_4bit":
        config.notices.append(
            f"{config.said('optim')} adamw_torch_4bit: AdamW's state is kept in 8 bits here."
        )
    return of_trainer(config) | _deepspeed(config, path)


def unquantized(config: Config, name: str) -> None:
    config.notices.append(
        f"{name}: the frozen weights are not quantized to 8 bits here, and take twice that memory. "
        "For less, give --quantize 4bit."
    )


def beside(name: str, config_file: Path) -> Path:
    """These tools are run from their repository's root, which is above their configs."""
    path = Path(name).expanduser()
    places = [path, *(folder / path for folder in config_file.absolute().parents[:3])]
    return next((place for place in places if place.exists()), path)


def _deepspeed(config: Config, path: Path) -> Keys:
    """Its stages are ways to shard, but its file can replace the optimizer too."""
    given = config["deepspeed"]
    if not given:
        return {}
    if not isinstance(given, dict):
        if (file := beside(str(given), path)).is_file():
            given = read_yaml(file)
        elif stock := _STOCK_DEEPSPEED.fullmatch(file.name):
            given = {"zero_optimization": {"stage": int(stock[1])}}
        else:
            raise SettingError(
                f"deepspeed: there is no file {file}, which may set the optimizer. Check the path."
            )
    for key in ("optimizer", "scheduler", "gradient_clipping", "train_batch_size"):
        if given.get(key, "auto") != "auto" and not (key == "optimizer" and _follows_config(given[key])):
            way_out = "Set it in the config, and make it 'auto' in DeepSpeed's file."
            raise SettingError(refusal(f"deepspeed's {key}", way_out))
    config.notices.append(
        "deepspeed is not used: weights are sharded under its stage 3, or if the model does not fit."
    )
    zero = given.get("zero_optimization")
    return {"shard": True} if isinstance(zero, dict) and zero.get("stage") == 3 else {}


def _follows_config(optimizer: object) -> bool:
    if not isinstance(optimizer, dict) or not isinstance(values := optimizer.get("params", {}), dict):
        return False
    return optimizer.get("type") == "AdamW" and all(value == "auto" for value in values.values())
