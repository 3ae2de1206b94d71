"""OpenAI: chat messages, items of the Responses API, and preference rows."""

from collections.abc import Mapping

from tunery.data.schema.keys import Keys
from tunery.data.schema.layouts.base import (
    Fields,
    Layout,
    Reasoning,
    Result,
    read_call,
    read_image,
    read_reasoning,
    read_text,
    renamed,
    without,
)
from tunery.data.schema.messages import as_json, parsed
from tunery.data.schema.notices import note

_SPEAKER_OF = {"function_call": "assistant", "reasoning": "assistant", "function_call_output": "tool"}


def _item(item: Keys) -> list[Fields] | None:
    """What other layouts have as parts of a message stands alone here."""
    if speaker := _SPEAKER_OF.get(str(item.left.get("type"))):
        return [{"weight": item.weight(), "role": speaker, "content": [item.left]}]
    return None


def _reasoning(part: Keys) -> Reasoning:
    summary = part.take("summary")
    whole = part.take("content")
    if not (whole or summary):
        return read_reasoning(part)
    if not whole:
        note("a summary of the reasoning is trained as the reasoning, which the row does not hold.")
    if isinstance(given := whole or summary, str):
        return Reasoning(given)
    texts = []
    for i, value in enumerate(as_json(given, f"{part.field}.content", list, "a list of texts")):
        piece = Keys(value, f"{part.field}.content[{i}]")
        piece.take("type")
        texts.append(read_text(piece))
        piece.close("a part")
    return Reasoning("\n\n".join(texts))


def _row(row: Fields, names: Mapping[str, str]) -> Fields | None:
    column = names["input"]
    given = parsed(row[column])
    # Without a pair beside it, JSON text may be what the user is asking about.
    nested = isinstance(row[column], dict) or "preferredoutput" in names
    if nested and isinstance(given, dict) and "messages" in given:
        return without(row, column) | given
    output = parsed(row.get(names.get("output", "")))
    if not (_are_items(given) or _are_items(output)):
        return None
    if "instructions" in names and "system" not in names:
        row = renamed(row, names["instructions"], "system")
    if output is None and "messages" not in names:
        last = given[-1]
        if last.get("role") == "assistant" or str(last.get("type")) in _SPEAKER_OF:
            return renamed(row, column, "messages")
    return row


def _are_items(value: object) -> bool:
    kinds = ("message", *_SPEAKER_OF)
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(item, dict) and ("role" in item or item.get("type") in kinds) for item in value)
    )


LAYOUT = Layout(
    speakers={
        "system": "system",
        "developer": "system",
        "user": "user",
        "assistant": "assistant",
        "tool": "tool",
        "function": "tool",
    },
    parts={
        **dict.fromkeys(("text", "input_text", "output_text"), read_text),
        **dict.fromkeys(("image", "image_url", "input_image"), read_image),
        "refusal": lambda part: part.need("refusal"),
        "reasoning": _reasoning,
        "function_call": read_call,
        "function_call_output": lambda part: Result(part.take("output"), part.text("call_id")),
    },
    item=_item,
    columns=("input",),
    row=_row,
)
