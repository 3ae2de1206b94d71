"""From messages and tools in any layout to their typed records."""

import reprlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, get_args

from tunery.data.schema.keys import Keys, is_empty, snake
from tunery.data.schema.layouts import ITEM_READERS, PARTS, SPEAKERS, TOOL_READERS, UNTYPED_PARTS
from tunery.data.schema.layouts.base import Part, PartReader, Reasoning, Result, read_call, without
from tunery.data.schema.layouts.trainers import CALLING_SPEAKERS, written_calls
from tunery.data.schema.messages import (
    REASONING_FIELDS,
    ChatMessage,
    Role,
    RowError,
    Tool,
    ToolCall,
    as_json,
    as_text,
    json_text,
    parsed,
    wrong_type,
)
from tunery.data.schema.notices import note

_CONTENT = ("content", "value", "text", "parts", "refusal")
_Weighted = list[tuple[Part, float | None]]


def is_message(value: object) -> bool:
    """Whether `value` names a known speaker and says something. A test's `{input, output}` is no message."""
    with suppress(RowError):
        item = Keys(value, "")
        named = any(key in item for key in ("role", "from", "type", "parts", "human"))
        first = _unwrapped(item)[0]
        says = any(key in first for key in (*_CONTENT, "tool_calls", "function_call"))
        return named and says and snake(str(first.left.get("role"))) in SPEAKERS
    return False


def is_messages(value: object) -> bool:
    """Whether a cell holds a list of messages. JSON text may be about anything, so it must read as a chat."""
    if isinstance(value, str):
        return isinstance(items := parsed(value), list) and bool(items) and is_message(items[0])
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


def read_messages(value: object, field: str = "messages") -> list[ChatMessage]:
    chat: list[ChatMessage] = []
    for i, given in enumerate(as_json(value, field, list, "a list of messages")):
        for item in _unwrapped(Keys(parsed(given), f"{field}[{i}]")):
            for message in _messages(item):
                if chat and (turn := _one_turn(chat[-1], message, item.field)):
                    chat[-1] = turn
                else:
                    chat.append(message)
    return chat


def read_system(value: object, field: str) -> str:
    """A system prompt in a column of its own: a text, a list of parts, or a message."""
    found = parsed(value)
    if isinstance(found, Mapping) and (found is value or "parts" in found):
        (message, *_) = _messages(Keys({**found, "role": "system"}, field))
        return message.text
    if isinstance(value, list | tuple) or _are_parts(found):
        return _plain(found, field)
    return "" if value is None else as_text(value, field)


def read_tools(value: object, field: str = "tools") -> list[Tool] | None:
    """Tool schemas in OpenAI's layout. A schema's own keys are left as they are, for the template."""
    if is_empty(value):
        return None
    tools = []
    items = as_json(value, field, (list, dict), "a list of tools")
    for i, item in enumerate(items if isinstance(items, list) else [items]):
        place = f"{field}[{i}]"
        for tool in _tools(as_json(item, place, dict, "an object"), place):
            if not isinstance(tool["function"], dict) or not isinstance(tool["function"].get("name"), str):
                raise wrong_type(item, place, "a function with a name")
            tools.append(tool)
    return tools or None


def _tools(tool: dict[str, Any], field: str) -> list[Tool]:
    if tool.get("function") is not None:
        return [tool]
    if tool.get("type") not in (None, "function", "custom"):
        note(f"a tool of type {reprlib.repr(tool['type'])} is shown to the model as a plain function.")
    keys = Keys(tool, field)
    functions = next((found for read in TOOL_READERS if (found := read(keys)) is not None), [tool])
    return [{"type": "function", "function": without(function, "type")} for function in functions]


def _unwrapped(item: Keys) -> list[Keys]:
    if "role" not in item or "additional_kwargs" in item:
        for read in ITEM_READERS:
            if messages := read(item):
                return [Keys(message, item.field) for message in messages]
    return [item]


def _messages(item: Keys) -> Iterator[ChatMessage]:
    """The message, after the results of tools that it holds."""
    field, speaker = item.field, snake(item.need("role"))
    if (role := SPEAKERS.get(speaker)) is None:
        raise RowError(
            f"'{field}' has the role {reprlib.repr(speaker)}. Use one of {', '.join(get_args(Role))}."
        )
    if item.left.get("type") == "message":
        item.take("type")
    weight, name, call_id = item.weight(), item.text("name"), item.text("tool_call_id", "call_id")
    weighted = _contents(item, speaker, role)
    item.close("a message")

    weights = {weight if own is None else own for _, own in weighted} or {weight}
    if role == "assistant":
        weight = _one_weight(weights, field)
    elif any(weights):
        note(f"a {role} message is marked to be trained, and only responses are. See `train_on`.")
    parts = [part for part, _ in weighted]
    results = [part for part in parts if isinstance(part, Result)]
    for result in results:
        text = "" if result.content is None else _result_text(result.content, f"{field}.content")
        yield ChatMessage("tool", text, name=result.name, call_id=result.call_id)
    text = "".join(part for part in parts if isinstance(part, str))
    reasoning = "".join(part.text for part in parts if isinstance(part, Reasoning))
    calls = [part for part in parts if isinstance(part, ToolCall)]
    if role != "assistant" and calls:
        raise RowError(f"'{field}' is a {role} message with tool calls. Move them to an assistant message.")
    if role == "assistant" and results:
        raise RowError(f"'{field}' is a response that holds a tool's result. Give that a message of its own.")
    if role != "assistant" and reasoning:
        note(f"the reasoning of a {role} message is not used.")
    if role == "assistant":
        yield ChatMessage(role, text, reasoning, calls, name, call_id, weight)
    elif text or not results:
        yield ChatMessage(role, text, name=name, call_id=call_id)


def _contents(item: Keys, speaker: str, role: Role) -> _Weighted:
    """All that a message says, in its content or beside it."""
    field, listed, content = item.field, "parts" in item, item.take(*_CONTENT)
    calls, reasoning = item.take("tool_calls", "function_call"), item.text(*REASONING_FIELDS)
    if not is_empty(item.take("function_call")):
        raise RowError(f"'{field}' has both `tool_calls` and `function_call`. Keep all calls in the first.")
    if speaker in CALLING_SPEAKERS and not calls and not _are_parts(content):
        thought, content, calls = written_calls(content) if isinstance(content, str) else ("", "", content)
        reasoning += thought
        calls = as_json(calls, f"{field}.content", (list, dict), "a call in JSON")
    if content is None and (calls or reasoning):
        content = ""
    if role == "tool" and isinstance(content, dict | list | bool) and not _are_parts(content, listed):
        content = json_text(content)
    parts = _parts(content, f"{field}.content")
    # Some libraries repeat beside the content what its parts hold.
    if reasoning and not any(part == Reasoning(reasoning) for part, _ in parts):
        parts.insert(0, (Reasoning(reasoning), None))
    if calls:
        held = [part for part, _ in parts if isinstance(part, ToolCall)]
        calls = as_json(calls, f"{field}.tool_calls", (list, dict), "tool calls")
        for i, value in enumerate(calls if isinstance(calls, list) else [calls]):
            keys = Keys(parsed(value), f"{field}.tool_calls[{i}]")
            weight, call = keys.weight(), read_call(keys)
            keys.close("a tool call")
            if call not in held:
                parts.append((call, weight))
    return parts


def _parts(content: object, field: str) -> _Weighted:
    if not isinstance(content, list | tuple):
        return [(text, None)] if (text := as_text(content, field)) else []
    parts: _Weighted = []
    for i, value in enumerate(content):
        part = Keys({"text": value} if isinstance(value, str) else value, f"{field}[{i}]")
        if not part.left:
            raise wrong_type(None, f"{part.field}.text", "text")
        weight = part.weight()
        if (read := _reader(part)) is None:
            kind = part.left.get("type") or next(iter(part.unused()), None)
            if kind is None:
                continue
            raise RowError(
                f"'{part.field}' is of type {reprlib.repr(kind)}, and only text, images, reasoning and "
                "tool calls can be trained on, not audio, video or files. Remove that part."
            )
        part.take("type")
        parts.append((read(part), weight))
        if others := [key for key in part.unused() if key in UNTYPED_PARTS or key.endswith("_data")]:
            raise RowError(f"'{part.field}' also holds '{others[0]}'. Give that a part of its own.")
        part.close("a part")
    return parts


def _reader(part: Keys) -> PartReader | None:
    if "type" in part:
        return PARTS.get(snake(str(part.left["type"])))
    return next((read for key, read in UNTYPED_PARTS.items() if key in part), None)


def _are_parts(value: object, untyped: bool = True) -> bool:
    """Whether a list is made of parts, rather than of a tool's own records."""

    def is_part(part: Keys) -> bool:
        if "type" in part:
            media = part.left["type"] == "input_audio" or isinstance(part.left.get("source"), Mapping)
            return media or _reader(part) is not None
        if len(said := part.unused()) != 1:
            return False
        ((key, held),) = said.items()
        media = isinstance(held, Mapping) and "source" in held
        return media or (key in UNTYPED_PARTS and (untyped or isinstance(held, Mapping)))

    items = value if isinstance(value, list | tuple) else ()
    return bool(items) and all(isinstance(item, Mapping) and is_part(Keys(item, "")) for item in items)


def _plain(content: object, field: str) -> str:
    parts = [part for part, _ in _parts(content, field) if part is not None]
    if not all(isinstance(part, str) for part in parts):
        raise wrong_type(content, field, "text")
    return "".join(map(str, parts))


def _result_text(content: object, field: str) -> str:
    if isinstance(content, dict | list | bool) and not _are_parts(content):
        return json_text(content)
    return _plain(content, field)


def _one_weight(weights: set[float | None], field: str) -> float | None:
    if len({1 if weight is None else weight for weight in weights}) > 1:
        raise RowError(
            f"'{field}' gives the pieces of one response different weights, and a response is trained as a "
            "whole. Give them the same flag."
        )
    return next((weight for weight in weights if weight is not None), None)


def _one_turn(first: ChatMessage, second: ChatMessage, field: str) -> ChatMessage | None:
    """Some layouts list an answer's reasoning, text and calls apart. A model writes them in one go."""
    if first.role != "assistant" or second.role != "assistant":
        return None
    thinks = first.text.lstrip().startswith("<think>") and first.text.rstrip().endswith("</think>")
    only_thought = not first.calls and (thinks or not first.text)
    if not (only_thought or (second.calls and not second.text)):
        note("two responses in a row are trained as two turns.")
        return None
    # Of several calls in a row, ms-swift flags only the first.
    follows = first.calls and second.weight is None
    return replace(
        first,
        text=first.text + second.text,
        reasoning="\n\n".join(filter(None, (first.reasoning, second.reasoning))),
        calls=[*first.calls, *second.calls],
        weight=first.weight if follows else _one_weight({first.weight, second.weight}, field),
    )
