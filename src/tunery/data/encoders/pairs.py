"""Rows to preference pairs: examples of two parts, the chosen answer and then the rejected one."""

import re
from collections.abc import Mapping
from dataclasses import replace
from os.path import commonprefix
from typing import Any

import numpy as np

from tunery.core.types import Answered, Example, Tokens
from tunery.data.chat.sequences import Prompt, cut, longest_side
from tunery.data.encoders.base import json_safe
from tunery.data.encoders.prompts import PROMPT_ROLES, BasePromptEncoder
from tunery.data.rows import Dropped, Kept, Row
from tunery.data.schema.chats import is_message, is_messages, read_messages
from tunery.data.schema.columns import Cells, flags
from tunery.data.schema.conversation import empty_prompt
from tunery.data.schema.images import refuse_without_chat
from tunery.data.schema.messages import ChatMessage, Message, RowDropped, RowError, as_text, fold, parsed
from tunery.data.schema.notices import note
from tunery.data.schema.shapes import ROLES

_SIDES = ("chosen", "rejected")


class PairEncoder(BasePromptEncoder):
    """The prompt is a column of its own, or what the two sides start with."""

    title = "preference pairs"
    roles = {  # noqa: RUF012
        "chosen": (
            *("chosen", "chosen_response", "response_chosen", "chosen_messages"),
            *("preferred", "preferred_output"),
        ),
        "rejected": (
            *("rejected", "rejected_response", "response_rejected", "rejected_messages"),
            *("dispreferred", "non_preferred_output"),
        ),
        **PROMPT_ROLES,
        "completion": ROLES["completion"],
    }

    def missing(self, roles: Mapping[str, list[str]]) -> str | None:
        if has_pair(roles, "rejected" in self._columns.given):
            return None
        return (
            f"Name the chosen and the rejected response, as in {flags(chosen='COLUMN', rejected='COLUMN')}."
        )

    def prompt(self, cells: Cells) -> Prompt:
        return self._read(cells)[0]

    def join(self, prompt: Prompt, answer: Message) -> tuple[Tokens, int]:
        return self.sequences.join(prompt, answer)

    def example(self, row: Row, fields: dict[str, Any], cells: Cells) -> Kept | Dropped:
        prompt, answers = self._read(cells)
        (chosen, asked), (rejected, _) = (self.join(prompt, answer) for answer in answers)
        if np.array_equal(chosen.ids, rejected.ids):
            return row.dropped("the chosen and the rejected response are the same")
        if dropped := self.too_long(row, max(longest_side(chosen), longest_side(rejected))):
            return dropped
        parts = cut(chosen, self.limit), cut(rejected, self.limit)
        if np.array_equal(parts[0].ids, parts[1].ids):
            return row.dropped(f"the responses differ only past max_length ({self.limit})")
        columns = json_safe(row.fields | fields) if self.keep_columns else None
        example = Example(
            parts, Answered(prompt_length=asked, reference=answers[0]["content"], columns=columns)
        )
        return Kept(row.file, row.line, example, len(chosen) + len(rejected) - example.tokens)

    def _read(self, cells: Cells) -> tuple[Prompt, list[Message]]:
        sides = self._sides(cells)
        if sides[0][:-1] != sides[1][:-1] or any(not side or side[-1].role != "assistant" for side in sides):
            raise RowError(
                f"'{cells.name(_better(cells))}' and '{cells.name('rejected')}' must each end with an "
                "assistant message, and differ only in that one. End them at the first response "
                "that differs."
            )
        shared, answers = sides[0][:-1], [side[-1] for side in sides]
        _check_answers(answers, cells)
        # Many sets repeat the prompt in both sides, and keep a column for it too.
        whole = (shared and shared[0].role in ("system", "user")) or _better(cells) == "messages"
        messages = shared if whole else self.messages(cells) + shared
        if not whole and (found := self._split(answers)):
            messages, answers = found
        if messages:
            if messages[-1].role == "assistant":
                raise RowError("the prompt ends with a response. Remove that message.")
            asked = [self.asking(messages, answer, cells) for answer in answers]
        elif all(isinstance(cells.get(side), str) and not is_messages(cells.get(side)) for side in _SIDES):
            refuse_without_chat(cells)
            if cells.columns(["prompt"]):
                empty_prompt(cells)
            # The prompt ends before a blank, where tokens end too.
            common = commonprefix([answer.text for answer in answers])  # noqa: RUF071
            start = re.sub(r"\A\S*\s*", "", common[::-1])[::-1]
            asked = [self.continuing(start, replace(a, text=a.text[len(start) :])) for a in answers]
        else:
            raise RowError(f"the responses have no prompt. Name its column, as in {flags(prompt='COLUMN')}.")
        return asked[0][0], [answer for _, answer in asked if answer]

    def _sides(self, cells: Cells) -> list[list[ChatMessage]]:
        better = _better(cells)
        chosen, rejected = (read_side(cells, role) for role in (better, "rejected"))
        if better == "messages" and rejected[0].role == "assistant":
            # It stands in for all that follows the last question.
            asked = max((i + 1 for i, said in enumerate(chosen) if said.role == "user"), default=0)
            rejected = chosen[: -1 if len(rejected) == 1 else asked] + rejected
        # A prompt is never trained, so its flags are no difference.
        return [[replace(said, weight=None) for said in side[:-1]] + side[-1:] for side in (chosen, rejected)]

    def _split(self, answers: list[ChatMessage]) -> tuple[list[ChatMessage], list[ChatMessage]] | None:
        """The prompt and the answers, if each side is a whole chat that the template has rendered."""
        first, second = (self.chat.split(answer.text) for answer in answers)
        if not (first and second):
            return None
        if first[0] != second[0]:
            raise RowError("the two rendered chats differ before their last response. Give them one prompt.")
        return [ChatMessage("user", first[0])], [ChatMessage("assistant", s[1]) for s in (first, second)]


class ScoredPairEncoder(PairEncoder):
    """Pairs for a reward model, which may be an encoder."""

    def join(self, prompt: Prompt, answer: Message) -> tuple[Tokens, int]:
        return self.sequences.join_to_score(prompt, answer)


def has_pair(roles: Mapping[str, list[str]], named: bool = False) -> bool:
    """ms-swift has only a rejected answer, beside a row that is whole without it."""
    if "chosen" in roles or "rejected" not in roles:
        return "rejected" in roles
    # A bare `rejected` may as well be a moderator's flag.
    sure = named or fold(roles["rejected"][0]) != "rejected"
    return sure and not roles.keys().isdisjoint(("messages", "completion"))


def _better(cells: Cells) -> str:
    """The role that holds the chosen answer."""
    return next((role for role in ("chosen", "completion", "messages") if cells.columns([role])), "chosen")


def read_side(cells: Cells, role: str) -> list[ChatMessage]:
    column = cells.name(role)
    value = cells.need(role, column)
    # As in supervised rows, JSON text after a plain prompt is what the model should write.
    listed = cells.get("messages") is not None or is_messages(cells.get("prompt"))
    if isinstance(value, Mapping) or (listed and isinstance(value, str) and is_message(parsed(value))):
        value = [parsed(value)]
    return (
        read_messages(value, column)
        if is_messages(value)
        else [ChatMessage("assistant", as_text(value, column))]
    )


def _check_answers(answers: list[ChatMessage], cells: Cells) -> None:
    if answers[0].weight == 0:
        raise RowDropped("the chosen response is marked not to be trained")
    for role, answer in zip((_better(cells), "rejected"), answers, strict=True):
        if answer.weight not in (None, 1):
            note(f"the weight of the response in '{cells.name(role)}' is not used: all pairs count alike.")
        if not (answer.text.strip() or answer.calls or answer.reasoning):
            note(f"the response in '{cells.name(role)}' is empty, so only its end token is compared.")
