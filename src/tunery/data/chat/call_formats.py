"""Reading tool calls in a chat template's own format, which is learned from how it writes a probe's.

No template is named. Four ways to write a call cover them: a JSON object that holds the name, a name before
an object, a name before tagged values, and a call in Python.
"""

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from tunery.data.chat.probes import (
    MARKER,
    shared_start,
)
from tunery.data.schema.messages import Tool, ToolCall

NAME = "ProbeCall"
ARGUMENTS = {"probe_a": "ProbeFirst", "probe_b": "ProbeSecond"}
_WORD = re.compile(r"\s*([\w.-]+)")
_BARE_KEY = re.compile(r"(?<=[{,])\s*([^\s{}\[\],:\"]+)\s*:")

_CONSTANTS = {"true": True, "false": False, "null": None}

Schemas = Mapping[str, Tool]
"""The offered tools, by name."""


class CallFormat:
    """`probe` is a turn that only calls NAME with ARGUMENTS, without its reasoning and its end token."""

    def __init__(self, probe: str) -> None:
        """It raises ValueError if the probe is in none of the four ways."""
        before, _, after = probe.partition(NAME)
        self._read: Callable[[str, Schemas], Iterator[ToolCall]]
        if named := _named_object(probe):
            start, name, arguments = named
            before, self._read = probe[:start], partial(_read_objects, name, arguments)
        elif after.startswith("("):
            self._read = _read_python
        else:
            markers = list(MARKER.finditer(before))
            lead = before[markers[-1].start() :] if markers else before
            self._read = partial(_read_named, re.compile(_loosely(lead)), _arguments_reader(after))
        if marker := MARKER.search(before):
            opener = re.escape(marker.group())
        elif words := before.strip().rstrip("[").split():
            opener = re.escape(words[0])
        else:  # as in Llama 3, where a call is an answer that is nothing else
            start_of_call = rf'\{{(?=[\s\S]*"{re.escape(named[1])}"\s*:)' if named else r"\[[\w.]+\("
            opener = rf"\A\s*(?:{MARKER.pattern})?\s*{start_of_call}"
        self._opener = re.compile(opener)

    def start(self, text: str) -> int | None:
        """Where the calls begin, if the text tries to make any."""
        return found.start() if (found := self._opener.search(text)) else None

    def read(self, text: str, schemas: Schemas) -> list[ToolCall]:
        """The calls of a text that begins with them. It raises ValueError, with a reason for the model."""
        try:
            calls = list(self._read(text, schemas))
            # What JSON and UTF-8 cannot hold could be neither rendered nor saved.
            json.dumps([[c.name, c.arguments] for c in calls], allow_nan=False, ensure_ascii=False).encode()
        except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
            raise ValueError("its arguments cannot be read") from error
        if not calls:
            raise ValueError("it names no tool")
        return calls


def _loosely(markup: str) -> str:
    return r"\s*".join(map(re.escape, markup.split()))


def _object_at(text: str, start: int) -> tuple[dict[str, Any], int]:
    if start < 0:
        raise ValueError("it has no arguments")
    try:
        return json.JSONDecoder(strict=False).raw_decode(text, start)
    except json.JSONDecodeError as error:
        raise ValueError(f"its JSON is invalid ({error.msg})") from error


def _named_object(probe: str) -> tuple[int, str, str] | None:
    """Where the object that holds the name begins, and its keys for the name and for the arguments."""
    for brace in re.finditer("{", probe):
        with suppress(ValueError):
            found = _object_at(probe, brace.start())[0]
            name, arguments = ([*found][[*found.values()].index(part)] for part in (NAME, ARGUMENTS))
            return brace.start(), name, arguments
    return None


def _read_objects(name: str, arguments: str, text: str, _: Schemas) -> Iterator[ToolCall]:
    end = 0
    while (start := text.find("{", end)) >= 0:
        found, end = _object_at(text, start)
        given = found.get(arguments, {})
        given = _object_at(given, given.find("{"))[0] if isinstance(given, str) else given
        if not isinstance(found.get(name), str) or not isinstance(given, dict):
            raise ValueError(f'it must be an object with a "{name}" and an object of "{arguments}"')
        yield ToolCall(found[name], given)


def _read_python(text: str, _: Schemas) -> Iterator[ToolCall]:
    first = re.search(r"[\w.]+\(", text)
    source = text[first.start() : text.rfind(")") + 1] if first else ""
    listed: Any = ast.parse("[" + re.sub(r"\)\n(?=\w)", "),\n", source) + "]", mode="eval").body
    for call in getattr(listed, "elts", [listed]):
        if not isinstance(call, ast.Call) or call.args or not all(word.arg for word in call.keywords):
            raise ValueError("each argument needs its name")
        values = {str(word.arg): _literal(word.value) for word in call.keywords}
        yield ToolCall(ast.unparse(call.func), values)


class _JsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_CONSTANTS[node.id]) if node.id in _CONSTANTS else node


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(_JsonNames().visit(node))
    except ValueError:  # whose message holds an address, which differs from run to run
        raise ValueError(f"{ast.unparse(node):.40} is not a value") from None


def _value(text: str) -> Any:
    """Templates write a value that is no text as JSON, or as Python prints it."""
    for read in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError):
            return read(text.strip())
    return text


ReadArguments = Callable[[str, Mapping[str, Any]], dict[str, Any]]
"""From the text after a call's name, and the schemas of the tool's parameters."""


def _read_named(lead: re.Pattern[str], read: ReadArguments, text: str, tools: Schemas) -> Iterator[ToolCall]:
    for piece in lead.split(text)[1:]:
        if not (name := _WORD.match(piece)):
            raise ValueError("it names no tool")
        parameters = tools.get(name[1], {}).get("function", {}).get("parameters") or {}
        yield ToolCall(name[1], read(piece[name.end() :], parameters.get("properties") or {}))


def _arguments_reader(after: str) -> ReadArguments:
    """From what follows the name in the probe."""
    with suppress(ValueError):
        if _object_at(after, after.find("{"))[0] == ARGUMENTS:
            return lambda text, _: _object_at(text, text.find("{"))[0]
    opening, to_value, to_key, _, closing = re.split("|".join([*ARGUMENTS, *ARGUMENTS.values()]), after)
    if opening == "{":
        return partial(_read_quoted, to_value.lstrip(": "))
    shared = shared_start(to_key, closing)
    if not (value_end := MARKER.search(shared)):
        raise ValueError("nothing ends a value")
    before, after_value = to_key[: value_end.start()], to_value[len(to_value.rstrip()) :]
    key = _loosely(to_key[value_end.end() :])
    pair = (
        rf"(?s){key}\s*([\w.-]+)\s*{_loosely(to_value)}(?:{re.escape(after_value)})?"
        rf"(.*?)(?:{re.escape(before)})?{re.escape(value_end.group())}"
    )
    end = MARKER.search(closing, value_end.end())
    return partial(_read_tagged, re.compile(pair), re.compile(key), end.group() if end else "")


def _read_quoted(quote: str, text: str, _: Mapping[str, Any]) -> dict[str, Any]:
    """As Gemma writes an object: bare keys, and texts between two of a special token."""
    pieces = text.split(quote)
    as_json = "".join(json.dumps(p) if n % 2 else _BARE_KEY.sub(r'"\1":', p) for n, p in enumerate(pieces))
    return _object_at(as_json, as_json.find("{"))[0]


def _read_tagged(
    pair: re.Pattern[str], key: re.Pattern[str], end: str, text: str, parameters: Mapping[str, Any]
) -> dict[str, Any]:
    """A text has no quotes here, so only the tool's schema tells "1" from 1."""
    rest = pair.sub("", text)
    if key.search(rest) or end not in rest:
        raise ValueError("a tag is not closed")
    return {
        name: value if "string" in str(parameters.get(name, {}).get("type")) else _value(value)
        for name, value in pair.findall(text)
    }
