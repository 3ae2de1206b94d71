"""Rows to rated answers: a prompt, one answer, and whether that is desirable."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tunery.core.types import Example, Rated
from tunery.data.chat.sequences import Prompt, cut, longest_side
from tunery.data.encoders.base import json_safe
from tunery.data.encoders.pairs import read_side
from tunery.data.encoders.prompts import PROMPT_ROLES, BasePromptEncoder
from tunery.data.rows import Dropped, Kept, Row
from tunery.data.schema.columns import Cells, flags
from tunery.data.schema.messages import Message, RowDropped, RowError, fold
from tunery.data.schema.notices import note
from tunery.data.schema.shapes import ROLES, verdict

_MOST_STRAYS = 0.2


class RatedEncoder(BasePromptEncoder):
    """The label is about the last answer. Earlier ones are part of its prompt."""

    title = "rated responses"
    roles = {**PROMPT_ROLES, **{role: ROLES[role] for role in ("completion", "reasoning", "desirable")}}  # noqa: RUF012

    def missing(self, roles: Mapping[str, list[str]]) -> str | None:
        if roles.keys().isdisjoint(("messages", "completion")):
            return (
                f"Name them, as in {flags(prompt='COLUMN', completion='COLUMN', desirable='COLUMN')}. "
                "For pairs of a chosen and a rejected response, give --method dpo."
            )
        if "desirable" not in roles:
            return (
                f"Name the one that says true or false of each response, as in {flags(desirable='COLUMN')}."
            )
        return None

    def prompt(self, cells: Cells) -> Prompt:
        return self._read(cells)[0]

    def example(self, row: Row, fields: dict[str, Any], cells: Cells) -> Kept | Dropped:
        desirable = _label(cells)
        prompt, answer = self._read(cells)
        whole, asked = self.sequences.join(prompt, answer)
        if dropped := self.too_long(row, longest_side(whole)):
            return dropped
        if asked >= self.limit:
            return self.prompt_too_long(row)
        if not whole.weights.any():
            return row.dropped("the response is empty")
        tokens = cut(whole, self.limit)
        info = Rated(
            desirable=desirable,
            prompt_length=asked,
            reference=answer["content"] if desirable else None,
            columns=json_safe(row.fields | fields) if self.keep_columns else None,
        )
        return Kept(row.file, row.line, Example((tokens,), info), len(whole) - len(tokens))

    def _read(self, cells: Cells) -> tuple[Prompt, Message]:
        chat, column = self.messages(cells), cells.name("messages")
        unanswered = not chat or chat[-1].role != "assistant"
        if cells.get("messages") is None or (unanswered and cells.columns(["completion"])):
            side, column = read_side(cells, "completion"), cells.name("completion")
            # Some sets repeat the prompt in the completion.
            chat = side if side and side[0].role in ("system", "user") else chat + side
        elif cells.get("completion") is not None:
            note(f"'{cells.name('completion')}' is not used, as '{column}' ends with a response.")
        if not chat or chat[-1].role != "assistant":
            raise RowError(f"'{column}' must end with the response that is rated. Add it.")
        *messages, last = chat
        if not messages:
            raise RowError(f"the response has no prompt. Name its column, as in {flags(prompt='COLUMN')}.")
        if messages[-1].role == "assistant":
            raise RowError("the prompt ends with a response. Remove that message.")
        if last.weight == 0:
            raise RowDropped("the response is marked not to be trained")
        if last.weight not in (None, 1):
            note("the weight of the response is not used: all rows with one label count alike.")
        last = replace(last, reasoning=last.reasoning or cells.optional_text("reasoning"))
        if not (last.text.strip() or last.calls or last.reasoning):
            note(f"the response in '{column}' is empty, so only its end token is rated.")
        prompt, answer = self.asking(messages, last, cells)
        assert answer
        return prompt, answer


def _is_blank(mark: object) -> bool:
    return mark is None or fold(mark) in ("", "nan")  # a data frame's empty cell is NaN


def _label(cells: Cells) -> bool:
    mark, column = cells.get("desirable"), cells.name("desirable")
    if _is_blank(mark):
        raise RowDropped(f"'{column}' is empty, so the response is neither good nor bad")
    if (desirable := verdict(mark)) is None:
        raise RowError(
            f"'{column}' is {mark!r:.60}. Write true or false (or yes/no, 1/0, good/bad, up/down), "
            "or to train on all the responses, give --method sft."
        )
    return desirable


def are_verdicts(marks: Sequence[object]) -> bool:
    """A few other words are slips, to be reported with their lines. Another number makes them all classes."""
    filled = [mark for mark in marks if not _is_blank(mark)]
    strays = [fold(mark) for mark in filled if verdict(mark) is None]
    numbered = any(stray.strip("+-").replace(".", "").isdigit() for stray in strays)
    return bool(filled) and not numbered and len(strays) <= _MOST_STRAYS * len(filled)
