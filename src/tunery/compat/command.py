"""Their flags as given: sorted by the table, checked, and filled in with their tool's defaults."""

import difflib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tunery.compat.table import DEFAULTS, FLAGS, SCRIPT_METHODS, Combined, Ignored, Key, Refused, Script
from tunery.core.errors import SettingError
from tunery.settings.loading import read_yaml
from tunery.settings.recipe import Recipe


def with_their_file(values: Mapping[str, Any]) -> dict[str, Any]:
    """TRL's `--config` names a YAML file of flags, where a recipe's `config` is a data set's."""
    file = values.get("config")
    if isinstance(file, str) and file.endswith((".yaml", ".yml")):
        return read_yaml(Path(file)) | {key: value for key, value in values.items() if key != "config"}
    return dict(values)


def is_theirs(values: Mapping[str, Any]) -> bool:
    """Only a whole command is translated: a stray flag must not bring another tool's defaults with it."""
    if "model_name_or_path" in values:
        return True
    for name in values:
        rule = FLAGS[name][1] if name in FLAGS and name not in Recipe.model_fields else None
        if isinstance(rule, Key | Combined):
            ours = rule.key if isinstance(rule, Key) else rule.keys
            raise SettingError(
                f"'{name}' is a setting of the Trainer's or TRL's, which tunery calls: {ours}. "
                "A whole command of theirs, with --model_name_or_path, is translated."
            )
    return False


class Command:
    def __init__(self, values: Mapping[str, Any], script: Script | None = None) -> None:
        self.values = values
        self.given: dict[str, Any] = {}
        self.ours: dict[str, Any] = {}
        """Recipe keys among their flags, which win."""
        self.notices: list[str] = []
        problems = []
        for name, value in values.items():
            name = _spelt_out(str(name))
            if name not in FLAGS and name.removeprefix("no_") in FLAGS:
                name, value = name.removeprefix("no_"), False
            if name in FLAGS:
                self.given[name] = None if value in ("None", "", {}) else value
            elif name.partition(".")[0] in Recipe.model_fields:
                self.ours[name] = value
            else:
                nearest = "".join(
                    f" Did you mean --{n}?" for n in difflib.get_close_matches(name, FLAGS, 1, 0.8)
                )
                problems.append(
                    f"--{name} is unknown, so it may change the result.{nearest or ' Leave it out.'}"
                )
        self.script = script or self._script()
        self.guessed = all(FLAGS[name][0] == "any" for name in self.given)
        """Whether no flag tells whose command it is."""
        self._values = DEFAULTS[self.script] | self.given
        problems += filter(None, map(self._refusal, self.given))
        if problems:
            raise SettingError("\n".join(problems))
        ignored: dict[str, list[str]] = {}
        for name in self.given:
            if isinstance(rule := FLAGS[name][1], Ignored):
                ignored.setdefault(rule.reason, []).append(f"--{name}")
        self.notices += [f"Ignoring {', '.join(names)}: {reason}." for reason, names in ignored.items()]

    def __getitem__(self, name: str) -> Any:
        assert name in FLAGS, name
        return self._values.get(name)

    def number(self, name: str) -> float:
        """0 for one that is not set."""
        value = self[name]
        with suppress(TypeError, ValueError):
            if not isinstance(value, bool) and abs(number := float(value or 0)) < 1e18:
                return int(number) if number.is_integer() else number
        raise SettingError(f"--{name}: {value!r:.80} should be a number.")

    def count(self, name: str) -> int:
        if not isinstance(number := self.number(name), int) or number < 1:
            raise SettingError(f"--{name}: {self[name]!r:.80} should be a whole number above 0.")
        return number

    def on(self, name: str) -> bool:
        return _truth(name, self[name])

    def words(self, name: str) -> list[str]:
        return [str(word) for word in (self[name] if isinstance(self[name], list) else [self[name]]) if word]

    def choice(self, name: str, choices: Mapping[Any, Any]) -> Any:
        value = self.on(name) if True in choices else self[name]
        if value is False and "no" in choices:  # YAML reads `no` as false
            value = "no"
        if isinstance(value, list | dict) or value not in choices:
            raise SettingError(f"--{name} {value!s:.80} is not supported. Give one of: {', '.join(choices)}.")
        return choices[value]

    def renamed(self) -> dict[str, Any]:
        """The recipe keys that are one flag each."""
        return {
            rule.key: self.choice(name, rule.values) if rule.values else value
            for name, value in self._values.items()
            if isinstance(rule := FLAGS[name][1], Key) and value is not None
        }

    def _script(self) -> Script:
        owners = {FLAGS[name][0] for name in self.given}
        if any(self.given.keys() & flags for flags in SCRIPT_METHODS.values()):
            return "examples"
        # These two are recipe keys as well, so they may have been added to an example script's command.
        others = {FLAGS[name][0] for name in self.given.keys() - {"max_length", "eos_token"}}
        if "trl" in others or ("trl" in owners and "examples" not in others):
            return "trl"
        # The example scripts do not train without --do_train, and TRL's needs none.
        return "examples" if "examples" in owners or "do_train" in self.given else "trl"

    def _refusal(self, name: str) -> str | None:
        rule = FLAGS[name][1]
        if not isinstance(rule, Refused):
            return None
        value = self[name]
        with suppress(TypeError, ValueError):
            value = float(value)
        if value in rule.harmless or self[name] in rule.harmless:
            return None
        return refusal(f"--{name}", rule.way_out)


def refusal(what: str, way_out: str) -> str:
    return f"{what} would change the result, and is not supported. {way_out}"


def _truth(name: str, value: object) -> bool:
    word = str(value).lower()
    if word not in ("true", "yes", "y", "t", "1", "false", "no", "n", "f", "0", "none"):
        raise SettingError(f"--{name}: {value!r:.80} should be true or false.")
    return word in ("true", "yes", "y", "t", "1")


def _spelt_out(name: str) -> str:
    """Their parsers take any start of a flag that only one has."""
    longer = [flag for flag in FLAGS if flag.startswith(name)]
    return longer[0] if len(longer) == 1 and name not in Recipe.model_fields else name
