"""A conversation, put together from a row's columns. Every method that reads chats shares this."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tunery.data.schema.chats import is_messages, read_messages, read_system, read_tools
from tunery.data.schema.columns import Cells
from tunery.data.schema.images import OPENING, with_images
from tunery.data.schema.keys import is_about_loss, is_empty
from tunery.data.schema.messages import ChatMessage, Message, Tool, as_json, as_text, for_template, wrong_type
from tunery.data.schema.notices import note


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Tool] | None = None
    template_args: dict[str, Any] = field(default_factory=dict)
    plain: bool = False
    """A bare prompt and completion, which a model without a template joins as they are."""


def conversation(
    chat: list[ChatMessage], cells: Cells, system: str | None, plain: bool = False
) -> Conversation:
    """`chat` with the row's system prompt (or else `system`), images, tools and template arguments."""
    given = read_system(cells.get("system"), cells.name("system"))
    own = [message.text for message in chat if message.role == "system"]
    if own and given and given not in own:
        note(f"'{cells.name('system')}' is not used, as the chat has a system message of its own.")
    if not own and (system := given or system):
        chat = [ChatMessage("system", system), *chat]
    chat = with_images(chat, cells)
    plain = plain and not any(OPENING in message.text for message in chat)
    if any(message.role == "user" and not message.text.strip() for message in chat):
        empty_prompt(cells)
    if any(message.role == "assistant" and "{{author}}" in message.text for message in chat):
        note("a response holds the placeholder {{author}}, which is trained as it is. Fill it in.")
    tools = read_tools(cells.get("tools"), cells.name("tools"))
    args = as_json(
        cells.get("chat_template_kwargs") or {}, cells.name("chat_template_kwargs"), dict, "an object"
    )
    args = {key: value for key, value in args.items() if value is not None}
    return Conversation(for_template(chat), tools, args, plain and len(chat) == 2 and not tools)


def empty_prompt(cells: Cells) -> None:
    column = cells.name("prompt" if cells.get("messages") is None else "messages")
    note(f"the prompt in '{column}' is empty. Check the data, or name another column with --columns.prompt.")


def question(instruction: str, extra: str) -> ChatMessage:
    return ChatMessage("user", "\n\n".join(text for text in (instruction, extra) if text))


def read_prompt(cells: Cells) -> list[ChatMessage]:
    """The `prompt` column, a text or messages, followed by `input`."""
    value, name, extra = cells.get("prompt"), cells.name("prompt"), cells.optional_text("input")
    if not is_messages(value):
        if not as_text(value, name).strip() and cells.get("images") is None:
            empty_prompt(cells)
        return [question(as_text(value, name), extra)]
    *earlier, last = read_messages(value, name)
    return [*earlier, replace(last, text=question(last.text, extra).text)]


def read_history(cells: Cells) -> list[ChatMessage]:
    value, name = cells.get("history"), cells.name("history")
    if is_messages(value):
        return read_messages(value, name)
    history = []
    for pair in as_json(value or [], name, list, "a list of pairs"):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise wrong_type(pair, name, "made of [question, answer] pairs")
        history += [
            ChatMessage("user", as_text(pair[0], name)),
            ChatMessage("assistant", as_text(pair[1], name)),
        ]
    return history


def note_unused(row: Mapping[str, Any], used: Collection[str], announced: Collection[str]) -> None:
    """The unused columns of the first rows are `announced` with the shape. Later ones would go unseen."""
    for name, value in row.items():
        if name not in used and not is_empty(value):
            if is_about_loss(name):
                note(f"the column {name!r:.60} is not used. To weight the loss, give messages a `weight`.")
            elif name not in announced:
                note(f"the column {name!r:.60} is not used.")
