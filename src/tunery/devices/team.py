"""The processes of one run, and how they agree. A single process is a team of one."""

import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from tunery.core.errors import TrainingError, TuneryError
from tunery.core.types import T
from tunery.core.users_code import Interrupted

PATIENCE = 8
"""The seconds that a process with an error waits for the others to hear of it."""


@dataclass(eq=False)
class Team:
    """Every decision passes through `gather`, so a process with an error can join whichever call is next.

    Tensors travel apart, on torch.distributed's default group.
    """

    rank: int = 0
    size: int = 1
    device_index: int = 0
    neighbours: int = 1
    """The processes on this node, this one included."""
    group: Any = None
    agreed: BaseException | None = None
    """The error that every process knows of, and is ending with."""
    broken: bool = False
    hosts: Sequence[str] = ()
    """Each process's node."""
    exchanges: int = 0
    waiting_since: float | None = None
    """When this process came to the exchange that it is in."""
    relay: Callable[[dist.Store], None] | None = None
    """What the heartbeat's thread calls at each beat, with a store that all processes share."""

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every process's value, by rank. It raises the error that another process brings instead."""
        if self.size == 1:
            return [value]
        errors, values = zip(*self._exchange(None, value), strict=True)
        if error := next(filter(None, errors), None):
            self.agreed = error
            raise error
        return list(values)

    def lead(self, work: Callable[[], T]) -> T:
        """The first process does `work` while the others wait. All get its result, or its error."""
        if self.size == 1:
            return work()
        try:
            result = work() if self.leads else None
        except Exception as error:
            self.agree_on(error)
            raise
        return self.gather(result)[0]  # type: ignore[return-value]

    def in_turn(self, work: Callable[[], T]) -> T:
        """Each process's own result. The first fills the caches, so the others find them full."""
        first: list[T] = []
        self.lead(lambda: first.append(work()))
        return first[0] if first else work()

    def agree_on(self, error: BaseException) -> bool:
        """Tell the others of an error, and say whether all now know of it.

        They may never come, as when they wait for this process's part of a tensor. After a signal they do,
        however long their micro-batch takes.
        """
        if self.size == 1 or error is self.agreed:
            return True

        def tell() -> None:
            with suppress(TrainingError):
                self._exchange(portable(error, self.rank), None)
                self.agreed = error

        telling = threading.Thread(target=tell, daemon=True)
        telling.start()
        telling.join(None if isinstance(error, Interrupted) else PATIENCE)
        self.broken |= error is not self.agreed
        return not self.broken

    def _exchange(self, error: BaseException | None, value: object) -> list[Any]:
        found: list[Any] = [None] * self.size
        self.waiting_since, self.exchanges = time.monotonic(), self.exchanges + 1
        try:
            if not self.broken:
                with suppress(RuntimeError):  # gloo's, for a connection that has closed
                    dist.all_gather_object(found, (error, value), self.group)
                    return found
        finally:
            self.waiting_since = None
        self.broken = True
        raise TrainingError("Another process of this run has ended. Continue with `tunery resume`.")


def portable(error: BaseException, rank: int) -> BaseException:
    """What another process should raise for this one's error. Unlike some errors, it can be pickled."""
    if isinstance(error, KeyboardInterrupt | SystemExit | Interrupted):
        return error
    if isinstance(error, TuneryError):
        return type(error)(f"Process {rank}: {error}" if rank else str(error))
    return RuntimeError(f"Process {rank} failed:\n{''.join(traceback.format_exception(error))}")
