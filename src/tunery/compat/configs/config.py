"""A tool's config, sorted by its table, and what is left to settle once the model and the data are read."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunery.compat.command import Given, is_ours, unknown
from tunery.compat.rules import Alias, Keys, Rules
from tunery.core.errors import SettingError
from tunery.core.spelling import did_you_mean

BARE = "bare texts"
"""In place of a template's name: a prompt and its answer are joined as they are."""


class Config(Given):
    """A config, or an entry of one at `place`. An empty key is unset, so `--key null` takes one back."""

    def __init__(
        self, values: object, rules: Rules, defaults: Mapping[str, Any] | None = None, place: str = ""
    ) -> None:
        super().__init__(rules)
        if not isinstance(values, Mapping):
            raise SettingError(f"{place.rstrip('.')}: {values!r:.80} should have `key: value` lines.")
        self._place, self._spelt = place, {}
        problems, empty = [], []
        for name, value in dotted(values, rules):
            flag = rule.flag if isinstance(rule := rules.get(name), Alias) else name
            if rule is None and is_ours(name) and not place:
                self.ours[name] = value
            elif value is None or value in ("", [], {}):
                empty += [place + name] * (rule is None)
            elif rule is None:
                problems.append(unknown(place + name, did_you_mean(name, rules)))
            elif self.given.setdefault(flag, value) != value:
                problems.append(f"{self.said(flag)} and {place}{name} are one setting. Give it once.")
            else:
                self._spelt[flag] = name
        self._check(defaults or {}, problems)
        if empty:
            self.notices.append(f"Ignoring {', '.join(empty)}: unknown, and empty.")

    def said(self, name: str) -> str:
        aliases = (alias for alias, rule in self.rules.items() if rule == Alias(name))
        return self._place + (self._spelt.get(name) or next(aliases, name))

    def text(self, name: str) -> str:
        """Empty for one that is not set."""
        if isinstance(value := self[name], list | dict | bool):
            raise SettingError(f"{self.said(name)}: {value!r:.80} should be a string.")
        return "" if value is None else str(value)

    def names(self, name: str) -> list[str]:
        """A list, or a text with commas."""
        return [part.strip() for word in self.words(name) for part in word.split(",") if part.strip()]

    def mapping(self, name: str) -> dict[str, Any]:
        if not isinstance(value := self[name] or {}, Mapping):
            raise SettingError(f"{self.said(name)}: {value!r:.80} should have `key: value` lines.")
        return {str(key): item for key, item in value.items()}

    def entry(self, values: object, rules: Rules, place: str) -> "Config":
        entry = Config(values, rules, place=f"{self._place}{place}.")
        self.notices += entry.notices
        entry.notices = self.notices
        return entry

    def assume(self, name: str, value: object) -> None:
        """Give `name` the value that the tool derives for it from other keys."""
        self._values[name] = value


def dotted(values: Mapping[Any, Any], rules: Rules, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A section whose keys have rules of their own is opened."""
    for key, value in values.items():
        name = f"{prefix}{key}"
        if not any(rule.startswith(f"{name}.") for rule in rules):
            yield name, value
        elif isinstance(value, Mapping):
            yield from dotted(value, rules, f"{name}.")
        elif value is not None:
            raise SettingError(f"{name}: {value!r:.80} should have `key: value` lines.")


@dataclass
class Wanted:
    """The recipe keys that a config alone decides, and what it wants of the model and the data."""

    tool: str
    config: Config
    keys: Keys
    shares: list[tuple[Keys, float]] = field(default_factory=list)
    """Sources of which only this first share is read."""
    held_out: float = 0
    """A share of the examples or, from 1 on, their number."""
    template: str = ""
    """The tool's name for a chat template."""
    jinja: str = ""
    """A chat template itself, or its file."""
    targets: str = ""
    """A regular expression for the layers that get an adapter."""
    all_linear: bool = False
    """Whether all linear layers get one, beside those of `lora.targets`."""
    embeddings: bool = False
    """Whether the embeddings and the head train in full beside the adapter."""
    trains: Callable[[str, int], bool] | None = None
    """Whether the weight of this name trains, in a model of so many layers."""
    tokens: dict[str, str] = field(default_factory=dict)
    """Special tokens that the tokenizer must have already, by their keys."""
    images: Keys = field(default_factory=dict)
    """Keys for a model that reads images."""
    language_only: bool = False
    """Whether all of such a model's image layers stay as they are."""
    longest_warmup: int | None = None


@dataclass(frozen=True)
class Tool:
    name: str
    model: str
    """The key that names the model."""
    marks: Collection[str]
    """A config with the model and one of these is this tool's."""
    rules: Rules
    defaults: Mapping[str, Any]
    translate: Callable[[Config, Path], Wanted]

    def owns(self, names: Collection[str]) -> bool:
        return self.model in names and any(name in names for name in self.marks)

    def read(self, file: Mapping[str, Any], flags: Mapping[str, Any], path: Path) -> Wanted:
        """A name that both have is the tool's in its file, and the recipe's as a flag."""
        ours = {name: value for name, value in flags.items() if self._is_recipes(name, value)}
        theirs = {name: value for name, value in flags.items() if name not in ours}
        changes = dict(dotted(theirs, self.rules))
        gone = tuple(f"{name}." for name, value in theirs.items() if value is None)
        changed = set(map(self._flag, changes))
        kept = {
            name: value
            for name, value in dotted(file, self.rules)
            if self._flag(name) not in changed and not name.startswith(gone)
        }
        config = Config(kept | changes, self.rules, self.defaults)
        config.ours |= ours
        return self.translate(config, path)

    def _flag(self, name: str) -> str:
        return rule.flag if isinstance(rule := self.rules.get(name), Alias) else name

    def _is_recipes(self, name: str, value: object) -> bool:
        if name == "template":  # a file here, and a name in LLaMA-Factory
            return value is None or "." in str(value) or Path(str(value)).is_file()
        if name == "packing":  # the tool's changes the batch, unless the tool has another name for that
            return Alias(name) in self.rules.values()
        return is_ours(name)
