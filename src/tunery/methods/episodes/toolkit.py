"""The `tools` and `environment` settings, loaded and described to the model."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from transformers.utils import get_json_schema

from tunery.core.errors import SettingError
from tunery.core.imports import function_name, load_function
from tunery.data.schema.messages import Tool
from tunery.settings.base import Function
from tunery.settings.loading import LIVE
from tunery.settings.rl import EpisodeSettings

_NOT_TOOLS = ("reset", "get_reward", "respond")


class Toolkit:
    def __init__(self, settings: EpisodeSettings) -> None:
        self.timeout = settings.tool_timeout
        tools = [(function_name(tool), _load(tool, "tools")) for tool in settings.tools]
        self.functions = dict(tools)
        self.make = _load(settings.environment, "environment") if settings.environment else None
        self.kind = _kind_of(self.make) if self.make else None
        for name, _ in inspect.getmembers(self.kind, inspect.isroutine) if self.kind else ():
            if not name.startswith("_") and name not in _NOT_TOOLS:
                method = getattr(self.kind, name)
                unbound = inspect.isfunction(inspect.getattr_static(self.kind, name))
                tools.append((name, method.__get__(self.kind) if unbound else method))  # without its `self`
        names = [name for name, _ in tools]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise SettingError(f"tools: two are called '{twice}'. Rename one.")
        self.schemas = [_schema(name, function, name in self.functions) for name, function in tools]

    def has(self, method: str) -> bool:
        return callable(getattr(self.kind, method, None))


def _load(reference: Function, setting: str) -> Callable[..., Any]:
    if isinstance(reference, str) and reference.startswith(LIVE):
        raise SettingError(f"{setting}: a run folder cannot hold {reference}. Give `{setting}` again.")
    return load_function(reference, setting)


def _kind_of(make: Callable[..., Any]) -> type:
    """Of the environments. Only calling it can tell what a function makes."""
    try:
        inspect.signature(make).bind()
        return make if isinstance(make, type) else type(make())
    except Exception as error:
        raise SettingError(
            f"environment: {function_name(make)}() raised {type(error).__name__}: {error}. It must work "
            "without arguments. Take the row's columns in reset(self, **row)."
        ) from error


def _schema(name: str, function: Callable[..., Any], alone: bool) -> Tool:
    """As `transformers` writes it, which is what models have seen. `Args:` may be left out."""

    @functools.wraps(function)
    def described() -> None: ...

    try:
        described.__name__, described.__doc__ = name, inspect.getdoc(function)
        if described.__doc__ and "Args:" not in described.__doc__:
            lines = "".join(
                f"\n    {argument}: {argument}" for argument in inspect.signature(function).parameters
            )
            head, returns, tail = described.__doc__.partition("Returns:")
            described.__doc__ = f"{head}\n\nArgs:{lines}\n\n{returns}{tail}" if lines else described.__doc__
        return get_json_schema(described)
    except Exception as error:
        setting, otherwise = (
            ("tools", "") if alone else ("environment", ", or start its name with _ if it is not a tool")
        )
        raise SettingError(
            f"{setting}: {name} cannot be described to the model: {str(error).rstrip('.!')}. Give it a "
            f"docstring and a type for each argument{otherwise}."
        ) from error
