"""Signals that stop a run, held back until it can save."""

import math
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any, Self

import torch.distributed as dist

from tunery.core.console import warn
from tunery.core.users_code import Interrupted, ending_signals, running
from tunery.devices.team import Team

_PATIENCE = 2.0
"""The seconds that a callback has to return after a signal, and then between interruptions."""
_INTERRUPTIONS = 3
_GRACE = 3.0
"""The seconds that a step has to finish after a signal. torchrun and Slurm kill after 30."""

if hasattr(os, "register_at_fork"):  # or a signal to a reward's child would count as the run's
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


class Signals:
    """A second Ctrl-C stops the run at once. A function that hangs is interrupted.

    If it swallows that again and again, `last_words` is called and the process ends.
    """

    def __init__(self, team: Team, last_words: Callable[[Interrupted], object]) -> None:
        self.received = 0
        self.forced = False
        self._team, self._pid = team, os.getpid()
        self._last_words, self._interruptions, self._reminded = last_words, 0, False
        self._relayed, self._ctrl_c, self._abandon_at = 0, False, math.inf
        self._handlers: dict[int, Any] = {}
        self._stack, self._over, self._ending = ExitStack(), threading.Event(), threading.Lock()
        self._reminder = threading.Thread(target=self._remind, daemon=True)

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, *ending_signals()]
            self._handlers = {number: signal.signal(number, self._note) for number in numbers}
            if self._team.size > 1:
                self._stack.enter_context(self._relaying())
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self._ending:
            self._over.set()
        self._stack.close()
        if self.received:
            self._reminder.join()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        running.signal = 0
        if isinstance(error, Interrupted):  # end as the signal would have ended a Python program
            (number,) = error.args
            usual = KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
            if error is self._team.agreed:
                self._team.agreed = usual
            raise usual from None

    @contextmanager
    def abandoning(self) -> Iterator[None]:
        """Inside, work that outlasts a signal by a few seconds is given up, at the next `give_way`."""
        before = running.overdue
        running.overdue = lambda: self.received if time.monotonic() >= self._abandon_at else 0
        try:
            yield
        finally:
            running.overdue = before

    @contextmanager
    def _relaying(self) -> Iterator[None]:
        """A signal to one process reaches all, even while its handler waits for an exchange to end."""
        key, (arrived, writer) = f"signal/{self._team.exchanges}", socket.socketpair()

        def relay(store: dist.Store) -> None:
            with suppress(OSError):  # none has come
                if own := [number for number in arrived.recv(256) if number in self._handlers]:
                    store.compare_set(key, "", str(own[0]))
            if not (self.received or self._relayed) and store.check([key]):
                self._relayed = int(store.get(key))
                self._wake()

        with arrived, writer:
            arrived.setblocking(False)
            writer.setblocking(False)
            before, self._team.relay = signal.set_wakeup_fd(writer.fileno()), relay
            try:
                yield
            finally:
                self._team.relay = None
                signal.set_wakeup_fd(before)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # a reward has forked, and ends its child
            signal.signal(number, self._handlers[number])
            signal.raise_signal(number)
            return
        _drop_dead_output()
        again, self._ctrl_c = self._ctrl_c, self._ctrl_c or number == signal.SIGINT
        if not self.received:
            self.received = running.signal = self._relayed or number
            self._abandon_at = time.monotonic() + _GRACE
            self._reminder.start()
            if not running.patient:  # now, as one that holds the GIL would keep the reminder from running
                self._interrupt()
        elif self._reminded and number == signal.SIGTERM:
            self._reminded = False
            self._interrupt()
        elif again and number == signal.SIGINT:
            self.forced = True
            raise KeyboardInterrupt

    def _remind(self) -> None:
        while not self._over.wait(_PATIENCE):
            self._reminded = True
            self._wake()

    def _wake(self) -> None:
        """Only a signal wakes the main thread from a wait."""
        with self._ending:
            if self._over.is_set():
                return
            if hasattr(signal, "pthread_kill"):
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
            else:
                signal.raise_signal(signal.SIGTERM)

    def _interrupt(self) -> None:
        if not (name := running.name):
            return
        self._interruptions += 1
        if self._interruptions == 1:
            warn(f"The run was told to stop, so {name} is interrupted.")
        if self._interruptions <= _INTERRUPTIONS:
            raise Interrupted(self.received)
        running.name = None
        try:
            self._last_words(Interrupted(self.received))
        finally:
            os._exit(128 + self.received)


def _drop_dead_output() -> None:
    """Writing to a terminal that has hung up, or to a `tee` that went with it, would raise."""
    if not hasattr(select, "poll"):
        return
    outputs = select.poll()
    for descriptor in (1, 2):
        outputs.register(descriptor, 0)  # hang-ups and errors are reported unasked
    for descriptor, event in outputs.poll(0):
        if event & (select.POLLHUP | select.POLLERR):
            with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), descriptor)
