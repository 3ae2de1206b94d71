"""A sweep's combinations: each a checked recipe, with a folder name that is safe whatever the values."""

import hashlib
import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from tunery.core.errors import SettingError
from tunery.core.paths import output_path
from tunery.core.secrets import without_secrets
from tunery.settings.loading import LIVE, as_plain, make_recipe, merge
from tunery.settings.recipe import Destination, Recipe

_MOST_RUNS = 1000
_LONGEST_NAME = 80
_NUMBER = re.compile(r"-?(0|[1-9]\d*)?(\.\d*)?([eE][-+]?\d{1,2})?")


@dataclass(frozen=True)
class Combination:
    name: str
    values: Mapping[str, Any]
    """What is varied, as plain data."""
    recipe: Recipe

    @property
    def folder(self) -> Path:
        return Path(str(self.recipe.out))


def combinations(settings: Mapping[str, Any], vary: Mapping[str, Iterable[Any]]) -> list[Combination]:
    if not settings.get("out"):
        raise SettingError("A sweep needs --out, the folder for its runs.")
    if not isinstance(vary, Mapping) or not vary:
        raise SettingError("vary: name a key and its values, as in --vary lr=1e-4,3e-4.")
    axes = [_axis(key, values) for key, values in vary.items()]
    if (count := math.prod(map(len, axes))) > _MOST_RUNS:
        raise SettingError(f"vary: these make {count:,} runs, and a sweep takes up to {_MOST_RUNS:,}.")
    found = []
    for chosen in product(*axes):
        values = {key: plain for key, (plain, _) in zip(vary, chosen, strict=True)}
        try:
            recipe = make_recipe(merge(settings, {k: v for k, (_, v) in zip(vary, chosen, strict=True)}))
        except SettingError as error:
            raise SettingError(f"With {describe(values)}: {error}") from None
        name = _name(values)
        output_path(folder := str(recipe.out), "--out")
        out = str(Path(folder).expanduser().absolute() / name)
        recipe = recipe.changed(out=out, resume=not recipe.overwrite)
        found.append(Combination(name, without_secrets(values), recipe))
    return found


def _axis(key: str, values: Iterable[Any]) -> list[tuple[Any, Any]]:
    """Each value as it is shown, and as it was given."""
    if key in Destination.model_fields or key in ("devices", "shard"):
        raise SettingError(f"vary: {key} holds for the whole sweep, so it cannot be varied.")
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable) or not (values := list(values)):
        raise SettingError(f"vary: {key} needs a list of values, and has {values!r:.60}.")
    plain = [_plain(value, place) for place, value in enumerate(values, 1)]
    if twice := [value for place, value in enumerate(plain) if value in plain[:place]]:
        raise SettingError(f"vary: {key} has {shown(twice[0]):.60} twice. Give each value once.")
    return list(zip(plain, values, strict=True))


def _plain(value: Any, place: int) -> Any:
    """1e-4 and 0.0001, as numbers or as the text of a flag, are one value and so one run."""
    if isinstance(value, str) and _NUMBER.fullmatch(value) and re.match(r"-?\.?\d", value):
        value = int(value) if value.lstrip("-").isdecimal() else float(value)
    value = str(value) if isinstance(value, Path) else value.tolist() if hasattr(value, "tolist") else value
    whole = isinstance(value, float) and value.is_integer() and abs(value) < 1e15
    plain = as_plain(int(value) if whole else value)
    return f"{plain} {place}" if isinstance(plain, str) and plain.startswith(LIVE) else plain


def shown(value: object) -> str:
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)


def describe(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={shown(value):.60}" for key, value in without_secrets(dict(values)).items())


def _name(values: Mapping[str, Any]) -> str:
    """A name that had to leave something out, if only a capital letter, ends in a hash of the whole."""
    pairs = sorted(without_secrets(dict(values)).items())
    parts = [re.sub(r"[^a-z0-9._-]+", "-", shown(value).lower()).strip(".")[-24:] for _, value in pairs]
    name = "_".join(f"{key}={part}" for (key, _), part in zip(pairs, parts, strict=True))
    exact = parts == [shown(value) for _, value in pairs] and "null" not in values.values()
    if exact and re.fullmatch(rf"[a-z0-9._=-]{{,{_LONGEST_NAME}}}", name):
        return name
    digest = hashlib.sha256(json.dumps(sorted(values.items())).encode()).hexdigest()[:8]
    return f"{re.sub(r'[^a-z0-9._=-]', '-', name)[:_LONGEST_NAME]}_{digest}"
