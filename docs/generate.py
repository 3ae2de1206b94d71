"""Writes the tables of the manual that come from the code. A test checks that they are current."""

import re
from pathlib import Path

from pydantic import BaseModel
from pydantic_core import PydanticUndefined

from tunery.compat.configs import axolotl_table, common, llamafactory_table
from tunery.compat.rules import Alias, Combined, Ignored, Key, Refused
from tunery.compat.table import RULES
from tunery.settings.data import Reading, Source
from tunery.settings.evaluating import Evaluating
from tunery.settings.hardware import Hardware
from tunery.settings.loading import as_plain, choices
from tunery.settings.model import HeadSettings
from tunery.settings.optimizing import Optimizing
from tunery.settings.recipe import Tracking, Training
from tunery.settings.rl import Reward, RewardSettings
from tunery.settings.scopes import fields
from tunery.settings.tokenizing import Tokenizing

DOCS = Path(__file__).parent
SECTIONS = {
    "Model, data and the run": Training,
    "Tokenizing": Tokenizing,
    "Steps and the optimizer": Optimizing,
    "Evaluation": Evaluating,
    "Trackers": Tracking,
    "Reading data": Reading,
    "One source": Source,
    "Masked models and classifiers": HeadSettings,
    "Preferences and rewards": RewardSettings,
    "One reward": Reward,
    "Hardware": Hardware,
}


def table(*rows):
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def code(words):
    return ", ".join(f"`{str(word).lower() if isinstance(word, bool) else word}`" for word in words)


def key_row(key, field):
    meaning, default = field.description, field.default
    if found := re.fullmatch(r"(.*) Default: (.*)\.", meaning):
        meaning, shown = found.groups()
    elif default is PydanticUndefined:
        shown = "required"
    else:
        shown = "" if default in (None, [], {}) else code([as_plain(default)])
    if len(words := choices(field.annotation)) > 1:
        meaning += f" {'Any' if default == [] else 'One'} of {code(words)}."
    return f"`{key}`", shown, meaning


def recipe_keys():
    parts = []
    for title, section in SECTIONS.items():
        own = [
            key_row(key, field)
            for key, field in fields(section)
            if not isinstance(field.default, BaseModel)
            and not (section is Evaluating and key in Optimizing.model_fields)
            and not (section is Source and key in Reading.model_fields)
        ]
        parts.append(f"## {title}\n\n{table(('Key', 'Default', 'Meaning'), *own)}")
    return "\n\n".join(parts)


def peer_rules(rules):
    def rows(kinds, cell):
        grouped = {}
        for name, rule in rules.items():
            if isinstance(rule, kinds):
                grouped.setdefault(cell(rule), []).append(name)
        return [(code(names), text) for text, names in grouped.items()]

    def keys(rule):
        return code([rule.key] if isinstance(rule, Key) else rule.keys.split(", "))

    def way_out(rule):
        allowed = [value for value in rule.harmless if value is not None and value is not False]
        if " " in allowed:
            return f"{rule.way_out} Accepted: a blank or a line break."
        return rule.way_out + (f" Accepted: {code(allowed)}." if allowed else "")

    tables = {
        ("Translated", "Recipe keys"): rows(Key | Combined, keys),
        ("Renamed", "Read as"): rows(Alias, lambda rule: code([rule.flag])),
        ("Ignored, with a notice", "Why"): rows(Ignored, lambda rule: rule.reason),
        ("Refused", "Instead"): rows(Refused, way_out),
    }
    return "\n\n".join(table(head, *found) for head, found in tables.items() if found)


def peer_keys():
    both = {name: rule for name, rule in common.SHARED.items() if RULES.get(name) != rule}
    spelt_out = {f"type.{name}": r for name, r in (axolotl_table.PROMPT | axolotl_table.PREFERENCE).items()}
    parts = {
        "The Trainer, TRL and the example scripts": RULES,
        "Axolotl and LLaMA-Factory": both,
        "Axolotl": axolotl_table.OWN,
        "An entry of Axolotl's `datasets`": axolotl_table.DATASET | spelt_out,
        "LLaMA-Factory": llamafactory_table.OWN,
        "An entry of `dataset_info.json`": llamafactory_table.DATASET,
    }
    return "\n\n".join(f"## {title}\n\n{peer_rules(rules)}" for title, rules in parts.items())


def pages():
    """Each page as it should be: its own text, with fresh tables after the marker."""
    marker = "<!-- The rest of this page is written by `make docs`. -->\n"
    return {
        path: f"{path.read_text(encoding='utf-8').partition(marker)[0]}{marker}\n{tables()}\n"
        for path, tables in {DOCS / "recipe.md": recipe_keys, DOCS / "their-keys.md": peer_keys}.items()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
