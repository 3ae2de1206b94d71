"""Whose settings a file and its flags are, and the recipe that they come to."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunery.compat.command import Command, is_ours
from tunery.compat.configs import axolotl, llamafactory
from tunery.compat.rules import Alias, Combined, Key, Keys, Rules
from tunery.compat.table import RULES
from tunery.compat.translation import translate
from tunery.core.errors import SettingError
from tunery.settings.loading import merge, read_yaml

_TOOLS = (axolotl.TOOL, llamafactory.TOOL)
_SCRIPTS_DATA = {"dataset_name", "train_file", "task_name"}
"""A command that names its data so is a script's, even with a stray key of LLaMA-Factory's."""


def read_settings(path: str | os.PathLike[str] | None, flags: Mapping[str, Any]) -> Keys:
    """The file with `flags` over it. Most errors are raised before torch is imported."""
    file = read_yaml(Path(path)) if path else {}
    values = {**file, **flags}
    scripted = "model_name_or_path" in values and values.keys() & _SCRIPTS_DATA
    if not scripted and (tool := next((tool for tool in _TOOLS if tool.owns(values.keys())), None)):
        wanted = tool.read(file, flags, Path(path or "."))
        from tunery.compat.configs.settling import settle_config

        return settle_config(wanted)
    if "model_name_or_path" in values:
        keys = translate(command := Command(values))
        from tunery.compat.inferring import settle

        return settle(command, keys)
    for name in values:
        _refuse_stray(str(name))
    return merge(file, flags)


def with_their_file(values: Mapping[str, Any]) -> dict[str, Any]:
    """TRL's `--config` names a YAML file of flags, where a recipe's `config` is a data set's."""
    file = values.get("config")
    if isinstance(file, str) and file.endswith((".yaml", ".yml")):
        return read_yaml(Path(file)) | {key: value for key, value in values.items() if key != "config"}
    return dict(values)


def _refuse_stray(name: str) -> None:
    """Only a whole command or config is translated: a stray key must not bring another tool's defaults."""
    owners: list[tuple[str, Rules, str]] = [
        ("the Trainer's or TRL's", RULES, "command of theirs, with --model_name_or_path")
    ]
    owners += [(f"{tool.name}'s", tool.rules, f"config, with {tool.model}") for tool in _TOOLS]
    for owner, rules, whole in () if is_ours(name) else owners:
        rule = rules.get(name)
        if isinstance(rule := rules[rule.flag] if isinstance(rule, Alias) else rule, Key | Combined):
            ours = rule.key if isinstance(rule, Key) else rule.keys
            raise SettingError(
                f"'{name}' is a setting of {owner}, which tunery calls: {ours}. "
                f"A whole {whole}, is translated."
            )
