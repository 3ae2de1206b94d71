"""Holding a run folder: finding a free one, clearing a start that failed, and following one that moves."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, count
from pathlib import Path

from filelock import FileLock, Timeout

from tunery.core.console import warn
from tunery.core.errors import StorageError
from tunery.devices.team import Team
from tunery.run.folder import overwrite
from tunery.settings.recipe import Training
from tunery.storage.folder import FROM_THE_START, FROM_TRAINING, STARTING, Run, is_run
from tunery.storage.staging import remove, sweep, write_text

_LOCK = ".lock"


@contextmanager
def claim_new(settings: Training, team: Team) -> Iterator[Path]:
    """The first process holds a free folder for a new run. Only `overwrite` replaces what is there."""
    with ExitStack() as stack:
        folder = team.lead(lambda: stack.enter_context(_starting(_new_folder(settings), settings)))
        for parent in (*reversed(folder.absolute().parents), folder):
            with suppress(OSError):  # NFS remembers that a name was missing until its folder is opened
                os.scandir(parent).close()
        if not (folder / STARTING).exists():
            raise StorageError(f"{folder} is not shared with this node. Give an --out that all nodes share.")
        yield folder


@contextmanager
def _starting(folder: Path, settings: Training) -> Iterator[Path]:
    place, made = folder.absolute(), not folder.exists()
    if not (folder / STARTING).exists() and not (settings.overwrite and is_run(folder)):
        _refuse_if_taken(folder)  # before a lock is left in it
    with claimed(folder), (place / _LOCK).open("rb") as lock:
        if not has_begun(place):
            _clear_start(place)
        try:
            if settings.overwrite and is_run(place):
                aside = overwrite.place_aside(Run(folder), settings)
                write_text(place / STARTING, aside.name)
                overwrite.set_aside(aside)
            _refuse_if_taken(folder)  # another process may have been quicker
            announce(place)
            yield folder
        finally:
            with suppress(OSError):  # by now the place may be empty, or another run's
                if os.path.samestat(os.fstat(lock.fileno()), (place / _LOCK).stat()) and not has_begun(place):
                    _clear_start(place)
                    if made and os.listdir(place) == [_LOCK]:  # noqa: PTH208
                        remove(place)


def announce(folder: Path, *names: str) -> None:
    """Say what a start is about to write. Only that is cleared if the run never begins."""
    write_text(folder / STARTING, "\n".join([*_announced(folder), *names]))


def _announced(folder: Path) -> list[str]:
    return (folder / STARTING).read_text("utf-8").split() if (folder / STARTING).exists() else []


def has_begun(folder: Path) -> bool:
    """A fork has a run.json before its own settings are checked and recorded."""
    return is_run(folder) and "run.json" not in _announced(folder)


def _clear_start(folder: Path) -> None:
    sweep(folder)
    announced = _announced(folder)
    for name in ("run.json", *FROM_THE_START, *FROM_TRAINING):
        if name in announced and (folder / name).exists():
            remove(folder / name)
    for aside in overwrite.asides(folder):
        if aside.name in announced:
            write_text(folder / STARTING, aside.name)  # what comes back under those names is the old run's
            overwrite.put_back(aside, folder)
    (folder / STARTING).unlink(missing_ok=True)


def _new_folder(recipe: Training) -> Path:
    if recipe.out is not None:
        return Path(recipe.out).expanduser()
    name = Path(recipe.model).name if isinstance(recipe.model, str) else type(recipe.model).__name__
    stem = re.sub(r"[^\w.-]", "-", name).lower()
    return next(path for number in count(1) if not (path := Path("runs", f"{stem}-{number}")).exists())


def _refuse_if_taken(folder: Path) -> None:
    if is_run(folder):
        raise StorageError(
            f"{folder} holds another run. Resume it with `tunery resume {shlex.quote(str(folder))}`, "
            "or give another --out. --overwrite replaces it."
        )
    if taken := [name for name in (*FROM_TRAINING, *FROM_THE_START) if (folder / name).exists()]:
        raise StorageError(f"{folder} already has {taken[0]}, which a run would replace. Give another --out.")


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold the folder for this process. The system lets go of the lock if the process dies."""
    lock = FileLock(folder.absolute() / _LOCK)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout:
        raise StorageError(
            f"Another process is training in {folder}. Wait for it, or give another --out."
        ) from None
    except OSError as error:
        raise StorageError(f"Cannot write in {folder}: {error.strerror}. Give another --out.") from error
    try:
        yield
    finally:
        with suppress(OSError):
            lock.release()


class Anchor:
    """Keeps a run that is training with its folder, whatever is done to that meanwhile."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._records = {name: (run.path / name).read_text("utf-8") for name in ("recipe.yaml", "run.json")}
        self._stack = ExitStack()
        self._take_hold()

    def _take_hold(self) -> None:
        self._handle = os.open(self.run.path, os.O_RDONLY) if os.name == "posix" else None
        if self._handle is not None:
            self._stack.callback(os.close, self._handle)

    def follow(self) -> None:
        """Call it before writing."""
        run = self.run
        if self._handle is not None and not self._is_at(run.path):
            # Linux knows where it went. Elsewhere, a renamed folder is found among its neighbours.
            places = [Path(f"/proc/self/fd/{self._handle}").resolve(), *run.path.parent.glob("*")]
            if moved := next(filter(self._is_at, places), None):
                warn(f"{run.path} was moved to {moved}, so the run continues there.")
                run.path = moved
            else:  # deleted, and another run may have the name by now
                names = chain([run.path], (Path(f"{run.path}-{number}") for number in count(2)))
                gone, run.path = run.path, next(name for name in names if not name.exists())
                warn(f"{gone} was deleted, so the run saves what is left in {run.path}.")
                self._stack.enter_context(claimed(run.path))
                self._take_hold()
        if lost := [name for name in self._records if not (run.path / name).exists()]:
            warn(f"{run.path / lost[-1]} was deleted while the run trained, and is written again.")
            for name in lost:
                write_text(run.path / name, self._records[name])

    def _is_at(self, path: Path) -> bool:
        with suppress(OSError):
            return self._handle is not None and os.path.samestat(path.stat(), os.fstat(self._handle))
        return False

    def close(self) -> None:
        self._stack.close()
