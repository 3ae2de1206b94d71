"""Small stand-in chats. What a template does is learned by rendering them, so no template is named."""

import re
from collections.abc import Sequence
from os.path import commonprefix
from typing import TypeVar

from tunery.core.types import Tokenizer
from tunery.data.schema.messages import Message, Tool

ASKED, SAID, THOUGHT, NEXT = "ProbeAsked", "ProbeSaid", "ProbeThought", "ProbeNext"
USER: Message = {"role": "user", "content": ASKED}
ANSWER: Message = {"role": "assistant", "content": SAID}
TWO_TURNS = [USER, ANSWER, {"role": "user", "content": NEXT}]
MARKER = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")
"""What looks like a control token."""

S = TypeVar("S", str, list[str])


def probe_tool(name: str) -> Tool:
    value = {"type": "string", "description": "A value."}
    parameters = {"type": "object", "properties": {"value": value}, "required": ["value"]}
    function = {"name": name, "description": "A tool.", "parameters": parameters}
    return {"type": "function", "function": function}


def probe_call(name: str, value: str = "x") -> dict[str, object]:
    return {"id": "call00001", "type": "function", "function": {"name": name, "arguments": {"value": value}}}


def calling(name: str = "probe", value: str = SAID) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": [probe_call(name, value)]}


def try_render(tokenizer: Tokenizer, chat: Sequence[Message], /, **options: object) -> str:
    """Nothing if the template fails. The rows will then report what it makes of them."""
    try:
        return tokenizer.apply_chat_template(chat, **options | {"tokenize": False})
    except Exception:  # a template is a program, and can fail in any way
        return ""


def shared_start(first: S, second: S) -> S:
    return first[: len(commonprefix([first, second]))]  # noqa: RUF071 (text, not paths)
