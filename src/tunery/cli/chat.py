"""The user's side of `tunery chat`."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module

from tunery.core.console import notice
from tunery.core.errors import DataError


def lines(prompt: str | None) -> Iterator[str]:
    """The one prompt, or each line of standard input that is not blank."""
    try:
        for line in [prompt] if prompt is not None else filter(str.strip, _typed()):
            line.encode()  # bytes that did not decode would break the tokenizer
            yield line
    except UnicodeError as error:
        raise DataError("The prompt is not text in this terminal's encoding. Give it as UTF-8.") from error


def _typed() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from (line.rstrip("\r\n") for line in sys.stdin)
        return
    with suppress(ImportError):
        import_module("readline")  # gives `input` line editing and a history
    notice("Type a message. Ctrl-D ends the chat.")
    with suppress(EOFError):
        while True:
            yield input("> " if sys.stdout.isatty() else "")
