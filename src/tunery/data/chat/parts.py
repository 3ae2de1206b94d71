"""Messages as the templates of vision-language models take them: with a list of parts for content."""

from collections.abc import Sequence

from tunery.core.types import Tokenizer
from tunery.data.chat.probes import (
    ASKED,
    try_render,
)
from tunery.data.schema.images import MARK, OPENING
from tunery.data.schema.messages import Message, RowError


def needs_parts(tokenizer: Tokenizer, template: str) -> bool:
    """Whether the template prints text only if it comes as a part."""
    plain, parts = (
        try_render(tokenizer, [{"role": "user", "content": content}], chat_template=template)
        for content in (ASKED, [{"type": "text", "text": ASKED}])
    )
    return ASKED not in plain and ASKED in parts


def marks_in(messages: Sequence[Message]) -> list[str]:
    texts = (message["content"] for message in messages if OPENING in message["content"])
    return [found[0] for text in texts for found in MARK.finditer(text)]


def in_parts(message: Message, always: bool) -> Message:
    if not always and OPENING not in message["content"]:
        return message
    parts: list[dict[str, str]] = []
    for number, text in enumerate(MARK.split(message["content"])[:: MARK.groups + 1]):
        parts += [{"type": "image"}] * bool(number) + [{"type": "text", "text": text}] * bool(text)
    return message | {"content": parts or [{"type": "text", "text": ""}]}


def with_marks(rendered: str, token: str, marks: Sequence[str]) -> str:
    """Each image's mark where the template has printed the model's `token` for it."""
    first, *rest = rendered.split(token)
    if len(rest) != len(marks):
        raise RowError(
            f"the chat template prints {len(rest)} {token} for {len(marks)} image{'s' * (len(marks) > 1)}. "
            "Put images in the user's messages, or give a `template` that takes image parts."
        )
    return first + "".join(mark + text for mark, text in zip(marks, rest, strict=True))
