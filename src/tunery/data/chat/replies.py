"""What a model wrote in a turn, as the message that its chat template takes: the reverse of `Chat.turn`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tunery.core.errors import SettingError
from tunery.data.chat.call_formats import ARGUMENTS, NAME, CallFormat
from tunery.data.chat.probes import ASKED, MARKER, SAID, THOUGHT, USER, probe_tool, shared_start
from tunery.data.chat.template import Args, Chat
from tunery.data.schema.messages import (
    REASONING_FIELDS,
    ChatMessage,
    Message,
    RowError,
    Tool,
    ToolCall,
    for_template,
)

_USER = ChatMessage("user", ASKED)
_HARDER = {"value": "1", "count": 2, "items": [True, {"key": 'a "b"'}]}


@dataclass(frozen=True)
class Reply:
    said: str
    """Its text, without reasoning or calls. A call that cannot be read stays in it."""
    fields: Message
    """Its `content`, and its reasoning where the template looks for that."""
    calls: Sequence[ToolCall] = ()
    problem: str = ""
    """Why its call cannot be read."""


class Replies:
    """For one template under one set of arguments. With `tools`, one that cannot use any is refused."""

    def __init__(self, chat: Chat, tools: bool, args: Args | None = None) -> None:
        self._chat, self._args, self._tools = chat, args, [probe_tool(NAME)] if tools else None
        self._format: CallFormat | None = None
        self.error_role = "tool"
        """Who tells the model of a call that cannot be read. Some templates take no result without a call."""
        try:
            self._learn_reasoning()
            if tools:
                self._learn_calls()
        except RowError as error:
            raise SettingError(f"{'tools' if tools else 'environment'}: {error}") from error

    def _answer(self, message: ChatMessage) -> str:
        turn = self._chat.turn(for_template([_USER, message]), self._tools, self._args)
        return turn.answer.removesuffix(turn.end)

    def _learn_reasoning(self) -> None:
        plain = self._answer(ChatMessage("assistant", SAID))
        opening, _, rest = self._answer(ChatMessage("assistant", SAID, THOUGHT)).partition(THOUGHT)
        between = rest.partition(SAID)[0]
        closing = MARKER.search(between)
        self._opening, self._closing = opening.strip(), closing.group() if closing else "</think>"
        lead, _, trail = plain.rpartition(self._closing)[2].partition(SAID)
        self._leads, self._trail = (between.partition(self._closing)[2].strip(), lead.strip()), trail.strip()

        def shown(field: str) -> bool:
            answer = {"role": "assistant", "content": SAID, field: THOUGHT}
            return THOUGHT in self._chat.render([USER, answer], self._tools, False, self._args)

        # Without a field for it, reasoning stays in the text, which such a template keeps or strips.
        inline = self._closing == "</think>"
        self._field = next(filter(shown, REASONING_FIELDS), None if inline else REASONING_FIELDS[0])

    def _learn_calls(self) -> None:
        def calling(arguments: dict[str, object]) -> ChatMessage:
            return ChatMessage("assistant", calls=[ToolCall(NAME, arguments)])

        result = ChatMessage("tool", SAID, name=NAME)
        self._chat.check(for_template([_USER, calling({**ARGUMENTS}), result]), self._tools, self._args)
        probe = self._answer(calling({**ARGUMENTS})).rpartition(self._closing)[2]
        try:
            self._format = CallFormat(probe)
            found = self.read(self._answer(calling(_HARDER)), self._tools or []).calls
        except ValueError:
            found = []
        if list(found) != [ToolCall(NAME, _HARDER)]:
            raise RowError(
                f"the chat template writes a call as {probe!r:.200}, which tunery cannot read back. "
                "Give a `template` that writes calls as JSON, as Qwen's does."
            )
        try:
            unread = ChatMessage("assistant", THOUGHT)
            self._chat.check(for_template([_USER, unread, result]), self._tools, self._args)
        except RowError:
            self.error_role = "user"

    def read(self, text: str, tools: Sequence[Tool]) -> Reply:
        """`text` is what was sampled, without its end token. A call inside the reasoning is not made."""
        thought, closed, rest = text.partition(self._closing)
        if not closed and not text.lstrip().startswith(self._opening):
            thought, rest = "", text
        said, calls, problem = rest, [], ""
        if self._format and (start := self._format.start(rest)) is not None:
            try:
                calls = self._format.read(rest[start:], {tool["function"]["name"]: tool for tool in tools})
                said = rest[:start]
            except ValueError as error:
                problem = str(error)
        content = said = self._bare(said.strip(), bool(calls or problem))
        reasoning = thought.strip().removeprefix(self._opening).strip()
        if reasoning and not self._field:
            content = (thought + closed + rest[: len(rest) - len(rest.lstrip())] + said).strip()
        fields = {"content": content} | ({self._field: reasoning} if reasoning and self._field else {})
        return Reply(said, fields, calls, problem)

    def _bare(self, text: str, calling: bool) -> str:
        """Without the markup that the template puts around an answer, of which a call may have the start."""
        for lead in filter(None, self._leads):
            if text.startswith(lead):
                return text.removeprefix(lead).removesuffix(self._trail).strip()
            shared = shared_start(lead, text)
            if calling and MARKER.match(shared):
                return re.sub(r"\A\w*", "", text.removeprefix(shared)).strip()
        return text
