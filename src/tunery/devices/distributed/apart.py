"""Pieces of work side by side, each in a process of its own, so that whatever ends one spares the rest."""

import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from queue import SimpleQueue

import torch

from tunery.core.console import notice
from tunery.core.users_code import ending_signals
from tunery.devices.distributed.launch import WORKER, carried, own_environment
from tunery.devices.team import Team

Work = Callable[[Team], object]
"""It is given a team of one, which names a device that no other work has."""


def side_by_side(works: Mapping[str, Work], devices: int) -> dict[str, str]:
    """Why each work that failed did so. A signal to stop is passed on, so that all can save."""
    pool = _Pool(min(devices, len(works)))
    with _ending_on_signals(), ThreadPoolExecutor(pool.size or 1) as threads:
        try:
            futures = {name: threads.submit(pool.run, name, work) for name, work in works.items()}
            return {name: error for name, future in futures.items() if (error := future.result())}
        except BaseException:
            try:
                pool.stop(subprocess.Popen.terminate)
                threads.shutdown()
            finally:  # after a second Ctrl-C, at once
                pool.stop(subprocess.Popen.kill)
            raise


class _Pool:
    def __init__(self, size: int) -> None:
        self.size, self.stopping, self.lock = size, False, threading.Lock()
        self.started: list[subprocess.Popen[str]] = []
        self.free: SimpleQueue[int] = SimpleQueue()
        for index in range(size):
            self.free.put(index)
        self.environment = own_environment() | {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
        self.environment.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // (size or 1))))

    def run(self, name: str, work: Work) -> str | None:
        index = self.free.get()
        try:
            with tempfile.TemporaryDirectory(prefix="tunery-") as folder:
                team = Team(device_index=index, neighbours=self.size)
                return self._in_a_process(name, partial(work, team), Path(folder))
        finally:
            self.free.put(index)

    def _in_a_process(self, name: str, work: Callable[[], object], folder: Path) -> str | None:
        with self.lock:
            if self.stopping:
                return None
            (folder / "work").write_bytes(carried(work, name))
            process = subprocess.Popen(
                [*WORKER, folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
                env=self.environment,
                start_new_session=True,  # Ctrl-C is for this process, which tells the others
            )
            self.started.append(process)
        with process:
            for line in process.stdout or ():
                notice(f"[{name}] {line.rstrip()}")
            code = process.wait()
        if (folder / "error").exists():
            return (folder / "error").read_text("utf-8")
        if code < 0:
            return (
                f"Its process was killed by {signal.Signals(-code).name}. If memory ran out, lower --memory."
            )
        return f"Its process exited with {code}." if code else None

    def stop(self, how: Callable[["subprocess.Popen[str]"], None]) -> None:
        with self.lock:
            self.stopping = True
            for process in self.started:
                how(process)


@contextmanager
def _ending_on_signals() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = {n: signal.signal(n, lambda number, _: sys.exit(128 + number)) for n in ending_signals()}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
