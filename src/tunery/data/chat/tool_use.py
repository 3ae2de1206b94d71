"""Templates that have a way to write tool calls, but do not take them as `transformers` passes them.

What is missing is found with probe chats, and made up for in Jinja before the template's own text. That is
saved with the model, so a client that sends the usual messages gets the prompts that were trained.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any

from tunery.core.types import Tokenizer
from tunery.data.chat.probes import (
    USER,
    calling,
    probe_tool,
    try_render,
)

ADAPTED = "{# tunery:tools #}\n"  # saved with models, so it is part of the run folder's format
_ARGUMENTS = "(c.function.arguments if c.function.arguments is string else c.function.arguments | tojson)"
_AS_JSON = f"""'{{"name": ' + c.function.name | tojson + ', "arguments": ' + {_ARGUMENTS} + '}}'"""
_FUNCTION = f"{{'name': c.function.name, 'arguments': {_ARGUMENTS} }}"
_WITH_TEXT_ARGUMENTS = f"{{'id': c.id, 'type': 'function', 'function': {_FUNCTION} }}"
# Markup that a prompt may ask for in words: what comes before, between and after the calls' JSON.
_ASKED_FOR = {
    "</tool_call>": ("<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"),
    "<|tool_call|>": ("<|tool_call|>[", ", ", "]"),
}
_TOOLS_IN_SYSTEM = [
    "if tools",
    r"set tunery_tools = 'You can call these tools:\n' + tools | tojson",
    "if messages[0].role == 'system'",
    r"set tunery_tools = messages[0].content + '\n\n' + tunery_tools",
    "set messages = messages[1:]",
    "endif",
    "set messages = [{'role': 'system', 'content': tunery_tools}] + messages",
    "endif",
]
_APPEND = re.compile(r"(?<=\{%)(-?\s*)set \w+ = ((\w+)\.\w+)\.append\(([^%]*)\)(?=\s*-?%\})")
_POP = re.compile(r"(?<=\{%)(-?\s*)set (\w+) = ((\w+)\.\w+)\.pop\((0?)\)(?=\s*-?%\})")


def adapt_to_tools(tokenizer: Tokenizer, args: Mapping[str, Any]) -> None:
    """A template that needs nothing, or has no way to write calls, stays as it is."""
    adapted, found = partial(_adapted, cache(partial(_render, tokenizer, args))), tokenizer.chat_template
    if isinstance(found, dict):
        tokenizer.chat_template = {name: adapted(text) for name, text in found.items()}
    elif found:
        tokenizer.chat_template = adapted(found)


def _render(tokenizer: Tokenizer, args: Mapping[str, Any], template: str) -> str:
    options = {**args, "tools": [probe_tool("ProbeTool")], "chat_template": template}
    return try_render(tokenizer, [USER, calling("ProbeCall", "ProbeValue")], **options)


def _adapted(render: Callable[[str], str], template: str) -> str:
    if ADAPTED in template or "tool" not in template:
        return template
    own = _without_mutation(template)
    shown = render(own)
    steps = next((way for way in _ways(shown) if _shows_call(render(_jinja(way) + own))), None)
    if steps is None:
        return template
    if not steps:
        # Some take an empty text for one more turn, after that of the calls.
        short = render(_jinja(textless := _each_calling("none", "c")) + own)
        if _shows_call(short) and shown.startswith(short) and shown.removeprefix(short).strip():
            steps = textless
    offers = (steps, steps + _TOOLS_IN_SYSTEM)
    steps = next((way for way in offers if "ProbeTool" in render(_jinja(way) + own)), steps)
    return ADAPTED + _jinja(steps) + own if steps or own != template else template


def _shows_call(text: str) -> bool:
    """Arguments in Python's notation are an object that was printed where JSON text was expected."""
    return "ProbeCall" in text and "ProbeValue" in text and "{'value'" not in text


def _ways(shown: str) -> Iterator[list[str]]:
    """Statements that might make a template print calls, from the least change to the most."""
    yield []
    yield _each_calling("m.content or ''", _WITH_TEXT_ARGUMENTS)
    yield _each_calling("none", "c")
    yield _each_calling("none", _WITH_TEXT_ARGUMENTS)
    for mark, markup in _ASKED_FOR.items():
        if mark in shown:
            before, between, after = map(json.dumps, markup)
            text = f"(m.content or '') + {before} + tunery.calls | join({between}) + {after}"
            yield _each_calling(text, _AS_JSON, calls="[]")


def _each_calling(content: str, call: str, calls: str = "tunery.calls") -> list[str]:
    """Rewrite each message `m` that has calls. `tunery.calls` holds what `call` makes of each call `c`."""
    fields = f"'content': {content}, 'tool_calls': {calls}, 'reasoning_content': m.reasoning_content"
    return [
        "set tunery = namespace(messages=[], calls=[])",
        "for m in messages",
        "if m.tool_calls",
        "set tunery.calls = []",
        "for c in m.tool_calls",
        f"set tunery.calls = tunery.calls + [{call}]",
        "endfor",
        f"set tunery.messages = tunery.messages + [{{'role': m.role, {fields}}}]",
        "else",
        "set tunery.messages = tunery.messages + [m]",
        "endif",
        "endfor",
        "set messages = tunery.messages",
    ]


def _jinja(statements: list[str]) -> str:
    # The line break after a statement is not printed. A closing `-%}` would eat the template's own blanks.
    return "".join(f"{{% {statement} %}}\n" for statement in statements)


def _without_mutation(template: str) -> str:
    """`transformers` lets no list change, but a namespace can be given a new one to the same effect."""
    spaces = set(re.findall(r"set (\w+) = namespace\(", template))

    def append(match: re.Match[str]) -> str:
        blank, items, space, item = match.groups()
        return f"{blank}set {items} = {items} + [{item}]" if space in spaces else match.group()

    def pop(match: re.Match[str]) -> str:
        blank, name, items, space, first = match.groups()
        taken, rest = ("0", "1:") if first else ("-1", ":-1")
        both = f"{blank}set {name} = {items}[{taken}] %}}{{% set {items} = {items}[{rest}]"
        return both if space in spaces else match.group()

    return _POP.sub(pop, _APPEND.sub(append, template))
