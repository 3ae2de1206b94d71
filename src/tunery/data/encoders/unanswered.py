"""Rows to examples that are only predicted. A row's own answer or label can neither reach nor spoil one."""

from collections.abc import Mapping
from typing import Any

from tunery.core.types import Example, Tokenizer
from tunery.data.chat.sequences import Prompt, cut
from tunery.data.encoders.labelled import LabelledEncoder
from tunery.data.encoders.prompts import PromptEncoder
from tunery.data.rows import Dropped, Kept, Row
from tunery.data.schema.columns import Cells
from tunery.data.schema.messages import Message
from tunery.settings.data import Source
from tunery.settings.tokenizing import Tokenizing


class UnansweredEncoder(PromptEncoder):
    sampled = False

    def __init__(
        self, tokenizer: Tokenizer, settings: Tokenizing, source: Source, start: int | None, bare: bool
    ) -> None:
        """With `bare`, a lone text in `prompt` is continued as it is, whatever template the model has."""
        super().__init__(tokenizer, settings, source, start)
        self.sequences.own_template, self._own = not bare, (*self._own, bare)

    def _read(self, cells: Cells) -> tuple[Prompt, str | list[Message], Message | None]:
        prompt, given, _ = super()._read(cells)
        return prompt, given, None


class UnlabelledEncoder(LabelledEncoder):
    def _label(self, fields: Mapping[str, Any], field: str) -> None:
        return None


class AnswerEncoder(PromptEncoder):
    """One answer with its prompt, as a reward model reads each side of a pair."""

    title = "prompts and responses"
    sampled = False

    def example(self, row: Row, fields: dict[str, Any], cells: Cells) -> Kept | Dropped:
        prompt, _, answer = self._read(cells)
        if answer is None:
            return row.dropped("there is no response to score (--columns.completion)")
        whole, asked = self.sequences.join_to_score(prompt, answer)
        if asked >= self.limit:
            return self.prompt_too_long(row)
        kept = Kept(row.file, row.line, Example((cut(whole, self.limit),)), max(len(whole) - self.limit, 0))
        return self.too_long(row, len(whole)) or kept
