"""Running a piece of work on every process of a run.

With `devices`, the caller is the first process, so its callbacks and its display work as they do alone. The
others are fresh interpreters that get the work as a pickle, so the caller's script is never run again.
"""

import io
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FunctionType
from typing import Any

import cloudpickle
import torch.distributed as dist

from tunery.core.console import notice, silence, warn
from tunery.core.errors import SettingError, TrainingError
from tunery.core.types import T
from tunery.devices.accelerators import find_device_type
from tunery.devices.device import Device
from tunery.devices.distributed.joining import join_launcher, join_locally
from tunery.devices.distributed.rendezvous import Place, given_place, in_slurm_shell
from tunery.devices.team import PATIENCE, Team

Work = Callable[[Team], T]
WORKER = (sys.executable, "-Pm", "tunery.devices.distributed.worker")


def on_every_process(
    work: Work[T], device: str = "auto", devices: int = 1, others: Callable[[], Work[Any]] | None = None
) -> T:
    """Return this process's result. `others()` is the work for the processes started here, if it differs."""
    place = given_place()
    if place is None and devices == 1:
        if in_slurm_shell():
            notice(
                "This shell is one task of `srun --pty`, so the command runs as one process. "
                "For more, give --devices, or start it with `srun --overlap`."
            )
        return work(Team())
    device_type = find_device_type(device)
    if device_type.backend is None:
        raise SettingError(
            f"devices: {device_type.kind} trains in one process. Start only one, or use --device cpu."
        )
    if sys.platform == "win32":
        raise SettingError(
            "devices: several processes cannot train together on Windows, where PyTorch has no NCCL. "
            "Use one process, or train in WSL."
        )
    if place:
        with join_launcher(place, device_type) as team:
            if devices not in (1, team.neighbours, team.size):
                warn(
                    f"devices: {devices} is ignored, as the launcher started {team.neighbours} on this node. "
                    "Give srun --ntasks-per-node, or torchrun --nproc-per-node."
                )
            return _under_launcher(work, team)
    if devices > device_type.count():
        raise SettingError(
            f"devices: {devices} were asked for, and {device_type.count()} {device_type.kind} devices are "
            "visible. Ask for fewer."
        )
    if dist.is_initialized():
        raise SettingError("devices: this process is in a process group already. Leave the setting out.")
    return _as_launcher(work, carried(others() if others else work, "This job"), device_type, devices)


def own_environment() -> dict[str, str]:
    """For a process that imports what the caller would, wherever it runs and whatever is on its path."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


def carried(value: object, name: str) -> bytes:
    pickler = _Pickler(file := io.BytesIO())
    try:
        pickler.dump(value)
        return file.getvalue()
    except Exception as error:
        raise SettingError(
            f"{name} cannot be sent to other processes ({error}). "
            "Give a file, or a function as file.py:name, or leave out devices."
        ) from error


class _Pickler(cloudpickle.Pickler):
    """Code from a module that was loaded by its path travels whole, as that of a script or notebook does."""

    def reducer_override(self, value: object) -> Any:
        is_code = isinstance(value, type | FunctionType)
        module = sys.modules.get(value.__module__) if is_code else None
        if module and hasattr(module, "__file__") and module.__name__ != "__main__":
            package = module.__name__.partition(".")[0]
            if not any(finder.find_spec(package, None) for finder in sys.meta_path):
                cloudpickle.register_pickle_by_value(module)
        return super().reducer_override(value)


def _under_launcher(work: Work[T], team: Team) -> T:
    try:
        result = work(team)
        team.gather(None)
        return result
    except BaseException as error:
        if team.agree_on(error):
            with suppress(TrainingError):
                team.gather(None)  # a launcher ends all at the first exit, and the first has more to do
        else:
            silence(False)  # nobody else can say what happened
        raise


def _as_launcher(work: Work[T], payload: bytes, device_type: type[Device], size: int) -> T:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tunery-")))
        (folder / "work").write_bytes(payload)
        workers, team = _Workers(folder), Team()
        try:
            workers.start(device_type, size)
            with workers.watched(device_type):
                team = stack.enter_context(join_locally(Place(0, size, 0), device_type, folder / "meeting"))
                result = work(team)
                team.gather(None)
            return result
        except BaseException as error:
            if error is not team.agreed and (cause := workers.failure(suspected=team.broken)):
                raise cause from None
            raise
        finally:
            workers.stop()  # first, as leaving the group would wait for them


class _Abandoned(BaseException):
    """Raised in the first process when another has ended. No `except Exception` may swallow it."""


class _Workers:
    """The other processes. None ends by itself unless something is wrong; see `worker`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.processes: dict[int, subprocess.Popen[bytes]] = {}
        self.ended: dict[int, int] = {}

    def start(self, device_type: type[Device], size: int) -> None:
        for rank in range(1, size):
            self.processes[rank] = subprocess.Popen(
                [*WORKER, self.folder, device_type.kind, str(rank), str(size)],
                stdin=subprocess.PIPE,
                env=own_environment(),
                start_new_session=True,  # Ctrl-C is for the first process, which tells the others
            )
        while len(list(self.folder.glob("ready-*"))) < size - 1:
            if self._poll():
                raise _Abandoned
            time.sleep(0.05)

    @contextmanager
    def watched(self, device_type: type[Device]) -> Iterator[None]:
        """When one ends, end the others. That breaks what this process waits for; if not, interrupt it."""
        done = threading.Event()
        interruptible = threading.current_thread() is threading.main_thread()

        def watch() -> None:
            while not self._poll():
                if done.wait(0.1):
                    return
            self.stop()
            device_type.abort_collectives()
            if not done.wait(PATIENCE) and interruptible:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)

        def interrupt(*_: object) -> None:
            if self.ended and not done.is_set():
                raise _Abandoned

        # Not SIGUSR1, which schedulers send and users' programs handle.
        before = signal.signal(signal.SIGURG, interrupt) if interruptible else None
        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()
            if interruptible:
                signal.signal(signal.SIGURG, before or signal.SIG_DFL)

    def failure(self, suspected: bool) -> BaseException | None:
        """Why the first process to end did so. The others' errors only follow from that."""
        deadline = time.monotonic() + (2 if suspected else 0.3)  # connections close before a process has gone
        while not self._poll() and time.monotonic() < deadline:
            time.sleep(0.02)
        for rank, code in self.ended.items():
            if -code in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):  # before training: nothing to save
                return SystemExit(128 - code)
            if code < 0 or not (self.folder / "errors").exists():
                how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
                return TrainingError(
                    f"Process {rank} {how}, so all were ended. If memory ran out, set a lower --memory. "
                    "`tunery resume` continues from the last checkpoint."
                )
        return pickle.loads((self.folder / "errors").read_bytes()) if self.ended else None

    def stop(self) -> None:
        for process in self.processes.values():
            process.kill()
        for process in self.processes.values():
            process.wait()
            if process.stdin:
                process.stdin.close()

    def _poll(self) -> bool:
        if not self.ended:
            codes = {rank: process.poll() for rank, process in self.processes.items()}
            self.ended = {rank: code for rank, code in codes.items() if code is not None}
        return bool(self.ended)
