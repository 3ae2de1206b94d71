"""Stores kept by content, and built once however many processes ask."""

import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from weakref import WeakSet

from filelock import FileLock, Timeout

from tunery.core.console import notice
from tunery.core.errors import StorageError
from tunery.data.store.eviction import evict, mark_used, size_limit
from tunery.data.store.store import Store
from tunery.storage.staging import staged, sweep

_OPEN: WeakSet[Store] = WeakSet()
"""A run's first source must outlast the building of its others, however long they take."""


def cache_folder() -> Path:
    if chosen := os.environ.get("TUNERY_CACHE"):
        return Path(chosen).expanduser()
    usual = {"darwin": "~/Library/Caches", "win32": "~/AppData/Local"}.get(sys.platform, "~/.cache")
    return Path(os.environ.get("XDG_CACHE_HOME") or usual).expanduser() / "tunery"


def cached(key: Sequence[str], name: str, files: Sequence[str], write: Callable[[Path], None]) -> Store:
    """The store for `key`, which `write` makes if no process has yet.

    The same content under other names is the same file, whose account takes the new names as it is read.
    """
    folder = cache_folder() / "data" / _hash([_code_digest(), *key])
    target, names = folder / "examples.arrow", [name, *files]
    limit = size_limit()
    mark_used(folder)
    if store := _if_sound(target, names):
        _OPEN.add(store)
        return store
    with _locked(folder, name):
        if not _if_sound(target, names):
            sweep(folder)
            with staged(target) as stage:
                write(stage)
    _OPEN.add(store := Store(target, names))
    evict(folder.parent, limit, keep={held.path.parent for held in _OPEN})
    return store


def _if_sound(path: Path, names: Sequence[str]) -> Store | None:
    with suppress(StorageError):  # a missing or damaged file is built again
        return Store(path, names)
    return None


@contextmanager
def _locked(folder: Path, name: str) -> Iterator[None]:
    # The system frees this lock when its holder dies, so a kill blocks nobody.
    lock = FileLock(folder / "lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=2)
        except Timeout:
            notice(f"Waiting for another process that is preparing {name}.")
            lock.acquire()
    except OSError as error:
        raise StorageError(
            f"Cannot write to the data cache in {cache_folder()}: {error.strerror or error}. "
            "Set TUNERY_CACHE to a folder that you can write to."
        ) from error
    try:
        yield
    finally:
        lock.release()


@cache
def _code_digest() -> str:
    """Changes with the code that turns rows into tokens, so that an upgrade never reuses old ones."""
    package = Path(__file__).parents[2]
    files = sorted([*package.glob("data/**/*.py"), package / "core/types.py"])
    sources = [file.read_text(encoding="utf-8") for file in files]
    return _hash([*sources, version("tokenizers"), version("transformers")])


def _hash(texts: Sequence[str]) -> str:
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:32]
