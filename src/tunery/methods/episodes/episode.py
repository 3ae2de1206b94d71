"""One episode, as a script that yields what it waits for: a prompt to be answered, or a future."""

import copy
import math
from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from tunery.core.errors import DataError, TrainingError
from tunery.core.types import Ids
from tunery.data.chat.replies import Replies, Reply
from tunery.data.chat.template import Chat
from tunery.data.schema.messages import REASONING_FIELDS, Message, RowError, json_text
from tunery.methods.episodes.context import Context
from tunery.methods.episodes.toolbox import Result, Toolbox
from tunery.sampling.generator import Sample

Script = Generator[Ids | Future[Any], Any, None]


class Episode:
    def __init__(
        self,
        chat: Chat,
        replies: Replies,
        opening: Mapping[str, Any],
        toolbox: Toolbox,
        *,
        seed: int,
        max_turns: int,
        limit: int,
    ) -> None:
        """`opening` is as in `Prompted`, and `limit` the most tokens in a prompt and its answer."""
        self._chat, self._replies, self.toolbox, self._args = chat, replies, toolbox, opening.get("args")
        self._tools = opening.get("tools") or toolbox.toolkit.schemas
        self.seed, self._max_turns, self._limit = seed, max_turns, limit
        self.messages: list[Message] = list(opening["messages"])
        self._asked = len(self.messages)
        self.context = Context(chat.codec, limit)
        self.samples: list[Sample] = []
        self.counts: Counter[str] = Counter()
        self.prompt = self.text = self.said = ""
        """The first prompt, the last turn as it was sampled, and what that says apart from its reasoning."""
        self.reward: float | None = None
        self.troubles: dict[str, str] = {}
        """What the user should hear of once, by its kind."""

    @property
    def added(self) -> list[Message]:
        return self.messages[self._asked :]

    def play(self, row: Mapping[str, Any]) -> Script:
        yield from self._reset(row)
        yield from self._turns(responds=self.toolbox.toolkit.has("respond"))
        if self.toolbox.toolkit.has("get_reward"):
            reward = yield self.toolbox.ask("get_reward")
            if reward is not None and (not hasattr(reward, "__float__") or math.isinf(reward)):
                raise self._wrong("get_reward", reward, "a finite number")
            self.reward = None if reward is None else float(reward)

    def answer(self, reset: bool) -> Script:
        """For a chat, where a person responds and nothing is rewarded."""
        if reset:
            yield from self._reset({})
        yield from self._turns(responds=False)

    def _reset(self, row: Mapping[str, Any]) -> Script:
        more = (yield self.toolbox.reset(copy.deepcopy(row))) if self.toolbox.toolkit.make else None
        if more := self._text("reset", more):
            self.messages[-1] = self.messages[-1] | {"content": self.messages[-1]["content"] + more}

    def _turns(self, responds: bool) -> Script:
        """The last turn's calls are made too, as they may be the move that wins. Its messages end there."""
        prompt = self._first_prompt()
        while True:
            found = yield prompt
            reply = self._take(prompt, found)
            news: list[Message] = []
            yield from self._results(reply, news)
            if not news and responds:
                response = self._text("respond", (yield self.toolbox.ask("respond", reply.said)))
                news += [] if response is None else [{"role": "user", "content": response}]
            if not news:
                self.counts["unfinished"] = int(not found.stopped)
                return
            if len(self.samples) == self._max_turns or (following := self._next_prompt(news)) is None:
                self.counts["unfinished"] = 1
                return
            self.messages, prompt = self.messages + news, following

    def _render(self, messages: Sequence[Message]) -> str:
        return self._chat.render(messages, self._tools, True, self._args)

    def _first_prompt(self) -> Ids:
        try:
            self.prompt = self._render(self.messages)
            prompt = self.context.prompt(self.prompt)
        except RowError as error:
            raise DataError(f"Cannot render {self.toolbox.where}: {error}") from error
        if len(prompt) >= self._limit:
            raise DataError(
                f"With its tools and what reset adds, the prompt of {self.toolbox.where} fills max_length "
                f"({self._limit}), so no response fits. Shorten it, or raise max_length."
            )
        return prompt

    def _next_prompt(self, news: list[Message]) -> Ids | None:
        try:
            prompt = self.context.prompt(self._render(self.messages + news))
        except RowError as error:  # the model can write anything, and that must not stop a run
            self.troubles["template"] = f"An episode ended early, on {self.toolbox.where}: {error}"
            return None
        if len(prompt) < self._limit:
            return prompt
        self.troubles["length"] = (
            f"An episode ended early, on {self.toolbox.where}: with {sum(len(m['content']) for m in news):,} "
            f"characters of results, its chat exceeds {self._limit:,} tokens, so the model never read them. "
            "Return less, or raise max_length. Such episodes are counted in unfinished."
        )
        return None

    def _take(self, prompt: Ids, found: Sample) -> Reply:
        self.samples.append(found)
        self.context.add(found.ids)
        self.text = self.context.text_of(prompt, found.ids[: -1 if found.stopped else None])
        reply = self._replies.read(self.text, self._tools)
        message, self.said = {"role": "assistant", **reply.fields}, reply.said
        before = sum(len(earlier.get("tool_calls", ())) for earlier in self.messages)
        for number, call in enumerate(reply.calls, before + 1):
            call.id = f"call{number:05}"  # as `for_template` numbers them
            function = {"name": call.name, "arguments": copy.deepcopy(call.arguments)}
            message.setdefault("tool_calls", []).append(
                {"id": call.id, "type": "function", "function": function}
            )
        self.messages.append(message)
        return reply

    def _results(self, reply: Reply, news: list[Message]) -> Script:
        """A turn's calls are made in their order, as one may change what the next finds."""
        if reply.problem:
            text = self._counted(
                Result(f"Error: the tool call cannot be read: {reply.problem}.", "malformed")
            )
            of_tool = (
                {"name": "error", "tool_call_id": "call00000"} if self._replies.error_role == "tool" else {}
            )
            news.append({"role": self._replies.error_role, "content": text, **of_tool})
        for call in reply.calls:
            result = yield self.toolbox.call(call, [tool["function"]["name"] for tool in self._tools])
            if result.error in ("exception", "timeout"):
                self.troubles[f"{call.name} {result.error}"] = (
                    f"The tool {call.name} failed on {self.toolbox.where}, and the model was told: "
                    f"{result.text!r:.200}. Such calls are counted in tool_errors."
                )
            news.append(
                {"role": "tool", "content": self._counted(result), "name": call.name, "tool_call_id": call.id}
            )

    def _counted(self, result: Result) -> str:
        self.counts.update(
            ["tool_calls", *(["tool_errors", f"tool_errors/{result.error}"] if result.error else [])]
        )
        return _encodable(result.text)

    def _text(self, method: str, value: object) -> str | None:
        if value is not None and not isinstance(value, str):
            raise self._wrong(method, value, "a string")
        return value and _encodable(value)

    def _wrong(self, method: str, value: object, wanted: str) -> TrainingError:
        where = self.toolbox.where
        return TrainingError(
            f"The environment's {method} returned {value!r:.60}, on {where}. Return {wanted}, or None."
        )


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()


def transcript(messages: Sequence[Message]) -> str:
    """For people to read."""
    lines = []
    for message in messages:
        lines += [f"[reasoning] {message[field]}" for field in REASONING_FIELDS if field in message]
        if message["content"] or "tool_calls" not in message:
            lines.append(f"[{message['role']}] {message['content']}")
        for call in message.get("tool_calls", ()):
            lines.append(f"[call] {call['function']['name']} {json_text(call['function']['arguments'])}")
    return "\n".join(lines)
