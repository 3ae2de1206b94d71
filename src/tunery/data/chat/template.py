"""The one place that renders chats, for training and for inference."""

import datetime
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from tunery.core.errors import ModelError, SettingError
from tunery.core.types import Tokenizer
from tunery.data.chat.boundaries import Boundaries
from tunery.data.chat.codec import Codec
from tunery.data.chat.failures import raise_unless_the_rows
from tunery.data.chat.parts import in_parts, marks_in, needs_parts, with_marks
from tunery.data.chat.probes import (
    probe_call,
    probe_tool,
)
from tunery.data.chat.strictness import stricter_forms
from tunery.data.chat.tool_use import ADAPTED
from tunery.data.images.processor import find_processor
from tunery.data.schema.messages import Message, RowError, Tool
from tunery.data.schema.notices import note

Args = Mapping[str, Any]
_REMEDY = "Change the row (a `format` function can), or give a `template` that takes it."
# Parameters of apply_chat_template itself, which would change what it returns.
_RESERVED = {
    *("conversation", "conversations", "messages", "tools", "chat_template", "add_generation_prompt"),
    *("continue_final_message", "tokenize", "return_assistant_tokens_mask", "sanitize_control_tokens"),
}
_TOOLS = "the tools"
_WITHOUT_CALLS = (
    "Choose a model made for tool use, give the `template` of one, or write the tools, calls and results as "
    "text with a `format` function."
)
_ONE_CALL = "If it takes one call in a turn, give each call its own turn, followed by its result."
_CACHED = 4096
_CACHED_MESSAGES = 64
_PROBES = re.compile(r"Probe(?:Tool|\d+Text|\d+Call\d+x)")
MAX_MESSAGES = 10_000
"""The most to render at once. Some templates look through all earlier messages for each."""


@dataclass(frozen=True)
class Turn:
    """A generation prompt and what the model should write after it. `answer` ends with `end`."""

    prompt: str
    answer: str
    end: str


class Chat:
    """A prepared tokenizer's template, with the recipe's arguments and the day (YYYY-MM-DD) that it prints.

    Messages are as `messages.for_template` returns them. A chat that the template rejects raises `RowError`.
    """

    def __init__(
        self, tokenizer: Tokenizer, template_args: Args | None = None, date: str | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self.codec = Codec(tokenizer, find_processor(tokenizer))
        self._args = dict(template_args or {})
        if reserved := _RESERVED & self._args.keys():
            raise SettingError(f"template_args: {', '.join(sorted(reserved))} cannot be set here. Remove it.")
        try:
            day = datetime.date.fromisoformat(date) if date else datetime.date.today()
        except ValueError as error:
            raise SettingError(f"date: '{date}' is not a day. Write YYYY-MM-DD.") from error
        self.templates: dict[bool, str] = {}
        """The template for chats without tools and with them. It holds the date if it prints one."""
        if tokenizer.chat_template:
            for tools in (False, True):
                self.templates[tools] = _on_day(tokenizer.get_chat_template(tools=[] if tools else None), day)
        self._parts = bool(
            self.codec.processor and self.templates and needs_parts(tokenizer, self.templates[False])
        )
        self._boundaries_found: dict[tuple[bool, str], Boundaries] = {}
        self._omissions: dict[tuple[Any, ...], str] = {}

    def render(
        self,
        messages: Sequence[Message],
        tools: list[Tool] | None = None,
        generate: bool = True,
        template_args: Args | None = None,
    ) -> str:
        """The template's text, ending in the generation prompt if `generate`. Images keep their marks."""
        if (processor := self.codec.processor) is None:
            return self._render(messages, tools, generate, template_args)
        text = self._render([in_parts(m, self._parts) for m in messages], tools, generate, template_args)
        if not (marks := marks_in(messages)):
            return text
        # Unlike a tokenizer, a processor adds the BOS that its template leaves out.
        bos = self.tokenizer.bos_token if self.tokenizer.bos_token_id in self.codec.before else ""
        return bos + with_marks(text, processor.token, marks).removeprefix(bos)

    def _render(
        self,
        messages: Sequence[Message],
        tools: list[Tool] | None,
        generate: bool,
        template_args: Args | None,
    ) -> str:
        if not self.templates:
            raise ModelError(
                "The tokenizer has no chat template. Give a `template`, or an `eos_token` for ours."
            )
        if reserved := _RESERVED.intersection(template_args or ()):
            raise RowError(f"{', '.join(sorted(reserved))} cannot be a template argument. Remove it.")
        if len(messages) > MAX_MESSAGES:
            raise RowError(f"the chat is over the limit of {MAX_MESSAGES:,} messages in a prompt. Split it.")
        apply = partial(
            self.tokenizer.apply_chat_template,
            chat_template=self.templates[bool(tools)],
            add_generation_prompt=generate,
            tokenize=False,
            **{**self._args, **(template_args or {})},
        )
        try:
            try:
                return apply(list(messages), tools=tools or None)
            except TypeError:
                if tools:
                    raise
                return apply(list(messages), tools=[])  # templates made for tool use loop over them unasked
        except Exception as error:  # a template is a program, and can fail in any way
            for other_messages, other_tools, changes in stricter_forms(messages, tools):
                with suppress(Exception):
                    text = apply(other_messages, tools=other_tools or None)
                    for change in changes:
                        note(change)
                    return text
            raise_unless_the_rows(error, self.tokenizer, self.templates[bool(tools)], self._args)
            roles = ", ".join(message["role"] for message in messages[:12])
            remedy = _REMEDY
            if any(len(message.get("tool_calls", ())) > 1 for message in messages):
                remedy = f"{_ONE_CALL} {_REMEDY}"
            if "tool" not in self.templates[bool(tools)] and any(m["role"] == "tool" for m in messages):
                remedy = f"It has no way to write tool calls. {_WITHOUT_CALLS}"
            reason = str(error).rstrip(".!")
            raise RowError(f"the chat template rejects this chat ({roles}): {reason}. {remedy}") from error

    def prompt_ids(
        self, messages: Sequence[Message], tools: list[Tool] | None = None, template_args: Args | None = None
    ) -> list[int]:
        """The generation prompt. The template alone decides on BOS, as it does in `transformers`."""
        return self.codec.encode([self.render(messages, tools, True, template_args)])[0]

    def end_tokens(self) -> list[str]:
        """What ends an answer, and what ends a tool call, under this template."""
        ends = []
        for tools in self.templates:
            try:
                boundaries = self._boundaries(tools, None)
            except (RowError, ModelError):
                continue  # it may have no use for tools, or take no chat without them
            ends += [boundaries.ending.token, boundaries.call_ending.token]
        return [end for end in dict.fromkeys(ends) if end]

    def stop_ids(self) -> list[int]:
        """The tokenizer's EOS, and those of `end_tokens` that are single tokens."""
        added = self.tokenizer.get_added_vocab()
        ids = [self.tokenizer.eos_token_id, *(added.get(end) for end in self.end_tokens())]
        return [token for token in dict.fromkeys(ids) if token is not None]

    def thinking_is_off(self, template_args: Args) -> bool:
        """Whether `enable_thinking` would change the generation prompt."""
        question = [{"role": "user", "content": "?"}]
        try:
            on = self.render(question, None, True, {**template_args, "enable_thinking": True})
            return on != self.render(question, None, True, template_args)
        except RowError:
            return False

    def turn(
        self, messages: Sequence[Message], tools: list[Tool] | None = None, template_args: Args | None = None
    ) -> Turn:
        """The last message, an assistant's, as it follows the generation prompt of those before it."""
        history = messages[:-1]
        message = {key: value for key, value in messages[-1].items() if key != "name"}  # no prompt names it
        prompt = self.render(history, tools, True, template_args)
        boundaries = self._boundaries(bool(tools), template_args)
        return Turn(
            prompt, boundaries.answer(history, message, tools, prompt), boundaries.ending_of(message).token
        )

    def check(
        self, messages: Sequence[Message], tools: list[Tool] | None = None, template_args: Args | None = None
    ) -> None:
        """Raise `RowError` if the template would leave out a message, a tool call or the tools."""
        outline = tuple((m["role"], bool(m["content"]), len(m.get("tool_calls", ()))) for m in messages)
        key = (outline, bool(tools), args_key(template_args))
        if (omitted := self._omissions.get(key)) is None:
            omitted = self._omitted(outline, bool(tools), template_args)
            if len(self._omissions) < _CACHED and len(outline) <= _CACHED_MESSAGES:
                self._omissions[key] = omitted
        if omitted == _TOOLS or omitted.startswith("tool call 1 "):
            raise RowError(f"the chat template leaves out {omitted}. {_WITHOUT_CALLS}")
        if omitted.startswith("tool call"):
            raise RowError(f"the chat template leaves out {omitted}. {_ONE_CALL} {_REMEDY}")
        if omitted:
            raise RowError(f"the chat template leaves out {omitted}. {_REMEDY}")
        calling = [has_content for _, has_content, calls in outline if calls]
        if (tools or calling) and ADAPTED in self.templates[bool(tools)]:
            note(
                "the chat template cannot take tools or calls as they come, so it is adapted to them. "
                "Serve the model with the template that is saved with it."
            )
        if any(calling) and self._boundaries(bool(tools), template_args).places_text:
            note(
                "the chat template prints no text before a tool call. A response is trained with its text "
                "there, and later prompts drop or move it, as at inference."
            )

    def _omitted(self, outline: Sequence[tuple[str, bool, int]], with_tools: bool, args: Args | None) -> str:
        # Users' text may be trimmed, escaped or occur twice, so a chat of the same outline stands in for it.
        tools = [probe_tool("ProbeTool")] if with_tools else None
        wanted = {"ProbeTool": (-1, _TOOLS)} if with_tools else {}
        messages: list[Message] = []
        for i, (role, has_content, calls) in enumerate(outline):
            message: Message = {"role": role, "content": f"Probe{i}Text" if has_content else ""}
            if has_content and not (calls and self._boundaries(with_tools, args).places_text):
                beside = "the text beside the tool call in " if calls else ""
                wanted[message["content"]] = (i, f"{beside}message {i + 1} ({role})")
            if calls:
                message["tool_calls"] = [probe_call(f"Probe{i}Call{n}x") for n in range(calls)]
                wanted |= {
                    f"Probe{i}Call{n}x": (i, f"tool call {n + 1} of message {i + 1}") for n in range(calls)
                }
            if role == "tool":
                message["tool_call_id"] = "call00001"
            messages.append(message)
        answered = len(messages) > 1 and outline[-1][0] == "assistant"
        context = set(
            _PROBES.findall(self.render(messages[:-1] if answered else messages, tools, True, args))
        )
        for mark, (i, what) in wanted.items():
            # An answer need only show in its own turn: later prompts may drop its reasoning.
            own_turn = i >= 0 and outline[i][0] == "assistant"
            if mark not in context and not (
                own_turn and mark in self.render(messages[: i + 1], tools, False, args)
            ):
                return what
        return ""

    def _boundaries(self, tools: bool, args: Args | None) -> Boundaries:
        key = (tools, args_key(args))
        if (boundaries := self._boundaries_found.get(key)) is None:
            printed = self.templates[tools] + str(self.tokenizer.special_tokens_map)
            added = self.tokenizer.get_added_vocab()
            # A role's token may be put together, as in '<|' + role + '|>'.
            tokens = {token for token in added if token in printed or token.strip("<|>") in ("user", "tool")}
            render = partial(self.render, template_args=args)
            boundaries = Boundaries(render, tools, self.tokenizer.eos_token or "", tokens)
            if len(self._boundaries_found) < _CACHED:
                self._boundaries_found[key] = boundaries
        return boundaries


def args_key(args: Args | None) -> str:
    return json.dumps(args, default=repr) if args else ""


def _on_day(template: str, day: datetime.date) -> str:
    """`template` with its clock stopped. `transformers` lets no function in, so a macro shadows its own."""
    if "strftime_now" not in template:
        return template
    directives = sorted(set(re.findall(r"%-?[aAbBcCdDeFHIjmMpSTuUwWxXyYzZ]", template)))
    filters = "".join(
        f" | replace({json.dumps(code)}, {json.dumps(day.strftime(code))})" for code in directives
    )
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}{{ '' }}" + template
