"""Encoding chunks on every core. Rendering a template and finding a mask hold the GIL, so it takes processes.

They are forks, which have the encoder as it stands, import nothing, and share their memory with us. A worker
only saves time: a chunk that it does not return is encoded here, so errors are those of one process.
"""

import ctypes
import gc
import logging
import os
import pickle
import signal
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import islice
from multiprocessing.connection import Connection, Pipe
from typing import Generic, NoReturn

import psutil

from tunery.core.types import T, U
from tunery.devices.host import free_memory, usable_cores

_WORKER_BYTES = 2**29  # several times what one usually takes
_LARGEST_TASK = 2**22  # bytes; huge rows are not worth having in every worker at once
_PR_SET_PDEATHSIG = 1


def overlapped(work: Callable[[T], U], items: Iterator[T]) -> Iterator[U]:
    """`map`, with one item's Python running while the tokenizer, which frees the GIL, works on another.

    The first item runs alone, so whatever `work` sets up on first use is set up once.
    """
    yield from map(work, islice(items, 1))
    with ThreadPoolExecutor(2, "tunery-encode") as pool:
        running: deque[Future[U]] = deque()
        try:
            for item in items:
                running.append(pool.submit(work, item))
                if len(running) > 2:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


def most_workers() -> int:
    """0 where they would not help, and on macOS and Windows, which cannot fork safely."""
    if sys.platform != "linux":
        return 0
    most = min(usable_cores(), free_memory() // _WORKER_BYTES)
    if (threads := os.environ.get("RAYON_NUM_THREADS", "")).isdecimal():  # the tokenizer's own limit
        most = min(most, int(threads) or most)
    return most if most > 1 else 0


class Workers(Generic[T, U]):
    """Each has one item at a time. Another starts only while all are busy, up to `most`.

    `work` gets what `pack` made of an item in this process. It hands the item back by raising.
    """

    def __init__(self, work: Callable[[T], U], pack: Callable[[T], T], most: int) -> None:
        self._work, self._pack, self._most = work, pack, most
        self._idle: list[Connection] = []
        self._busy: deque[tuple[T, Connection]] = deque()
        self._ends = ExitStack()

    def map(self, here: Callable[[T], U], items: Iterator[T]) -> Iterator[U]:
        """`map(here, items)`. No other thread may be encoding, or a fork could find its locks taken."""
        with self._ends:
            for item in items:
                task = self._task(item)
                # The oldest gets its next item before its results are written, so that it does not wait.
                full = len(self._busy) >= self._most
                done = [self._collect()] if self._busy and (full or self._busy[0][1].poll()) else []
                if not (task and self._send(item, task)):
                    done += [self._collect() for _ in range(len(self._busy))] + [(item, None)]
                yield from (self._result(here, *one) for one in done)
            while self._busy:
                yield self._result(here, *self._collect())

    def _task(self, item: T) -> bytes | None:
        with suppress(Exception):  # a live row can hold anything
            if len(task := pickle.dumps(self._pack(item), pickle.HIGHEST_PROTOCOL)) <= _LARGEST_TASK:
                return task
        return None

    def _send(self, item: T, task: bytes) -> bool:
        if not self._idle and len(self._busy) >= self._most:
            return False
        try:
            pipe = self._idle.pop() if self._idle else self._start()
            pipe.send_bytes(task)
        except OSError:  # the system allows no more processes, or has ended this one
            self._most -= 1
            return False
        self._busy.append((item, pipe))
        return True

    def _collect(self) -> tuple[T, bytes | None]:
        item, pipe = self._busy.popleft()
        try:
            answer = pipe.recv_bytes()
        except (EOFError, OSError):  # it was killed, perhaps for want of memory, so none takes its place
            self._most -= 1
            return item, None
        self._idle.append(pipe)
        return item, answer

    def _result(self, here: Callable[[T], U], item: T, answer: bytes | None) -> U:
        return pickle.loads(answer) if answer else here(item)

    def _start(self) -> Connection:
        ours, theirs = Pipe()
        self._ends.enter_context(ours)
        parent = os.getpid()
        # The worker keeps them blocked: Ctrl-C and a scheduler's signals are for this process.
        allowed = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            # Python warns of other threads' locks. A worker takes none: it is silent and runs only our code.
            with theirs, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                if (pid := os.fork()) == 0:
                    self._serve(theirs, ours, parent)
            self._ends.callback(_end, psutil.Process(pid))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, allowed)
        return ours

    def _serve(self, pipe: Connection, other_end: Connection, parent: int) -> NoReturn:
        try:
            gc.freeze()  # the parent's garbage may own files or device memory
            other_end.close()
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
            os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads stayed behind
            logging.disable()
            warnings.simplefilter("ignore")
            while os.getppid() == parent:
                task, answer = pipe.recv_bytes(), b""
                with suppress(Exception):
                    answer = pickle.dumps(self._work(pickle.loads(task)), pickle.HIGHEST_PROTOCOL)
                pipe.send_bytes(answer)
        finally:
            os._exit(0)  # without the parent's clean-up, which would delete the file that it is writing


def _end(worker: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        worker.kill()
        worker.wait()
