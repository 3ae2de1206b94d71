"""Gemini and Vertex AI: `contents` of `parts`, in camel case or snake case."""

from collections.abc import Mapping
from typing import Any

from tunery.data.schema.keys import Keys, snake, truth
from tunery.data.schema.layouts.base import (
    Fields,
    Layout,
    Part,
    Reasoning,
    Result,
    read_call,
    read_image,
    renamed,
    without,
)
from tunery.data.schema.messages import RowError, ToolCall, as_json, parsed

_TYPES = ("OBJECT", "ARRAY", "STRING", "INTEGER", "NUMBER", "BOOLEAN", "NULL")


def _text(part: Keys) -> Part:
    return Reasoning(part.need("text")) if truth(part.take("thought")) else part.need("text")


def _call(part: Keys) -> ToolCall:
    part.lift("function_call")
    part.take("thought")
    return read_call(part)


def _result(part: Keys) -> Result:
    part.lift("function_response")
    if part.take("parts"):
        raise RowError(f"'{part.field}' returns files, which cannot be trained on. Remove them.")
    return Result(part.take("response"), part.text("id"), part.text("name"))


def _item(item: Keys) -> list[Fields] | None:
    return [{"role": "user", **item.left}] if "parts" in item else None


def _tool(tool: Keys) -> list[Fields] | None:
    if "function_declarations" not in tool:
        return None
    declared = as_json(tool.take("function_declarations"), tool.field, list, "a list of functions")
    tool.close("a tool")
    functions = (Keys(function, tool.field).left for function in declared)
    return [_json_schema(renamed(found, "parameters_json_schema", "parameters")) for found in functions]


def _json_schema(value: object, key: str = "") -> Any:
    """Gemini writes types in capitals, which templates do not know. Its SDK writes unset keys as null."""
    if isinstance(value, dict):
        return {name: _json_schema(item, name) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_json_schema(item) for item in value]
    return value.lower() if key == "type" and value in _TYPES else value


def _row(row: Fields, names: Mapping[str, str]) -> Fields | None:
    contents = parsed(row[names["contents"]])
    first = contents[0] if isinstance(contents, list) and contents else None
    if "messages" in names or not (isinstance(first, dict) and "parts" in map(snake, first)):
        return None  # other datasets keep a plain text under this name
    row = renamed(row, names["contents"], "messages")
    if (given := row.get(names.get("completions", ""))) is None:
        return row
    answers = [Keys(answer, "completions") for answer in as_json(given, "completions", list, "a list")]
    sides = {truth(answer.take("score")): answer.take("completion") for answer in answers}
    if len(answers) != 2 or sides.keys() != {True, False}:
        raise RowError(
            "'completions' must hold one response with the score 1 and one with 0. Keep those two."
        )
    for answer in answers:
        answer.close("a completion")
    return without(row, names["completions"]) | {"chosen": sides[True], "rejected": sides[False]}


LAYOUT = Layout(
    speakers={"model": "assistant"},
    untyped_parts={
        "function_call": _call,
        "function_response": _result,
        "text": _text,
        "inline_data": read_image,
        "file_data": read_image,
    },
    item=_item,
    tool=_tool,
    columns=("contents",),
    row=_row,
)
