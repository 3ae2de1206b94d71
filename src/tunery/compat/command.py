"""Their flags as given: sorted by the table, checked, and filled in with their tool's defaults."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tunery.compat.rules import Ignored, Key, Refused, Rules, refusal
from tunery.compat.table import DEFAULTS, FLAGS, RULES, SCRIPT_METHODS, TRL_PREFERENCES, Script
from tunery.core.errors import SettingError
from tunery.core.spelling import did_you_mean
from tunery.settings.recipe import Recipe


class Given:
    """Another tool's settings, read through its `rules`."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.given: dict[str, Any] = {}
        self.ours: dict[str, Any] = {}
        """Recipe keys among their flags, which win."""
        self.notices: list[str] = []
        self._values: dict[str, Any] = {}

    def said(self, name: str) -> str:
        """The name as the user wrote it."""
        return f"--{name}"

    def _check(self, defaults: Mapping[str, Any], problems: list[str]) -> None:
        self._values = {**defaults, **self.given}
        if problems := [*problems, *filter(None, map(self._refusal, self.given))]:
            raise SettingError("\n".join(problems))
        ignored: dict[str, list[str]] = {}
        for name in self.given:
            if isinstance(rule := self.rules[name], Ignored):
                ignored.setdefault(rule.reason, []).append(self.said(name))
        self.notices += [f"Ignoring {', '.join(names)}: {reason}." for reason, names in ignored.items()]

    def __getitem__(self, name: str) -> Any:
        assert name in self.rules or name in RULES, name
        return self._values.get(name)

    def number(self, name: str) -> float:
        """0 for one that is not set."""
        value = self[name]
        with suppress(TypeError, ValueError):
            if not isinstance(value, bool) and abs(number := float(value or 0)) < 1e18:
                return int(number) if number.is_integer() else number
        raise SettingError(f"{self.said(name)}: {value!r:.80} should be a number.")

    def count(self, name: str) -> int:
        if not isinstance(number := self.number(name), int) or number < 1:
            raise SettingError(f"{self.said(name)}: {self[name]!r:.80} should be a whole number above 0.")
        return number

    def on(self, name: str) -> bool:
        word = str(self[name]).lower()
        if word not in ("true", "yes", "y", "t", "1", "false", "no", "n", "f", "0", "none"):
            raise SettingError(f"{self.said(name)}: {self[name]!r:.80} should be true or false.")
        return word in ("true", "yes", "y", "t", "1")

    def words(self, name: str) -> list[str]:
        return [str(word) for word in (self[name] if isinstance(self[name], list) else [self[name]]) if word]

    def choice(self, name: str, choices: Mapping[Any, Any]) -> Any:
        value = self.on(name) if True in choices else self[name]
        if value is False and "no" in choices:  # YAML reads `no` as false
            value = "no"
        if isinstance(value, list | dict) or value not in choices:
            listed = ", ".join(map(str, choices))
            raise SettingError(f"{self.said(name)} {value!s:.80} is not supported. Give one of: {listed}.")
        return choices[value]

    def renamed(self) -> dict[str, Any]:
        """The recipe keys that are one flag each."""
        return {
            rule.key: self.choice(name, rule.values) if rule.values else value
            for name, value in self._values.items()
            if isinstance(rule := self.rules[name], Key) and value is not None
        }

    def _refusal(self, name: str) -> str | None:
        rule = self.rules[name]
        if not isinstance(rule, Refused):
            return None
        value = self[name]
        with suppress(TypeError, ValueError):
            value = float(value)
        if value in rule.harmless or self[name] in rule.harmless:
            return None
        return refusal(self.said(name), rule.way_out)


class Command(Given):
    """A command for an example script or for TRL."""

    def __init__(self, values: Mapping[str, Any], script: Script | None = None) -> None:
        super().__init__(RULES)
        self.values = values
        problems = []
        for name, value in values.items():
            name = _spelt_out(str(name))
            if name not in FLAGS and name.removeprefix("no_") in FLAGS:
                name, value = name.removeprefix("no_"), False
            if name in FLAGS:
                self.given[name] = None if value in ("None", "", {}) else value
            elif is_ours(name):
                self.ours[name] = value
            else:
                problems.append(unknown(f"--{name}", did_you_mean(name, FLAGS, "--{}")))
        self.script = script or self._script()
        self.guessed = all(FLAGS[name][0] == "any" for name in self.given)
        """Whether no flag tells whose command it is."""
        self._check(DEFAULTS[self.script], problems)

    def _script(self) -> Script:
        owners = {FLAGS[name][0] for name in self.given}
        if str(self.ours.get("method")) in TRL_PREFERENCES:
            return "trl"
        if any(self.given.keys() & flags for flags in SCRIPT_METHODS.values()):
            return "examples"
        # These two are recipe keys as well, so they may have been added to an example script's command.
        others = {FLAGS[name][0] for name in self.given.keys() - {"max_length", "eos_token"}}
        if "trl" in others or ("trl" in owners and "examples" not in others):
            return "trl"
        # The example scripts do not train without --do_train, and TRL's needs none.
        return "examples" if "examples" in owners or "do_train" in self.given else "trl"


def is_ours(name: str) -> bool:
    return name.partition(".")[0] in Recipe.model_fields


def unknown(what: str, suggestion: str) -> str:
    way_out = suggestion or " docs/their-keys.md lists the known ones."
    return f"{what} is unknown, so it may change the result.{way_out}"


def _spelt_out(name: str) -> str:
    """Their parsers take any start of a flag that only one has."""
    longer = [flag for flag in FLAGS if flag.startswith(name)]
    return longer[0] if len(longer) == 1 and name not in Recipe.model_fields else name
