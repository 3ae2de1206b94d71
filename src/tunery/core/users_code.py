"""Where a signal may cut a run short: in users' functions, which may never return, and between passes."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Interrupted(BaseException):
    """A signal ends the run. No `except Exception` in a user's function may swallow it."""


def ending_signals() -> list[int]:
    """Those, besides Ctrl-C, on which a run saves and ends.

    nohup ignores SIGHUP, and a user's program may have its own use for that or SIGUSR1.
    """
    optional = [signal.SIGUSR1, signal.SIGHUP] if os.name == "posix" else []
    return [signal.SIGTERM, *(number for number in optional if signal.getsignal(number) == signal.SIG_DFL)]


class _Running(threading.local):
    name: str | None = None
    patient = False
    signal = 0
    """The signal that has told the run to stop."""
    overdue: Callable[[], int] | None = None
    """While steps are taken: gives that signal once it is too old to wait for the step, and else 0."""


running = _Running()
"""The function that this thread is in. The weights are at rest then, so it may be interrupted."""


@contextmanager
def calling(name: str, patient: bool = False) -> Iterator[None]:
    """A signal cuts a `patient` call only after a while. Any other is not worth finishing, or beginning."""
    if running.signal and not patient:
        raise Interrupted(running.signal)
    before, running.name, running.patient = running.name, name, patient
    try:
        yield
    finally:
        running.name = before


def give_way() -> None:
    """Call it often in long work that can be dropped without changing what a checkpoint would hold."""
    if running.overdue and (number := running.overdue()):
        raise Interrupted(number)
