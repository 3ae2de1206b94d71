"""Where a text can be cut, so that its pieces have the ids that tokenizing it whole would give.

Two things make the ids equal. A cut is made only where the tokenizer, tried on the text around it, ends a
token that the text after it does not change. And each piece is tokenized behind the end of the one
before, whose tokens are then removed, so that a tokenizer which marks the start of a text (as
SentencePiece does, with a space) does not mark the start of the piece.
"""

import re
from itertools import islice
from typing import NamedTuple

from tunery.data.chat.codec import MAX_UNSPLIT, Codec
from tunery.data.schema.messages import RowError

_AROUND = 128  # characters on each side of a cut, more than a token has
_AHEAD = 4 * _AROUND  # the most characters after a cut that decide on it
_REACH = 2**13
_TRIES = 32
_BETWEEN_WORDS = re.compile(r"(?<=\S)(?=\s)|(?<=\n)(?=\S)|(?<=\w)(?=[，。、])")


class Cut(NamedTuple):
    at: int = 0
    lead_in: str = ""
    """The text before it, behind which the next piece is tokenized."""
    lead_in_tokens: int = 0


def next_cut(codec: Codec, text: str, last: Cut, size: int) -> Cut | None:
    """A safe cut at least `size` characters after the `last`, or None if the text ends before one."""
    start, reach = last.at + size, _REACH
    while True:
        stop = start + reach
        for found in islice(_BETWEEN_WORDS.finditer(text, start, min(stop, len(text) - _AROUND)), _TRIES):
            at = found.start()
            before = text[max(at - _AROUND, 0) : at]
            alone, joined = codec.encode([before, before + text[at : at + _AROUND]])
            if joined[: len(alone)] == alone:
                return Cut(at, before, len(alone))
        if stop + _AHEAD > len(text):
            return None
        if cut := _inside_word(codec, text, last, stop):
            return cut
        if stop - last.at > MAX_UNSPLIT:
            raise RowError(
                f"the text has a stretch that the tokenizer cannot split, over the limit of "
                f"{MAX_UNSPLIT:,} characters. Remove it, or add whitespace."
            )
        start, reach = stop, 2 * reach


def _inside_word(codec: Codec, text: str, last: Cut, near: int) -> Cut | None:
    """In a run such as "aaaa…", tokens end where its start says. So the whole piece is tokenized to see."""
    ids, spans = codec.spans(last.lead_in + text[last.at : near + _AHEAD])
    shift = last.at - len(last.lead_in)
    for n in range(1, len(ids)):
        at = spans[n][0] + shift
        if not near <= at <= near + _AROUND or spans[n - 1][1] > spans[n][0]:  # or they share a character
            continue
        for back in range(_AROUND, 2 * _AROUND):
            before = text[max(at - back, 0) : at]
            alone, joined = codec.encode([before, before + text[at : at + _AROUND]])
            left, right = (len(alone) + 1) // 2, (len(joined) - len(alone) + 1) // 2
            middle = joined[len(alone) - left : len(alone) + right]
            if joined[: len(alone)] == alone and right and middle == ids[n - left : n + right]:
                return Cut(at, before, len(alone))
        break
    return None


class Incremental:
    """Tokenizes texts that mostly start with the one before, as a chat's prompts do, by what is new."""

    def __init__(self, codec: Codec) -> None:
        self._codec, self._text = codec, ""
        self._ids: list[int] = []
        self._cuts = [(Cut(), 0)]  # each with the number of ids before it

    def encode(self, text: str) -> list[int]:
        cuts, ids = self._cuts, self._ids
        while len(cuts) > 1 and not text.startswith(self._text[: cuts[-1][0].at + _AHEAD]):
            cuts.pop()
        last, known = cuts.pop()
        starts = [last]
        # Only the piece at the end is tokenized again, so those near it are short.
        while cut := next_cut(self._codec, text, last, max(_AHEAD, min(_REACH, (len(text) - last.at) // 2))):
            starts.append(last := cut)
        stops = [*(cut.at for cut in starts[1:]), len(text)]
        pieces = [cut.lead_in + text[cut.at : stop] for cut, stop in zip(starts, stops, strict=True)]
        del ids[known:]
        for cut, own in zip(starts, self._codec.encode(pieces), strict=True):
            cuts.append((cut, len(ids)))
            ids += own[cut.lead_in_tokens :]
        self._text = text
        return ids.copy()
