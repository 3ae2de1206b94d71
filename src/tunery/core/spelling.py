"""Which name a misspelt one was meant to be."""

import difflib
import re
from collections.abc import Iterable


def nearest(name: str, known: Iterable[str]) -> str | None:
    """Only a name that differs by a slip of the hand: a wrong suggestion, once taken, changes the job."""
    plain = {_plain(each): each for each in known}
    alike = difflib.get_close_matches(_plain(name), plain, 5, 0.6)
    return next((plain[each] for each in alike if _is_slip(_plain(name), each)), None)


def did_you_mean(name: str, known: Iterable[str], shown: str = "{}") -> str:
    """A sentence to append to a message, or nothing."""
    return f" Did you mean {shown.format(found)}?" if (found := nearest(name, known)) else ""


def _plain(name: str) -> str:
    return re.sub(r"[-_. ]", "", name.lower())


def _is_slip(typed: str, name: str) -> bool:
    """The same letters in another order, or one wrong, missing or extra; two in a long name."""
    changes = difflib.SequenceMatcher(None, typed, name).get_opcodes()
    edits = sum(max(b - a, d - c) for kind, a, b, c, d in changes if kind != "equal")
    return sorted(typed) == sorted(name) or edits <= 1 + (len(name) >= 12)
