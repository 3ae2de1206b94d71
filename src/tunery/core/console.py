"""Messages to the user. They go to standard error, which leaves standard output to results."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rich.console import Console

# Markup, emoji codes and highlighting are off because users' text passes through here.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
output = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with the characters that a terminal would obey written out as escapes."""
    return _CONTROL.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


def say(text: str) -> None:
    """A result, on standard output."""
    output.print(printable(text))


def notice(message: str) -> None:
    console.print(printable(message))


def warn(message: str) -> None:
    console.print(printable(f"Warning: {message}"), style="yellow")


def say_aloud(message: str) -> None:
    """For what only this process knows, even if it is not the first. One write, so that lines do not mix."""
    with suppress(OSError):
        sys.stderr.write(f"{printable(message)}\n")
        sys.stderr.flush()


def silence(quiet: bool) -> None:
    """Of several processes, only the first speaks."""
    console.quiet = output.quiet = quiet


@contextmanager
def silenced() -> Iterator[None]:
    """Inside, no notice or warning is shown."""
    before, console.quiet = console.quiet, True
    try:
        yield
    finally:
        console.quiet = before


def size(count: float) -> str:
    """A number of bytes, in the decimal units that `memory` takes."""
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"
