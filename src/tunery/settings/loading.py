"""From a YAML file, flags and keywords to a checked recipe, and back to plain data."""

import inspect
import re
import sys
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from tunery.core.errors import SettingError
from tunery.core.spelling import nearest
from tunery.settings.data import Source, lists_sources
from tunery.settings.recipe import FIELDS, Recipe
from tunery.settings.scopes import fields

S = TypeVar("S", bound=BaseModel)
LIVE = "<live "
"""How recipe.yaml starts the name of a Python object that it cannot hold."""
_KEYS = [*FIELDS, *dict(fields(Source, "data."))]


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, which YAML would let the last one win, and leaves dates as text."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _number(loader: _Loader, node: Any) -> Any:
    """YAML would read 010 as 8 and 12:30 as 750. As text, they suit a name and a number alike."""
    if re.match(r"0\d|.*:", node.value):
        return node.value
    return loader.construct_yaml_int(node) if node.tag.endswith("int") else loader.construct_yaml_float(node)


# As in YAML 1.2, and so in editors, 1e-4 is a number.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"\d\.?\d*e-\d+$"), list("0123456789"))
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
_Loader.add_constructor("tag:yaml.org,2002:int", _number)
_Loader.add_constructor("tag:yaml.org,2002:float", _number)


def parse_yaml(text: str | bytes) -> Any:
    return yaml.load(text, _Loader)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        values = parse_yaml(path.read_bytes())
    except OSError as error:
        raise SettingError(f"Cannot read the recipe {path}: {error.strerror}.") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise SettingError(
            f"{path}:{line}: {error.problem}. A recipe is YAML: `key: value` lines, indented with spaces."
        ) from error
    except yaml.YAMLError as error:
        raise SettingError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from error
    if not isinstance(values, dict):
        raise SettingError(
            f"{path} is not a recipe, which has `key: value` lines. Data is given with --data."
        )
    return values


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`changes` win, key by key inside sections. A key may be dotted, as in `lora.rank`."""
    merged = dict(base)
    for key, rival in (("steps", "epochs"), ("epochs", "steps")):
        if changes.get(key) is not None:
            merged.pop(rival, None)
    for key, value in sorted(changes.items(), key=lambda item: str(item[0]).count(".")):
        _put(merged, str(key).split("."), value)
    return merged


def _put(target: dict[str, Any], keys: list[str], value: object) -> None:
    key, old = keys[0], target.get(keys[0])
    if len(keys) > 1 and keys[1] in Source.model_fields and lists_sources(old) and len(old) > 1:
        target[key] = [merge({"one": source}, {".".join(["one", *keys[1:]]): value})["one"] for source in old]
    elif len(keys) > 1:
        if keys[1] in Source.model_fields:  # --data FILE --data.limit 10
            old = old[0] if lists_sources(old) else old
            old = old.model_dump(exclude_unset=True) if isinstance(old, Source) else old
            old = old if old is None or isinstance(old, dict) else {"path": old}
        target[key] = merge(old if isinstance(old, dict) else {}, {".".join(keys[1:]): value})
    elif isinstance(old, dict) and isinstance(value, dict) and key != "data":
        target[key] = merge(old, value)
    else:
        target[key] = value


def make_recipe(values: Mapping[str, Any]) -> Recipe:
    return make_settings(Recipe, values)


def make_settings(section: type[S], values: Mapping[str, Any]) -> S:
    try:
        return section.model_validate(merge({}, values))
    except ValidationError as error:
        problems: dict[str, list[Any]] = {}
        for problem in error.errors():
            problems.setdefault(_key(problem["loc"], problem["type"]), []).append(problem)
        raise SettingError("\n".join(_explain(key, found) for key, found in problems.items())) from None


def choices(kind: Any) -> list[str]:
    """The words that a field of this type takes, if it names any."""
    inner = typing.get_args(kind)
    if typing.get_origin(kind) is typing.Literal:
        return list(inner)
    return [word for part in inner for word in choices(part)]


def _key(location: tuple[int | str, ...], kind: str) -> str:
    """The recipe key in one of pydantic's locations, which also hold list places and the names of types."""
    names = [name for name in location if isinstance(name, str)]
    if kind != "extra_forbidden":
        while len(names) > 1 and ".".join(names) not in _KEYS:
            names.pop()
    return ".".join(names)


def _explain(key: str, problems: list[Any]) -> str:
    first = problems[0]
    if first["type"] == "extra_forbidden":
        return f"Unknown setting '{key}'. {_suggest(key)}"
    if first["type"] == "missing":
        return f"'{key}' is required. Give --{key}, or put it in the recipe."
    if first["type"] == "model_type" and (inner := [k for k in _KEYS if k.startswith(f"{key}.")]):
        return f"{key}: {first['input']!r:.80} should be a section, with keys such as {inner[0]}."
    if first["type"] == "string_type" and isinstance(first["input"], bool):
        return f"{key}: yes, no, on, off, true and false are text only in quotes."
    messages = dict.fromkeys(re.sub("^(Value error, |Input )", "", problem["msg"]) for problem in problems)
    return f"{key}: {first['input']!r:.80} {', or '.join(messages)}." if key else f"{', '.join(messages)}."


def _suggest(key: str) -> str:
    if "accum" in key:
        return "There is no accumulation setting: batch_size is the global batch size, on any hardware."
    by_name = {name.rpartition(".")[2]: name for name in reversed(_KEYS)} | {"learning_rate": "lr"}
    found = nearest(key, _KEYS) or by_name.get(nearest(key.rpartition(".")[2], by_name) or "")
    return f"Did you mean '{found}'?" if found else "`tunery train --help` lists them."


def as_plain(value: Any) -> Any:
    """Settings as YAML holds them. A function or class in a file is named; other objects are described."""
    if isinstance(value, Source):
        plain = {key: as_plain(item) for key, item in value if item is not None and key != "path"}
        path = value.path if isinstance(value.path, str) else f"{LIVE}{type(value.path).__name__}>"
        return {"path": path, **plain}
    if isinstance(value, BaseModel | dict):
        return {key: as_plain(item) for key, item in dict(value).items()}
    if isinstance(value, list | tuple):
        return [as_plain(item) for item in value]
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)
    if value is None:
        return None
    # A script is left out, as loading it would run it.
    if (inspect.isfunction(value) or inspect.isclass(value)) and value.__module__ != "__main__":
        name, module = value.__qualname__, sys.modules.get(value.__module__)
        names = value.__globals__ if inspect.isfunction(value) else vars(module) if module else {}
        file = Path(value.__code__.co_filename if inspect.isfunction(value) else names.get("__file__") or "")
        if file.is_file() and file.suffix == ".py" and names.get(name) is value:
            return f"{file.resolve()}:{name}"
    return f"{LIVE}{getattr(value, '__name__', type(value).__name__)}>"
