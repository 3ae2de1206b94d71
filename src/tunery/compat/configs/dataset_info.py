"""LLaMA-Factory's dataset_info.json: where each named data set is, and which of its columns are read."""

import json
from pathlib import Path
from typing import Any

from tunery.compat.configs.common import beside
from tunery.compat.configs.config import Config
from tunery.compat.configs.llamafactory_table import DATASET
from tunery.compat.rules import Keys
from tunery.core.errors import SettingError
from tunery.core.spelling import did_you_mean

_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output", "messages": "conversations"}
"""They hold only for an entry that names no column at all."""
_KEYS = {"role_tag": "role", "content_tag": "content"}
_ROLES = {f"{role}_tag": role for role in ("user", "assistant", "system")}
_ROLES |= {"observation_tag": "tool", "function_tag": "function_call"}


def read_sources(config: Config, key: str, config_file: Path, method: str) -> list[Keys]:
    """The data sets that `key` names."""
    names, folder = config.names(key), config.text("dataset_dir")
    if not names:
        return []
    if folder == "ONLINE":
        file, entries = Path(folder), {name: {"hf_hub_url": name} for name in names}
    else:
        entries = _read(file := beside(str(Path(folder, "dataset_info.json")), config_file))
    sources = []
    for name in names:
        if name not in entries:
            raise SettingError(
                f"{key}: {file} has no entry '{name}'.{did_you_mean(name, entries) or ' Add it.'}"
            )
        entry = config.entry(entries[name], DATASET, f"{file.name}: {name}")
        sources.append({**_place(entry, file.parent), "name": name, "format": _format(entry, method)})
    return sources


def _read(file: Path) -> dict[str, Any]:
    try:
        entries = json.loads(file.read_bytes())
    except OSError as error:
        raise SettingError(
            f"Cannot read {file}: {error.strerror}. Give its folder as --dataset_dir."
        ) from error
    except ValueError as error:
        raise SettingError(f"{file} is not JSON in UTF-8: {error}. Fix it.") from error
    if not isinstance(entries, dict):
        raise SettingError(f'{file} should name each data set, as in {{"mine": {{"file_name": "a.json"}}}}.')
    return entries


def _place(entry: Config, folder: Path) -> Keys:
    if entry["hf_hub_url"]:
        return {"path": entry.text("hf_hub_url"), "split": entry.text("split") or "train", **entry.renamed()}
    if not entry["file_name"]:
        raise SettingError(f"{entry.said('file_name')} or hf_hub_url is required.")
    return {"path": str(folder / entry.text("file_name"))}


def _format(entry: Config, method: str) -> Keys:
    """A column that the entry does not name is not read."""
    columns = {
        key.removeprefix("columns."): entry.text(key) for key in entry.given if key.startswith("columns.")
    }
    columns = columns or _COLUMNS
    places = {role: f"{{{column}}}" for role, column in columns.items()}
    entry.assume("formatting", entry["formatting"] or "alpaca")
    chat = entry.choice("formatting", {"alpaca": False, "sharegpt": True, "openai": True})
    pairs = method in ("dpo", "orpo", "simpo", "reward")
    if entry.on("ranking") != pairs:
        raise SettingError(
            f"{entry.said('ranking')} must be true for the stages dpo and rm, and for no other."
        )
    answers = ["chosen", "rejected"] if pairs else [] if chat or method == "text" else ["response"]
    needed = ["messages" if chat else "prompt", *answers, *["kto_tag"] * (method == "kto")]
    if absent := [role for role in needed if role not in columns]:
        raise SettingError(f"{entry.said(f'columns.{absent[0]}')} is required for this stage.")
    patterns: Keys = {"output" if role == "response" else role: places[role] for role in needed}
    if not chat:
        asked = [places[role] for role in ("prompt", "query") if role in places]
        del patterns["prompt"]
        either = ["\n".join(asked), *reversed(asked)] if len(asked) > 1 else asked[0]
        patterns = {"text" if method == "text" else "instruction": either} | patterns
    elif tags := {
        key.removeprefix("tags."): entry.text(key) for key in entry.given if key.startswith("tags.")
    }:
        keys, roles = (
            {tags[tag]: new for tag, new in table.items() if tag in tags} for table in (_KEYS, _ROLES)
        )
        for role in ("messages", *answers):
            patterns[role] = {"column": columns[role], "rename": keys, "roles": roles}
    optional = () if method == "text" else ("history", "system", "tools", "images")
    return patterns | {role: [places[role], None] for role in optional if role in places}
