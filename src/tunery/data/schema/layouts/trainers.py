"""The layouts of other trainers.

ShareGPT has `{from, value}`. LLaMA-Factory adds calls written as text (v0) and parts of `{type, value}` (v1).
ms-swift has calls and results as messages of their own, and exchanges such as `{human, assistant}`.
"""

import re
from typing import Any

from tunery.data.schema.keys import Keys
from tunery.data.schema.layouts.base import Fields, Layout, read_call, renamed
from tunery.data.schema.messages import ToolCall, as_json

CALLING_SPEAKERS = ("function_call", "tool_call")
_ASKS = ("human", "user", "query", "input")
_ANSWERS = ("assistant", "gpt", "bot", "response", "output")


def _exchange(item: Keys) -> list[Fields] | None:
    if item.left.keys().isdisjoint(_ASKS) or item.left.keys().isdisjoint(_ANSWERS):
        return None
    system, asked, answer = item.take("system"), item.take(*_ASKS), item.take(*_ANSWERS)
    exchange = [{"role": "user", "content": asked}, {**item.left, "role": "assistant", "content": answer}]
    return [{"role": "system", "content": system}, *exchange] if system else exchange


def written_calls(text: str) -> tuple[str, str, Any]:
    """The reasoning, the text and the calls in what a calling speaker says."""
    reasoning = ""
    if text.lstrip().startswith("<think>") and "</think>" in text:
        reasoning, _, text = text.lstrip().removeprefix("<think>").partition("</think>")
    if text.lstrip().startswith(("{", "[")) or "<tool_call>" not in text:
        return reasoning.strip("\n"), "", text
    pieces = re.split("</?tool_call>", text)
    return reasoning.strip("\n"), "".join(pieces[::2]).strip(), pieces[1::2]


def _call(part: Keys) -> ToolCall:
    if "name" not in part and "value" in part:
        part.left["value"] = as_json(part.left["value"], f"{part.field}.value", dict, "a call in JSON")
        part.lift("value")
    return read_call(part)


SHAREGPT = Layout(
    speakers={
        **dict.fromkeys(("human", "prompter"), "user"),
        **dict.fromkeys(("gpt", "chatgpt", "bot", "chatbot"), "assistant"),
        **dict.fromkeys(("ipython", "function_response"), "tool"),
    },
    item=lambda item: [renamed(item.left, "from", "role")] if "from" in item else None,
)
LLAMA_FACTORY = Layout({"function_call": "assistant", "observation": "tool"}, parts={"tool_call": _call})
SWIFT = Layout({"tool_call": "assistant", "tool_response": "tool"}, item=_exchange)
