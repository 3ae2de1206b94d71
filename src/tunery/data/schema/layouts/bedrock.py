"""Amazon Bedrock's Converse API, and the training files that follow it: blocks that are told by their key."""

from collections.abc import Mapping

from tunery.data.schema.keys import Keys, snake
from tunery.data.schema.layouts.base import (
    Fields,
    Layout,
    Reasoning,
    Result,
    hidden_reasoning,
    read_call,
    read_image,
    read_reasoning,
    renamed,
    without,
)
from tunery.data.schema.messages import RowError, ToolCall, as_json, json_text, parsed


def _call(part: Keys) -> ToolCall:
    part.lift("tool_use")
    return read_call(part)


def _result(part: Keys) -> Result:
    part.lift("tool_result")
    return Result(part.take("content"), part.text("tool_use_id"))


def _reasoning(part: Keys) -> Reasoning | None:
    part.lift("reasoning_content")
    part.lift("reasoning_text")
    if "redacted_content" in part:
        hidden_reasoning(part)
    return read_reasoning(part)


def _cache_point(part: Keys) -> None:
    part.take("cache_point")


def _tool(tool: Keys) -> list[Fields] | None:
    if "tool_spec" not in tool:
        return [] if "cache_point" in tool else None
    tool.lift("tool_spec")
    if isinstance(schema := tool.left.get("input_schema"), dict) and "json" in schema:
        tool.left["input_schema"] = parsed(schema["json"])
    return [renamed(tool.left, "input_schema", "parameters")]


def _row(row: Fields, names: Mapping[str, str]) -> Fields | None:
    config = parsed(row.get(names.get("toolconfig", "")))
    if isinstance(config, dict) and "tools" in config and not row.get(names.get("tools", "")):
        row = without(row, names["toolconfig"]) | config
    chat = row.get(names.get("messages", ""))
    chat = parsed(chat) if isinstance(chat, str) and '"candidates"' in chat else chat
    if not (isinstance(chat, list) and chat and isinstance(chat[-1], dict) and chat[-1].get("candidates")):
        return row
    answers = [
        Keys(answer, "candidates") for answer in as_json(chat[-1]["candidates"], "candidates", list, "a list")
    ]
    shared = without(chat[-1], "candidates")
    sides = {snake(answer.text("preference_label")): shared | answer.left for answer in answers}
    if len(answers) != 2 or sides.keys() != {"preferred", "non_preferred"}:
        raise RowError("'candidates' must hold one preferred and one non-preferred response. Keep those two.")
    return row | {
        names["messages"]: chat[:-1],
        "chosen": sides["preferred"],
        "rejected": sides["non_preferred"],
    }


LAYOUT = Layout(
    untyped_parts={
        "image": read_image,
        "tool_use": _call,
        "tool_result": _result,
        "reasoning_content": _reasoning,
        "json": lambda part: json_text(part.take("json")),
        "cache_point": _cache_point,
    },
    tool=_tool,
    columns=("messages",),
    row=_row,
)
