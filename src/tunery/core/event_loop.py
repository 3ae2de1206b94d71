"""Where users' `async` functions run."""

import asyncio
import threading
from collections.abc import Awaitable
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from typing import TypeVar

T = TypeVar("T")


def started(work: Awaitable[T]) -> Future[T]:
    async def awaited() -> T:
        return await work

    return asyncio.run_coroutine_threadsafe(awaited(), _event_loop())


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the whole run, as clients keep connections on it; in a thread, as a notebook has its own."""
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            with suppress(SystemExit):  # it leaves the loop, and reaches the caller as its task's result
                loop.run_forever()

    threading.Thread(target=serve, name="tunery-functions", daemon=True).start()
    return loop
