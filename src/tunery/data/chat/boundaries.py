"""Where a chat template starts and ends an answer, learned by rendering small probe chats.

Positions come from comparing renderings, never from searching users' text, so no content can move them.
"""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from tunery.data.chat.probes import (
    ANSWER,
    ASKED,
    MARKER,
    NEXT,
    SAID,
    THOUGHT,
    TWO_TURNS,
    USER,
    calling,
    probe_tool,
    shared_start,
)
from tunery.data.schema.messages import Message, RowError, Tool

Render = Callable[[Sequence[Message], list[Tool] | None, bool], str]
"""Messages, tools and whether to add the generation prompt, to text."""

_INLINE_REASONING = re.compile(r"(?s).*</think>\s*")
_EMPTY_REASONING = re.compile(r"\A\s*+(<think>)?\s*</think>\s*")


@dataclass(frozen=True)
class Ending:
    """The token that ends an answer, and what the template prints after it at the end of a chat."""

    token: str
    trailer: str

    def close(self, text: str) -> str:
        """A chat's last answer up to and with its end token, which is added if the template has none."""
        if text.endswith(self.trailer):
            text = text.removesuffix(self.trailer)
            return text.rstrip() if text.rstrip().endswith(self.token) else text + self.token
        head, found, _ = text.rpartition(self.token)
        return (head if found else text.rstrip()) + self.token


class Boundaries:
    """One template under one set of arguments. `tokens` are the added tokens that it may print."""

    def __init__(self, render: Render, tools: bool, eos: str, tokens: Collection[str]) -> None:
        self._render, self._eos, self._tokens = render, eos, tokens
        self._tools = [probe_tool("probe")] if tools else None
        # What looks like a control token counts too: a template may be tried on another model's tokenizer.
        known = sorted((token for token in tokens if token.strip()), key=len, reverse=True)
        self._marker = re.compile("|".join([*map(re.escape, known), r"<[^<>\s]+>"]))

        whole = render([USER, ANSWER], self._tools, False)
        prompt = render([USER], self._tools, True)
        if SAID not in whole or ASKED not in prompt:
            raise RowError(
                "the chat template does not print what the user and the assistant say. Give a `template`."
            )
        after_user = prompt.rpartition(ASKED)[2]
        before_answer, _, tail = whole.rpartition(ASKED)[2].rpartition(SAID)
        self._split_header(after_user, before_answer)
        self.ending = self._text_ending(tail, after_user)
        self.call_ending, self._thinking = self.ending, ("<think>\n", "\n</think>\n\n")
        self._after_calls = ""
        """What closes a turn's calls, where the template prints it after some of them only."""
        try:
            self._probe_calls(closed=self.ending.token in tail)
        except RowError:
            self.call_ending = self.ending  # rows that call tools will say what the template makes of them

    def _split_header(self, after_user: str, before_answer: str) -> None:
        """Compare the text between a question and its answer in the generation prompt and in a whole chat."""
        shared = len(shared_start(after_user, before_answer))
        for marker in self._marker.finditer(after_user):
            if marker.start() < shared < marker.end():
                shared = marker.start()
        rest = before_answer[shared:]
        self._opening = after_user[shared:]  # only the generation prompt has it, as with "<think>\n"
        # Where the prompt has text inserted before the header, the header is still not the answer's.
        self._in_its_place = next(
            rest[:n] for n in range(len(rest), -1, -1) if self._opening.endswith(rest[:n])
        )
        self._header = before_answer[:shared] + self._in_its_place

    def _text_ending(self, tail: str, after_user: str) -> Ending:
        markers = list(self._marker.finditer(tail))
        if not markers:
            opener = self._next_opener(TWO_TURNS, tail)
            return Ending(opener or self._eos, tail[len(tail.rstrip()) :])
        # Of several, the first may only close a block inside the turn, and the last may close the whole chat.
        closes_user = self._marker.match(after_user)
        likely = [m for m in markers if m.group() in (self._eos, closes_user and closes_user.group())]
        end = (likely or [m for m in markers if m.group() in self._tokens] or markers)[0]
        return Ending(end.group(), tail[end.end() :])

    def _next_opener(self, messages: list[Message], tail: str) -> str | None:
        """In templates that close no turn, an answer ends with the token that opens the next one."""
        between = self._render(messages, self._tools, True).rpartition(SAID)[2].removeprefix(tail.rstrip())
        marker = self._marker.match(between)
        return marker.group() if marker and marker.group() in self._tokens else None

    def _probe_calls(self, closed: bool) -> None:
        call = calling()
        whole = self._render([USER, {**call, "reasoning_content": THOUGHT}], self._tools, False)
        head, found, tail = whole.rpartition(SAID)
        if not found:
            return
        token, trailer = self.ending.token, self.ending.trailer
        body = tail.removesuffix(trailer)
        last = [
            marker.group() for marker in self._marker.finditer(body) if marker.end() == len(body.rstrip())
        ]
        if token in body:
            self.call_ending = Ending(token, tail.partition(token)[2])
        elif closed and token in (rest := self._after_two(call).removeprefix(tail)):
            self._after_calls, _, trailer = rest.partition(token)
            self.call_ending = Ending(token, trailer)
        elif closed and last:
            self.call_ending = Ending(last[0], tail.rpartition(last[0])[2])
        elif not closed:
            result = {"role": "tool", "content": NEXT, "tool_call_id": "call00001"}
            self.call_ending = Ending(self._next_opener([USER, call, result], tail) or token, trailer)
        # Some templates show their way of writing reasoning only beside a tool call.
        opening, found, rest = head.rpartition(ASKED)[2].removeprefix(self._header).partition(THOUGHT)
        if found and (end := self._marker.search(rest)) and end.group() != "</think>":
            self._thinking = (opening, rest[: end.end()])

    def _after_two(self, call: Message) -> str:
        try:
            whole = self._render([USER, {**call, "tool_calls": call["tool_calls"] * 2}], self._tools, False)
        except RowError:
            return ""
        return whole.rpartition(SAID)[2]

    @cached_property
    def places_text(self) -> bool:
        """Whether text is ours to put before a turn's calls: the template drops it, or prints it after them.

        It can be put there if an answer is bare text, and a marker tells a reader where the calls begin.
        """
        call = calling()
        try:
            prompt = self._render([USER], self._tools, True)
            text, calls, both = (
                _EMPTY_REASONING.sub("", self._as_rendered([USER], message, self._tools, prompt) or "")
                for message in (ANSWER, call, {**call, "content": NEXT})
            )
        except RowError:
            return False
        bare = text.strip() == SAID + self.ending.token
        marked = SAID in calls and MARKER.match(calls.lstrip())
        return bool(bare and marked) and NEXT not in both.partition(SAID)[0]

    def ending_of(self, message: Message) -> Ending:
        return self.call_ending if message.get("tool_calls") else self.ending

    def answer(
        self, history: Sequence[Message], message: Message, tools: list[Tool] | None, prompt: str
    ) -> str:
        """What the model must write after `prompt` to say `message`: reasoning, answer and end token."""
        if not (message.get("tool_calls") and message["content"] and self.places_text):
            return self._reasoned(history, message, tools, prompt)
        inline, _, said = message["content"].rpartition("</think>")
        bare = {key: value for key, value in message.items() if key != "reasoning_content"} | {"content": ""}
        reasoning = message.get("reasoning_content", "") + inline.replace("<think>", "", 1).strip()
        whole = self._reasoned(
            history, bare | ({"reasoning_content": reasoning} if reasoning else {}), tools, prompt
        )
        calls = _EMPTY_REASONING.sub("", self._as_rendered(history, bare, tools, prompt) or "")
        if not whole.endswith(calls):
            raise RowError("the chat template has no place for text beside a tool call. Remove the text.")
        return whole.removesuffix(calls) + said.strip() + calls

    def _reasoned(
        self, history: Sequence[Message], message: Message, tools: list[Tool] | None, prompt: str
    ) -> str:
        text = self._as_rendered(history, message, tools, prompt)
        inline = _INLINE_REASONING.match(message["content"]) if "</think>" in message["content"] else None
        if reasoning := message.get("reasoning_content") or (inline and inline.group()):
            bare = {key: value for key, value in message.items() if key != "reasoning_content"}
            if "reasoning_content" in message:
                block = reasoning.strip().join(self._thinking)
            else:
                block, bare["content"] = reasoning, message["content"].removeprefix(reasoning)
            without = self._as_rendered(history, bare, tools, prompt)
            pieces = re.split("</?think>", reasoning)
            kept = text is not None and text != without and all(piece.strip() in text for piece in pieces)
            if not kept and without is not None and any(piece.strip() for piece in pieces):
                text = block + _EMPTY_REASONING.sub("", without)
        if text is None:
            raise RowError(
                "the response cannot be found in what the chat template prints. Give another `template`."
            )
        if prompt.rstrip().endswith("<think>") and self._prompt_thinks:
            text = re.sub(r"\A\s*<think>\s*", "", text)
            # Left open, the block would make the answer itself read as reasoning.
            return text if "</think>" in text else "\n</think>\n\n" + text
        return text

    @property
    def _prompt_thinks(self) -> bool:
        return (self._header + self._opening).rstrip().endswith("<think>")

    def _as_rendered(
        self, history: Sequence[Message], message: Message, tools: list[Tool] | None, prompt: str
    ) -> str | None:
        whole = self._render([*history, message], tools, False)
        for head in (prompt, prompt.removesuffix(self._opening) + self._in_its_place):
            if whole.startswith(head):
                return self._closed(message, whole[len(head) :])
        # The template rewrites earlier turns once an answer follows, so look at the answer on its own.
        alone = self._render([USER, message], tools, False).partition(ASKED)[2]
        if alone.startswith(self._header):
            return self._closed(message, alone[len(self._header) :])
        return None

    def _closed(self, message: Message, text: str) -> str:
        ending = self.ending_of(message)
        if self._after_calls and message.get("tool_calls"):
            closing = self._after_calls + ending.token
            return text.replace(closing + ending.trailer, "") + closing
        return ending.close(text)
