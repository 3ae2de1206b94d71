"""Which of the recipe's new tokens are special. Servers leave special tokens out of what a model writes."""

import re
from collections.abc import Iterator
from contextlib import suppress

from tokenizers import AddedToken

from tunery.core.console import warn
from tunery.core.errors import DataError, ModelError
from tunery.core.types import Tokenizer
from tunery.data.chat.probes import (
    SAID,
)
from tunery.data.chat.template import Chat
from tunery.settings.tokenizing import Tokenizing

_CHATS = (
    ("user", "assistant", "user"),
    ("system", "user", "assistant", "user"),
    ("user", "assistant", "tool", "assistant", "user"),
)
# A template may name a token in instructions of its own, or print an empty block of reasoning in each turn.
_PROSE = re.compile(r"\w \w+ \w")
_REASONING = re.compile(r"think|thought|reason", re.IGNORECASE)


def add_tokens(tokenizer: Tokenizer, tokens: list[str]) -> None:
    """As ordinary tokens. Which are special is settled later, as it depends on the template."""
    known = tokenizer.get_added_vocab()
    new = [token for token in tokens if token not in known]
    tokenizer.add_tokens([AddedToken(token, special=False, normalized=False) for token in new])
    for token in new:
        # A byte-level decoder takes the letters of Latin-1 for the bytes that they stand for in its pieces.
        if "\ufffd" in (text := tokenizer.decode([tokenizer.convert_tokens_to_ids(token)])):
            warn(f"new_tokens: this tokenizer decodes {token} as {text}. Spell it in ASCII, or leave it out.")


def mark_special(tokenizer: Tokenizer, settings: Tokenizing) -> None:
    """Of `new_tokens`, those that frame a turn become special, and the others ordinary."""
    for token in _mismarked(tokenizer, settings):
        text, special = token.content, not token.special
        matching = {key: getattr(token, key) for key in ("single_word", "lstrip", "rstrip", "normalized")}
        tokenizer.add_tokens([AddedToken(text, special=special, **matching)], special)
        if not special:  # or loading would make it special again
            tokenizer.extra_special_tokens = [t for t in tokenizer.extra_special_tokens if str(t) != text]


def warn_of_hidden_tokens(tokenizer: Tokenizer, settings: Tokenizing) -> None:
    """A run keeps its own tokenizer, and earlier versions made every new token special."""
    if hidden := [token.content for token in _mismarked(tokenizer, settings) if token.special]:
        warn(
            f"This run has {', '.join(hidden)} as special tokens, which servers leave out of responses. "
            "Serve it with `llama-server --special`, or with skip_special_tokens=False."
        )


def _mismarked(tokenizer: Tokenizer, settings: Tokenizing) -> list[AddedToken]:
    if not settings.new_tokens:
        return []
    chat = Chat(tokenizer, settings.template_args, settings.date)
    named = {*tokenizer.special_tokens_map.values(), *chat.end_tokens()}
    frames = [text for text in _between_messages(chat) if not _PROSE.search(text)]
    printed = {token for ids in chat.codec.encode(frames) for token in ids}
    return [
        token
        for index, token in tokenizer.added_tokens_decoder.items()
        if (text := token.content) in settings.new_tokens
        and token.special != (text in named or (index in printed and not _REASONING.search(text)))
    ]


def _between_messages(chat: Chat) -> Iterator[str]:
    """With no generation prompt, which may begin the answer for the model."""
    for roles in _CHATS:
        with suppress(DataError, ModelError):  # it may have no such role, or there may be no template
            messages = [{"role": role, "content": SAID} for role in roles]
            yield from chat.render(messages, generate=False).split(SAID)
