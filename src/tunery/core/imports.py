"""Imports by name: users' functions, optional packages, and the versions of the required ones."""

import gc
import hashlib
import importlib
import platform
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from tunery.core.errors import MissingExtraError, SettingError

_REFERENCE = re.compile(r"(.+\.py|[A-Za-z_][\w.]*):([A-Za-z_]\w*)")
_PACKAGES = ("tunery", "torch", "transformers", "peft", "tokenizers", "safetensors")


def require(module: str, extra: str) -> ModuleType:
    """Import an optional package, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs the package {module} ({error}). Install tunery's '{extra}' extra: "
            f"pip install '.[{extra}]' in a clone of tunery."
        ) from error


@cache
def versions() -> dict[str, str]:
    from importlib import metadata  # it would double the command line's own import time

    import torch  # PyPI's torch names its CUDA build only in the module, and not in its metadata

    found = {name: metadata.version(name) for name in _PACKAGES} | {"torch": str(torch.__version__)}
    return {"python": platform.python_version()} | found


@contextmanager
def importing() -> Iterator[None]:
    """For a short command. Looking for garbage among torch's modules takes a second, and more at the exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def is_reference(value: object) -> bool:
    """Whether `value` reads as `file.py:name` or `module:name`."""
    return isinstance(value, str) and _REFERENCE.fullmatch(value) is not None


def load_function(reference: str | Callable[..., Any], setting: str) -> Callable[..., Any]:
    """The function that the recipe key `setting` names. A live function is returned as it is."""
    if callable(reference):
        return reference
    match = _REFERENCE.fullmatch(reference)
    if not match:
        raise SettingError(f"{setting}: '{reference}' is not a function. Write file.py:name or module:name.")
    where, name = match.groups()
    try:
        module = _load_file(Path(where)) if where.endswith(".py") else importlib.import_module(where)
    except (Exception, SystemExit) as error:
        raise SettingError(f"{setting}: cannot load {where}: {type(error).__name__}: {error}") from error
    function = getattr(module, name, None)
    if not callable(function):
        raise SettingError(f"{setting}: {where} has no function '{name}'.")
    return function


def function_name(reference: str | Callable[..., Any]) -> str:
    """What a function's results are logged as."""
    if isinstance(reference, str):
        return reference.rpartition(":")[2]
    function = getattr(reference, "func", reference)
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def _load_file(path: Path) -> ModuleType:
    source = path.read_bytes()
    # Named by place and content, so that an edited file is run again and an unchanged one is not.
    name = "tunery_user_" + hashlib.sha256(bytes(path.resolve()) + source).hexdigest()[:16]
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path.resolve())
        folder = str(path.resolve().parent)
        sys.path.insert(0, folder)  # its neighbours import as they would in a script
        try:
            exec(compile(source, module.__file__, "exec"), module.__dict__)
        except BaseException:
            del sys.modules[name]
            raise
        finally:
            if folder in sys.path:  # by value, as the file may have changed the path too
                sys.path.remove(folder)
    return sys.modules[name]
