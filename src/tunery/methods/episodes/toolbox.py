"""One episode's tools and environment. Every call returns at once, with a future."""

import asyncio
import inspect
import threading
import weakref
from collections.abc import Awaitable, Callable, Collection, Mapping
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

from tunery.core.errors import TrainingError
from tunery.core.event_loop import started
from tunery.data.schema.messages import ToolCall, json_text
from tunery.methods.episodes.toolkit import Toolkit


class Result(NamedTuple):
    """What the model is told of a call."""

    text: str
    error: str = ""
    """malformed, unknown, exception or timeout."""


class _Outcome(NamedTuple):
    """An error is a value here, since SystemExit or CancelledError in a future would end more than a call."""

    value: Any = None
    error: BaseException | None = None


class _Worker:
    """A thread that never keeps the process alive, as a pool's would while a tool hangs."""

    def __init__(self) -> None:
        self.work: SimpleQueue[tuple[Callable[[], Any], Future[_Outcome]] | None] = SimpleQueue()
        threading.Thread(target=self._serve, args=[self.work], name="tunery-tools", daemon=True).start()
        weakref.finalize(self, self.work.put, None)

    @staticmethod
    def _serve(work: SimpleQueue[tuple[Callable[[], Any], Future[_Outcome]] | None]) -> None:
        while item := work.get():
            function, future = item
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(_Outcome(function()))
                except BaseException as error:
                    future.set_result(_Outcome(error=error))
            del item, function, future  # they hold the toolbox, whose end ends this thread


class Toolbox:
    """Plain functions run on the episode's own thread, so what `reset` opens, its tools can use."""

    def __init__(self, toolkit: Toolkit, where: str) -> None:
        """`where` names the row, for messages."""
        self.toolkit, self.where = toolkit, where
        self._worker, self.environment = _Worker(), None

    def reset(self, row: Mapping[str, Any]) -> Future[Any]:
        """Make the environment. Its `reset` gets the columns that it takes."""

        def begin() -> Any:
            assert self.toolkit.make
            self.environment = environment = self.toolkit.make()
            if not self.toolkit.has("reset"):
                return None
            parameters = inspect.signature(environment.reset).parameters
            takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
            return environment.reset(**{k: v for k, v in row.items() if takes_all or k in parameters})

        return started(self._must("reset", begin))

    def ask(self, method: str, *arguments: object) -> Future[Any]:
        """`respond` or `get_reward`."""
        return started(self._must(method, partial(getattr(self.environment, method), *arguments)))

    def call(self, call: ToolCall, offered: Collection[str]) -> Future[Result]:
        return started(self._call(call, offered))

    async def _call(self, call: ToolCall, offered: Collection[str]) -> Result:
        if call.name not in offered:
            return Result(f"Error: there is no tool {call.name!r:.60}. Use {', '.join(offered)}.", "unknown")
        function = self.toolkit.functions.get(call.name) or getattr(self.environment, call.name)
        try:
            inspect.signature(function).bind(**call.arguments)
        except TypeError as error:
            return Result(f"Error: wrong arguments for {call.name}: {error}.", "malformed")
        outcome = await self._in_time(self._text_of(partial(function, **call.arguments)))
        if outcome is None:
            if not inspect.iscoroutinefunction(function):
                self._worker = _Worker()  # a thread cannot be stopped, so it is left behind
            return Result(f"Error: {call.name} timed out after {self.toolkit.timeout:g} seconds.", "timeout")
        text, failure = outcome
        return Result(f"Error: {_described(failure)}", "exception") if failure else Result(text)

    async def _text_of(self, function: Callable[[], Any]) -> _Outcome:
        value, error = await self._run(function)
        if error or isinstance(value, str):
            return _Outcome(value, error)
        return await self._run(lambda: json_text(value) if isinstance(value, dict | list) else str(value))

    async def _must(self, name: str, function: Callable[[], Any]) -> Any:
        """A fault here is the environment's and not the model's, so it stops the run."""
        outcome = await self._in_time(self._run(function))
        if outcome is None:
            raise TrainingError(
                f"The environment's {name} timed out after {self.toolkit.timeout:g} seconds, on "
                f"{self.where}. Fix it, or raise --tool-timeout."
            )
        value, error = outcome
        if error:
            raise TrainingError(
                f"The environment's {name} raised {_described(error)}, on {self.where}. Fix it."
            ) from error
        return value

    async def _in_time(self, work: Awaitable[_Outcome]) -> _Outcome | None:
        """None after `tool_timeout`. Not `wait_for`, which waits for a function that ignores cancellation."""
        task = asyncio.ensure_future(work)
        await asyncio.wait([task], timeout=self.toolkit.timeout)
        return None if task.cancel() else task.result()

    async def _run(self, function: Callable[[], Any]) -> _Outcome:
        future: Future[_Outcome] = Future()
        self._worker.work.put((function, future))
        outcome = await asyncio.wrap_future(future)
        if not inspect.isawaitable(outcome.value):
            return outcome
        try:
            return _Outcome(await outcome.value)
        except BaseException as error:
            return _Outcome(error=error)


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")
