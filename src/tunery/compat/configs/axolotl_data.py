"""Axolotl's `datasets` as sources: where the rows are, and what their `type` makes of them."""

import re
from pathlib import Path
from typing import Any

from tunery.compat.configs.axolotl_table import DATASET, PREFERENCE, PROMPT
from tunery.compat.configs.config import BARE, Config, Wanted
from tunery.compat.rules import Keys, refusal
from tunery.core.errors import SettingError

# The prompt of Stanford Alpaca, to the letter.
_TASK = "Below is an instruction that describes a task"
_ASK = ". Write a response that appropriately completes the request.\n\n### Instruction:\n{instruction}\n\n"
_ALPACA = {
    "prompt": [
        f"{_TASK}, paired with an input that provides further context{_ASK}"
        "### Input:\n{input}\n\n### Response:\n",
        f"{_TASK}{_ASK}### Response:\n",
    ],
    "completion": "{output}",
}
_ASKED_IN = {"intel": "question", "icr": "input", "argilla": "instruction", "ultra": "prompt"}
_ASKED_IN |= {"prompt_pairs": "prompt", "default": "", "argilla_chat": ""}
"""The column of the prompt in each of the `chatml.` and `llama3.` types, where it is not detected."""
_USUAL = {"role": "role", "from": "role", "content": "content", "value": "content"}
_USUAL |= {"thinking": "reasoning_content", "reasoning_content": "reasoning_content"}
_USUAL |= {"human": "user", "gpt": "assistant"} | {
    role: role for role in ("user", "assistant", "system", "tool")
}
"""Keys and roles of messages that need no renaming."""
_SLICE = re.compile(r"([^\[\]+]+)(?:\[0?%?:(\d+)(%?)\])?")


def read_data(config: Config, wanted: Wanted) -> None:
    keys, listed = wanted.keys, "pretraining_dataset" if config["pretraining_dataset"] else "datasets"
    entries, tests = _entries(config, listed), _entries(config, "test_datasets")
    if not entries and "data" not in config.ours:
        raise SettingError("There is no data to train on. Give `datasets`, or --data.")
    if listed == "pretraining_dataset":
        for entry in entries + tests:
            entry.assume("type", entry["type"] or "pretrain")
    keys["data"] = [source for entry in entries for source in _sources(entry, config, wanted)]
    keys["eval.data"] = [source for entry in tests for source in _sources(entry, config, wanted)]
    wanted.held_out = config.number("val_set_size")
    if entries and all(entry["type"] in ("completion", "pretrain") for entry in entries):
        keys["method"] = "text"
        del keys["long_rows"]
    elif keys["method"] == "sft":
        everything = _agreed("roles_to_train", [_trains_all(entry, config) for entry in entries])
        keys["train_on"] = "all" if everything or config.on("train_on_inputs") else "answers"
        if any(entry["type"] == "completion" for entry in entries):
            config.notices.append(
                "Warning: beside other types, a `completion` text over sequence_len is not split here. "
                "It is treated like any long row."
            )
    paired = keys["method"] not in ("sft", "text")
    chats = [entry for entry in entries + tests if paired or "chat_template" in str(entry["type"])]
    named = [_template(entry, config) for entry in (chats if entries else [config])]
    wanted.template, wanted.jinja = _agreed("chat_template", named) or ("", "")


def _template(entry: Config, config: Config) -> tuple[str, str]:
    """A name or a Jinja text. The config's replaces the tokenizer's, so it is an entry's default too."""
    for owner in (entry, config):
        name, jinja = owner.text("chat_template"), owner.text("chat_template_jinja")
        if jinja and name in ("", "jinja"):
            return "", jinja
        if name and not name.startswith("tokenizer_default"):
            return name, ""
    return (name or entry.text("chat_template")).removeprefix("tokenizer_default"), ""


def _entries(config: Config, name: str) -> list[Config]:
    given = config[name] or []
    given = given if isinstance(given, list) else [{"path": given} if isinstance(given, str) else given]
    return [config.entry(entry, DATASET, f"{name}[{i}]") for i, entry in enumerate(given)]


def _agreed(name: str, values: list[Any]) -> Any:
    if len(set(values)) > 1:
        raise SettingError(refusal(f"A {name} that differs between data sets", "A run has one."))
    return next(iter(values), None)


def _trains_all(entry: Config, config: Config) -> bool:
    roles = {_USUAL.get(role, role) for role in entry.words("roles_to_train") or ["assistant"]}
    if roles != {"assistant"} and not roles >= {"user", "assistant"}:
        raise SettingError(refusal(entry.said("roles_to_train"), "Train on assistant turns or all tokens."))
    if "user" in roles:
        config.notices.append(f"{entry.said('roles_to_train')} has the user, so all tokens are trained.")
    return "user" in roles


def _sources(entry: Config, config: Config, wanted: Wanted) -> list[Keys]:
    if not (path := entry.text("path")):
        raise SettingError(f"{entry.said('path')} is required.")
    files = entry.words("data_files")
    paths = [next((str(p) for p in (Path(file), Path(path, file)) if _is_local(p)), "") for file in files]
    if not all(paths) and "data" not in config.ours:
        way_out = "They are not on this machine: download them, and give their paths."
        raise SettingError(f"{entry.said('data_files')}: {way_out}")
    if not (split := _SLICE.fullmatch(entry.text("split") or "train")) or (split[2] and len(paths) > 1):
        raise SettingError(refusal(entry.said("split"), "Give one split's first rows, as in train[:10%]."))
    reading = entry.renamed() | _reading(entry, config, wanted)
    sources = [{"path": each, **reading} for each in paths or [path]]
    if entry["split"] and not (files or _is_local(Path(path))):
        sources[0]["split"] = split[1]
    if split[3]:
        wanted.shares.append((sources[0], int(split[2]) / 100))
    elif split[2]:
        sources[0]["limit"] = int(split[2])
    return sources


def _is_local(path: Path) -> bool:
    return path.expanduser().is_file() or ("*" in path.name and path.parent.is_dir())


def _reading(entry: Config, config: Config, wanted: Wanted) -> Keys:
    kind, method = entry["type"], wanted.keys["method"]
    if isinstance(kind, dict) and method != "sft":
        entry.assume("chat_template", BARE)
        return {"format": _preference(entry.entry(kind, PREFERENCE, "type"), method)}
    if method == "sft" and (kind == "alpaca" or isinstance(kind, dict)):
        wanted.keys["bare_prompts"] = True
        return {"format": _ALPACA if kind == "alpaca" else _prompt(entry.entry(kind, PROMPT, "type"))}
    family, _, variant = entry.text("type").partition(".")
    if method == "sft" and kind in ("completion", "pretrain"):
        return {"columns": {"text": entry.text("field") or entry.text("text_column") or "text"}}
    if method == "sft" and not kind:  # ready-made ids
        return {"columns": {"input_ids": "input_ids"}}
    if kind == "bradley_terry.chat_template":
        return {
            "format": _with_system({"instruction": "{input}", "chosen": "{chosen}", "rejected": "{rejected}"})
        }
    if family == "chat_template" and variant in ("", "default", "argilla", "argilla_chat"):
        system = {"system": config["default_system_message"]} if config["default_system_message"] else {}
        return system | ({} if "argilla" in variant else _chat(entry, pairs=method != "sft"))
    if method != "sft" and family in ("chatml", "llama3") and variant in _ASKED_IN:
        entry.assume("chat_template", family)
        if method == "kto" and variant == "argilla_chat":
            return {"format": {"messages": "{completion}", "label": "{label}"}}
        answers = ("completion", "label") if method == "kto" else ("chosen", "rejected")
        columns = {"instruction": _ASKED_IN[variant]} | {name: name for name in answers}
        return {"format": _with_system(_places(columns))} if _ASKED_IN[variant] else {}
    way_out = "Define the type with field_instruction and format, or give the rows as --data."
    if "data" in config.ours:
        return {}
    raise SettingError(f"{entry.said('type')} {kind!s:.80} is not supported under {method}. {way_out}")


def _places(columns: dict[str, str]) -> Keys:
    return {new: f"{{{old}}}" for new, old in columns.items()}


def _with_system(patterns: Keys) -> Keys:
    return patterns | {"system": ["{system}", None]}


def _chat(entry: Config, pairs: bool) -> Keys:
    names = {"role": entry["message_field_role"], "content": entry["message_field_content"]}
    names |= {"reasoning_content": entry["field_thinking"], "train": entry["message_field_training"]}
    keys = {str(old): new for new, old in (names | entry.mapping("message_property_mappings")).items() if old}
    roles = {
        str(old): new
        for new, olds in entry.mapping("roles").items()
        for old in (olds if isinstance(olds, list) else [olds])
    }
    columns = {"messages": entry.text("field_messages") or "messages"}
    if pairs:
        columns |= {side: entry.text(f"field_{side}") or side for side in ("chosen", "rejected")}
    tools = entry.text("field_tools")
    if all(_USUAL.get(old) == new for old, new in (*keys.items(), *roles.items())):
        if pairs:  # where the prompt may be a text too
            columns["prompt"] = columns.pop("messages")
        return {"columns": columns | ({"tools": tools} if tools else {})}
    patterns: Keys = {new: {"column": old, "rename": keys, "roles": roles} for new, old in columns.items()}
    others = _places({"tools": tools or "tools", "images": "images"})
    return {"format": _with_system(patterns) | {new: [place, None] for new, place in others.items()}}


def _prompt(spec: Config) -> Keys:
    columns = {
        name: spec.text(f"field_{name}") or name for name in ("system", "instruction", "input", "output")
    }
    turns = [
        spec.text("format") or "{instruction} {input} ",
        spec.text("no_input_format") or "{instruction} ",
    ]
    frame = spec.text("system_format") or "{system}"
    fixed = spec.text("system_prompt").replace("{", "{{").replace("}", "}}")
    systems = [frame, fixed and frame.replace("{system}", fixed)]
    prompts = [_placed(system + turn, columns) for system in systems for turn in turns]
    return {"prompt": prompts, "completion": f"{{{columns['output']}}}"}


def _preference(spec: Config, method: str) -> Keys:
    answers = ("completion", "label") if method == "kto" else ("chosen", "rejected")
    columns = {name: spec.text(f"field_{name}") or name for name in ("system", "prompt", *answers)}
    frame = spec.text("prompt_format") or "{prompt}"
    frames = dict.fromkeys((frame, frame.replace("{system}", "")))
    prompts = [_placed(each, columns) for each in frames]
    return {"prompt": prompts} | _places({name: columns[name] for name in answers})


def _placed(text: str, columns: dict[str, str]) -> str:
    """Their names for the places become the columns' own."""
    return re.sub(r"\{\{|\}\}|\{(\w+)\}", lambda p: f"{{{columns[p[1]]}}}" if p[1] in columns else p[0], text)
