"""A template that prompts as training did when a client gives no system prompt and no arguments."""

import copy
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tunery.core.console import warn
from tunery.core.types import Tokenizer
from tunery.data.chat.parts import in_parts, needs_parts
from tunery.data.schema.messages import Message
from tunery.settings.data import Reading

# llama-server and transformers set these unasked, so a default would never apply.
_ALWAYS_SET = re.compile(r"(bos|eos|pad|unk)_token")
_SET_BY_LLAMA_CPP = ("enable_thinking", "date_string", "datetime")
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n", "\r": r"\r"})


def default_system(sources: Sequence[Reading], shared: str | None) -> str | None:
    """The system prompt that training gave the chats that had none. A source may have its own."""
    systems = {source.system or None for source in sources}
    if len(systems) == 1:
        return systems.pop()
    system = shared if shared in systems else None
    default = "only the recipe's `system`" if system else "none of them"
    warn(
        f"The sources have different system prompts, and the export has {default}. Clients must send others."
    )
    return system


def with_defaults(
    tokenizer: Tokenizer, system: str | None, arguments: Mapping[str, Any], llama_cpp: bool = False
) -> Tokenizer:
    """A copy whose templates begin by filling in what the client left out."""
    tokenizer, found = copy.copy(tokenizer), tokenizer.chat_template

    def message(template: str) -> Message | None:
        plain = {"role": "system", "content": system}
        return in_parts(plain, needs_parts(tokenizer, template)) if system else None

    if isinstance(found, dict):
        tokenizer.chat_template = {
            name: _opening(text, message(text), arguments, llama_cpp) + text for name, text in found.items()
        }
    elif found:
        tokenizer.chat_template = _opening(found, message(found), arguments, llama_cpp) + found
    return tokenizer


def _opening(template: str, system: Message | None, arguments: Mapping[str, Any], llama_cpp: bool) -> str:
    statements = []
    names = set(re.findall(r"\w+", template))
    for name, value in arguments.items():
        if name not in names or not name.isidentifier():
            continue  # it did nothing in training, and need not be published
        assignment = f"set {name} = {_literal(value)}"
        fixed = _ALWAYS_SET.fullmatch(name) or (llama_cpp and name in _SET_BY_LLAMA_CPP)
        statements += [assignment] if fixed else [f"if {name} is not defined", assignment, "endif"]
    if system:
        roles = "(messages | map(attribute='role') | list)"
        statements += [
            f"if 'system' not in {roles} and 'developer' not in {roles}",
            f"set messages = {_literal([system])} + messages",
            "endif",
        ]
    # The line break after a statement is not printed. A closing `-%}` would eat the template's own blanks.
    return "".join(f"{{% {statement} %}}\n" for statement in statements)


def _literal(value: object) -> str:
    """In the Jinja that llama.cpp reads too: it knows fewer escapes than `repr` writes."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_literal, value)) + "]"
    if value is None or isinstance(value, bool | int | float):
        return repr(value)
    return f'"{str(value).translate(_ESCAPES)}"'
