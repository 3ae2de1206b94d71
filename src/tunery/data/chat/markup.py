"""Rows that were put through the chat template before they came here, and must not be wrapped again.

What the template puts around messages is learned from probe chats, so no template is named.
"""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

from tunery.data.chat.probes import ANSWER, ASKED, NEXT, SAID, TWO_TURNS, USER, shared_start
from tunery.data.chat.template import Args, Chat, Turn, args_key
from tunery.data.schema.conversation import Conversation
from tunery.data.schema.messages import Message, RowError, Tool
from tunery.data.schema.notices import note

_MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_UNIT = re.compile(rf"{_MARKER.pattern}|\w+|\S")
_ANY_HEADER = re.compile(r"\s*+(<s>|<bos>)?\s*(<[|｜][^<>\s]+>|<start_of_turn>|\[INST\])")
_RENDERED = "rendered"
"""The key of a message whose content is the whole prompt, as the model reads it.

Its value is "begun" if the prompt also holds the start of the answer, and else "whole".
"""
_CACHED = 64
_PROMPT_NOTE = "the prompt already has the chat template's markup, so it is not wrapped again."
_END_NOTE = "the text already has the chat template's end token or header, so it is not added again."


def _pattern(units: Sequence[str]) -> re.Pattern[str]:
    """Markup that was typed by hand differs in its blanks. No units match nothing."""
    return re.compile(r"\s*".join(map(re.escape, units)) or "(?!)")


def _before(text: str, units: Sequence[str]) -> str | None:
    """What comes before `units`, if `text` ends with them."""
    for unit in reversed(units):
        if not (text := text.rstrip()).endswith(unit):
            return None
        text = text.removesuffix(unit)
    return text if units else None


class _Frame:
    """What one template, under one set of arguments, puts around a question."""

    def __init__(self, render: Callable[..., str], bos: str, ends: Collection[str]) -> None:
        opening, _, self.after_question = render([USER], generate=True).rpartition(ASKED)
        twice = render(TWO_TURNS, generate=True)
        to_answer, _, to_question = twice.rpartition(ASKED)[2].rpartition(NEXT)[0].partition(SAID)
        after = _UNIT.findall(self.after_question)
        unasked = _UNIT.findall(render([USER], generate=False).rpartition(ASKED)[2])
        self.bos = bos if opening.startswith(bos) else ""

        # The first question may follow a system prompt, and the second follows an answer.
        header = shared_start(_UNIT.findall(opening)[::-1], _UNIT.findall(to_question)[::-1])[::-1]
        while len(header) > 1 and header[0] in (bos, *ends, *after[:1]):
            header.pop(0)
        self.question = _pattern(header)
        turn = shared_start(after, _UNIT.findall(to_answer))
        self.turn = _pattern(turn)
        """From a question's text to its answer's, without the opening of any reasoning."""
        self.answer = _pattern(turn[len(shared_start(turn, unasked)) :])
        self.marked = any(map(_MARKER.fullmatch, header + turn))
        """Whether the markup is more than words, which any text could hold."""
        self._openers = tuple({*_UNIT.findall(opening.removeprefix(self.bos))[:1], *header[:1], bos} - {""})
        self._asking = [after[:n] for n in range(len(after), len(turn) - 1, -1)]
        self._closing = [unasked, *(after[:n] for n in range(len(turn) - 1, 0, -1))]

    def _without(self, text: str, endings: list[list[str]]) -> str | None:
        return next((head for units in endings if (head := _before(text, units)) is not None), None)

    def holds(self, text: str) -> bool:
        """Whether `text` is a rendered chat. One that only quotes the markup is not."""
        if not self.question.search(text):
            return False
        opens = self.marked and text.lstrip().startswith(self._openers)
        return opens or self._without(text, self._asking) is not None

    def open_question(self, text: str) -> str | None:
        """A rendered prompt up to the end of its last question, or None if it has begun the answer."""
        if (head := self._without(text, self._asking + self._closing)) is not None:
            return head
        return None if self.turn.search(self.question.split(text)[-1]) else text

    def bare_question(self, text: str) -> str | None:
        """The question in `text`, if it holds just that and the markup around it."""
        if not self.holds(text):
            return self._without(text, self._asking) if self.marked else None
        first, *questions = self.question.split(self.open_question(text) or "")
        alone = len(questions) == 1 and first.strip() in ("", self.bos)
        return questions[0].strip() if alone else None


class MarkupChat(Chat):
    """A template for rows of data. What `unwrap` returns is rendered with each header and end token once."""

    @cached_property
    def _ends(self) -> tuple[str, ...]:
        return tuple(filter(None, dict.fromkeys([*self.end_tokens(), self.tokenizer.eos_token])))

    @cached_property
    def _frames(self) -> dict[str, _Frame | None]:
        return {}

    def _frame(self, args: Args | None) -> _Frame | None:
        key = args_key(args)
        if key in self._frames:
            return self._frames[key]
        frame = None
        with suppress(RowError):  # rows will say what the template makes of them
            render = partial(super().render, template_args=args)
            frame = _Frame(render, self.tokenizer.bos_token or "", self._ends) if self.templates else None
        if len(self._frames) < _CACHED:
            self._frames[key] = frame
        return frame

    def unwrap(self, chat: Conversation) -> Conversation:
        if (frame := self._frame(chat.template_args)) is None:
            return chat
        messages = chat.messages
        asked = [i for i, message in enumerate(messages) if message["role"] != "system"]
        if (
            asked
            and messages[asked[0]]["role"] == "user"
            and frame.holds(text := messages[asked[0]]["content"])
        ):
            system, answers = messages[: asked[0]], messages[asked[0] + 1 :]
            held = all(message["content"] in text for message in system)
            held &= all(tool["function"]["name"] in text for tool in chat.tools or ())
            if held and [message["role"] for message in answers] in ([], ["assistant"]):
                return replace(chat, messages=self._as_rendered(text, answers, frame, chat), plain=False)
        return replace(chat, messages=[self._unwrapped(message, frame, chat) for message in messages])

    def _as_rendered(
        self, text: str, answers: list[Message], frame: _Frame, chat: Conversation
    ) -> list[Message]:
        note(_PROMPT_NOTE)
        text = text if text.lstrip().startswith(frame.bos) else frame.bos + text
        head = frame.open_question(text)
        if head is not None:
            blanks = frame.after_question.removesuffix(frame.after_question.lstrip())
            text = head.removesuffix(blanks) + frame.after_question
        prompt = {"role": "user", "content": text}
        if head is None:  # what the answer starts with continues the prompt's last word
            answers = [answer | {"content": self._without_end(answer["content"])} for answer in answers]
            return [prompt | {_RENDERED: "begun"}, *answers]
        return [prompt | {_RENDERED: "whole"}, *(self._bare(a, frame, chat, rendered=True) for a in answers)]

    def _unwrapped(self, message: Message, frame: _Frame, chat: Conversation) -> Message:
        text = message["content"]
        if message["role"] == "assistant":
            message = self._bare(message, frame, chat)
        elif message["role"] == "user" and (bare := frame.bare_question(text)) is not None:
            note(_PROMPT_NOTE)
            message = message | {"content": bare}
        elif message["role"] == "user" and frame.marked and frame.holds(text):
            raise RowError(
                "a message holds a whole chat in the template's markup, so the system prompt, tools or "
                "messages around it have no place. Give plain messages, or remove those."
            )
        elif _ANY_HEADER.match(text) and not any(end in text for end in self._ends):
            note("a message starts with markup that is not this chat template's, so it is kept as text.")
        for end in self._ends:
            if end in message["content"]:
                note(f"a message holds {end} inside its text, where the model will read it as an end.")
        return message

    def _bare(self, answer: Message, frame: _Frame, chat: Conversation, rendered: bool = False) -> Message:
        """`answer` without the header and the end token that the template will give it."""
        text = self._without_end(answer["content"])
        start = text.lstrip()
        if (rendered or frame.marked) and (header := frame.turn.match(start) or frame.answer.match(start)):
            note(_END_NOTE)
            text = start[header.end() :].lstrip()
        if text == answer["content"] and not rendered:
            return answer
        # Some templates have more around an answer: a blank, a channel, or the tags of a block.
        probe = super().turn([USER, ANSWER], None, chat.template_args)
        lead, _, tail = probe.answer.removesuffix(probe.end).partition(SAID)
        if lead and text.lstrip().startswith(lead.strip()):
            text = text.lstrip().removeprefix(lead.strip()).lstrip()
        return answer | {"content": text.removesuffix(tail)}

    def _without_end(self, text: str) -> str:
        while end := next((end for end in self._ends if text.rstrip().endswith(end)), None):
            note(_END_NOTE)
            text = text.rstrip().removesuffix(end)
        return text

    def once_ended(self, text: str) -> str:
        """A text that is trained as it is. Blanks after its end token would earn it a second one."""
        eos = self.tokenizer.eos_token
        if eos and text[-1:].isspace() and text.rstrip().endswith(eos):
            note(_END_NOTE)
            return text.rstrip()
        return text

    def document(self, text: str) -> str | None:
        """`text` as the model should read it, if it is a whole rendered chat."""
        frame = self._frame(None)
        if not (frame and frame.marked and text.rstrip().endswith(self._ends) and frame.holds(text)):
            return None
        note("the text is a rendered chat, so its prompts are trained too. Give messages to avoid that.")
        return frame.bos + text.strip().removeprefix(frame.bos)

    def split(self, text: str) -> tuple[str, str] | None:
        """The prompt and the last answer of a whole rendered chat."""
        frame = self._frame(None)
        if not (frame and frame.marked and frame.holds(text) and (turns := list(frame.turn.finditer(text)))):
            return None
        return text[: turns[-1].end()], text[turns[-1].end() :].lstrip()

    def render(
        self,
        messages: Sequence[Message],
        tools: list[Tool] | None = None,
        generate: bool = True,
        template_args: Args | None = None,
    ) -> str:
        if not _is_rendered(messages):
            return super().render(messages, tools, generate, template_args)
        return messages[0]["content"] + (
            self.turn(messages, tools, template_args).answer if messages[1:] else ""
        )

    def turn(
        self, messages: Sequence[Message], tools: list[Tool] | None = None, template_args: Args | None = None
    ) -> Turn:
        if not _is_rendered(messages):
            return super().turn(messages, tools, template_args)
        prompt, answer = messages
        turn = super().turn([USER, answer], tools, template_args)
        if prompt[_RENDERED] == "whole":
            return replace(turn, prompt=prompt["content"])
        if answer.keys() & {"tool_calls", "reasoning_content"}:
            raise RowError(
                "the prompt has begun the response, so only text can follow. End it with the header."
            )
        return Turn(prompt["content"], answer["content"] + turn.end, turn.end)


def _is_rendered(messages: Sequence[Message]) -> bool:
    return bool(messages) and _RENDERED in messages[0]
