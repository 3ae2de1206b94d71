"""What an adapter provides, and the readers that several share."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from tunery.data.schema.images import take_image
from tunery.data.schema.keys import Keys, is_empty
from tunery.data.schema.messages import Role, RowError, ToolCall, as_json, parsed
from tunery.data.schema.notices import note

_ARGUMENTS = ("arguments", "args", "input", "parameters", "params", "kwargs", "inputs", "tool_input")


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Result:
    """A tool's result inside another's message. `content` is as a tool message would have it."""

    content: Any
    call_id: str = ""
    name: str = ""


Part = str | Reasoning | ToolCall | Result | None
PartReader = Callable[[Keys], Part]
Fields = dict[str, Any]


@dataclass(frozen=True)
class Layout:
    """How a layout differs from `{role, content}`. A function returns None for what is not its own."""

    speakers: Mapping[str, Role] = field(default_factory=dict)
    parts: Mapping[str, PartReader] = field(default_factory=dict)
    """A reader for each `type` of a content's parts."""
    untyped_parts: Mapping[str, PartReader] = field(default_factory=dict)
    """The same for parts that are told by a key."""
    item: Callable[[Keys], list[Fields] | None] | None = None
    """From an item of a chat that has no `role` to the messages that it stands for."""
    tool: Callable[[Keys], list[Fields] | None] | None = None
    """From an item of `tools` to functions: `name`, `description` and `parameters`."""
    columns: Collection[str] = ()
    row: Callable[[Fields, Mapping[str, str]], Fields | None] | None = None
    """From a row with one of `columns`, to the usual columns. It also gets the row's columns by their names
    in lower case and without separators."""


def read_text(part: Keys) -> str:
    return part.need("text", "value", "content")


def read_image(part: Keys) -> str:
    """Layouts differ in what they call the image, and in how deep they nest it."""
    for holder in ("image_url", "image", "inline_data", "file_data", "source"):
        if isinstance(part.left.get(holder), Mapping):
            part.lift(holder)
    kind = str(part.take("mime_type", "media_type") or "image")
    if not kind.startswith("image"):
        raise RowError(
            f"'{part.field}' is of type {kind!r:.60}, and of files only images can be trained on. Remove it."
        )
    for key in ("type", "source.type", "source_type", "format", "detail"):
        part.take(key)
    if not part.left.keys().isdisjoint(("file_id", "s3_location")):
        raise RowError(f"'{part.field}' names an image that its provider keeps. Give a path or a data URI.")
    image = part.take("bytes", "data", "base64")
    if image and isinstance(image, str) and not image.startswith("data:"):
        image = f"data:;base64,{image}"
    named = part.take("image", "image_url", "url", "path", "file_uri", "value")
    return take_image(image or (None if is_empty(named) else named), part.field)


def read_reasoning(part: Keys) -> Reasoning:
    return Reasoning(part.text("text", "value", "thinking", "reasoning"))


def hidden_reasoning(part: Keys) -> None:
    part.take("data", "redacted_content")
    note("reasoning that the provider has encrypted is left out.")


def read_call(call: Keys) -> ToolCall:
    """A key that might hold arguments is never passed over."""
    if isinstance(call.left.get("function"), Mapping):
        call.lift("function")
    call.take("type")
    name, key = call.need("name", "tool_name", "function", "tool"), call.text("call_id", "tool_use_id", "id")
    arguments = call.take(*_ARGUMENTS)
    # Templates serialize arguments themselves, and would quote JSON text a second time.
    found = (
        {} if is_empty(arguments) else as_json(arguments, f"{call.field}.arguments", dict, "a JSON object")
    )
    for other, value in call.unused().items():
        if not found or (other.rpartition(".")[2] in _ARGUMENTS and parsed(value) not in (found, {})):
            raise RowError(
                f"'{call.field}' has '{other}', which may hold arguments of the call. "
                "Put them all in one object under `arguments`, or remove it."
            )
    return ToolCall(name, found, key)


def renamed(fields: Fields, old: str, new: str) -> Fields:
    """In the same place, as templates print keys in order."""
    return {new if key == old else key: value for key, value in fields.items()}


def without(fields: Fields, *names: str) -> Fields:
    return {key: value for key, value in fields.items() if key not in names}
