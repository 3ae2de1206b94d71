"""A chat's turns, at a cost that follows the tokens kept of them.

Each turn's prompt holds the whole chat before it, so rendering them all takes quadratic time. Within
max_length, turns are rendered without the middle of the chat, and checked against one whole rendering.
Past it, where no answer is kept, most are skipped.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from functools import cached_property
from itertools import pairwise

from tunery.data.chat.codec import Codec
from tunery.data.chat.cuts import Incremental
from tunery.data.chat.template import Turn
from tunery.data.rows import COUNTED
from tunery.data.schema.messages import Message, RowError

MAX_REWRITTEN = 500
"""The most turns to render with all their history, where a template leaves no other way."""
_FEW = 8  # turns that cost less to render than to think about

Placed = tuple[int, Turn]


def turns(
    messages: Sequence[Message],
    places: Sequence[int],
    turn: Callable[[Sequence[Message]], Turn],
    codec: Codec,
    limit: int,
) -> Iterator[Placed]:
    """Each of `places`, with the `turn` that its message makes after those before it.

    One is left out only if its prompt starts with the same `limit` tokens as the last that was given.
    """
    if len(places) <= _FEW:
        return ((place, turn(messages[: place + 1])) for place in places)
    return iter(_Walk(messages, places, turn, codec, limit))


class _Walk:
    """Turns are numbered by their order in `places`."""

    def __init__(
        self,
        messages: Sequence[Message],
        places: Sequence[int],
        turn: Callable[[Sequence[Message]], Turn],
        codec: Codec,
        limit: int,
    ) -> None:
        self._messages, self._places, self._turn = messages, places, turn
        self._codec, self._limit, self._tokenizer = codec, limit, Incremental(codec)
        self._last = len(places) - 1

    def __iter__(self) -> Iterator[Placed]:
        number, rewritten, next_try = 0, 0, _FEW
        first = turn = self._render(0)
        yield self._places[0], first
        while number < self._last:
            if len(ids := self._ids(turn)) >= self._limit:
                number, turn = yield from self._skip(number, turn, ids[: self._limit])
            elif number >= next_try:
                next_try = min(2 * number, self._last)
                if reached := (yield from self._continue(first, number, turn, next_try)):
                    number, turn = next_try, reached
                    continue
                if self._too_many_fit:
                    raise _too_many()
            if number < self._last:
                if (rewritten := rewritten + 1) > MAX_REWRITTEN:
                    raise _too_many()
                number += 1
                turn = self._render(number)
                yield self._places[number], turn

    def _render(self, number: int) -> Turn:
        return self._turn(self._messages[: self._places[number] + 1])

    def _ids(self, turn: Turn) -> list[int]:
        return self._tokenizer.encode(self._codec.shorten(turn.prompt, self._limit))

    @cached_property
    def _too_many_fit(self) -> bool:
        """Found in doubling steps, which end soon under a small max_length."""
        numbers = (MAX_REWRITTEN >> halvings for halvings in range(5, -1, -1))
        fit = (len(self._ids(self._render(number))) < self._limit for number in numbers)
        return self._last >= MAX_REWRITTEN and all(fit)

    def _continue(
        self, first: Turn, start: int, turn: Turn, stop: int
    ) -> Generator[Placed, None, Turn | None]:
        """The turns after `start` up to `stop`, which is returned, if each only adds to the one before."""
        opening, places = self._messages[: self._places[0]], self._places[start : stop + 1]
        added, found = [turn.prompt], [turn]
        for previous, place in pairwise(places):
            try:
                short = self._turn([*opening, *self._messages[previous : place + 1]])
            except RowError:
                return None  # the template may need the middle
            if not short.prompt.startswith(first.prompt + found[-1].answer):
                return None
            added.append(short.prompt[len(first.prompt) :])
            found.append(short)
        whole = self._render(stop)
        if whole != Turn("".join(added), found[-1].answer, found[-1].end):
            return None
        length = len(turn.prompt)
        for place, text, short in zip(places[1:], added[1:], found[1:], strict=True):
            length += len(text)
            yield place, Turn(whole.prompt[:length], short.answer, short.end)
        return whole

    def _skip(self, number: int, turn: Turn, start: list[int]) -> Generator[Placed, None, Placed]:
        """Pass the turns whose prompts have this `start`, in doubling strides. Returns the last of them.

        A later prompt may be shorter, as templates drop reasoning once the user speaks again.
        """
        stride, spoke = 1, False
        while number < self._last:
            target = min(number + stride, self._last)
            ahead = self._render(target)
            if (ids := self._ids(ahead))[: self._limit] != start:
                if target == number + 1:
                    break
                stride = 1
                continue
            yield self._places[target], ahead
            spoke = spoke or self._user_speaks(number, target)
            number, turn, stride = target, ahead, 2 * stride
            if len(ids) > self._limit + COUNTED and (spoke or not self._user_speaks(number, self._last)):
                return self._last, turn
        return number, turn

    def _user_speaks(self, start: int, stop: int) -> bool:
        between = self._messages[self._places[start] : self._places[stop]]
        return any(message["role"] == "user" for message in between)


def _too_many() -> RowError:
    return RowError(
        "the chat template rewrites earlier turns, so each response needs its own copy of the chat, and this "
        f"one is over the limit of {MAX_REWRITTEN} such responses. Split it, lower max_length, or give "
        "--train-on last."
    )
