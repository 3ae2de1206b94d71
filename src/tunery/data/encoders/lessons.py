"""Rows to examples for distillation: a row's answers if it has any, and else a prompt for the student."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tunery.core.types import Tokenizer
from tunery.data.encoders.prompts import PromptEncoder
from tunery.data.encoders.spreading import spread
from tunery.data.encoders.supervised import SupervisedEncoder
from tunery.data.rows import Detected, Malformed, Row
from tunery.data.schema.columns import Columns
from tunery.data.schema.keys import is_empty
from tunery.data.schema.messages import RowError
from tunery.data.schema.predicted import with_prediction
from tunery.data.schema.shapes import ROLES
from tunery.data.store.prepare import Chunk, Outcome, Outcomes
from tunery.settings.data import Source
from tunery.settings.tokenizing import Tokenizing

_ANSWERS = ("input_ids", "completion", "instances")


class _Prompts(PromptEncoder):
    sampled = False  # no reward reads the other columns, so the summary names them: one may be the answer

    def __init__(self, tokenizer: Tokenizer, settings: Tokenizing, source: Source) -> None:
        self._all_roles = Columns(ROLES, source.columns)
        own = {role: names for role, names in self._all_roles.given.items() if role in self.roles}
        narrower = own.keys() != self._all_roles.given.keys()
        super().__init__(tokenizer, settings, source.changed(columns=own) if narrower else source)

    def is_bare(self, row: Row | Malformed) -> bool:
        """Whether the row has a prompt that waits for its answer. Each encoder reports its own bad rows."""
        if not isinstance(row, Row) or self._all_roles.given.keys() & {"text", "input_ids"}:
            return False
        try:
            if (fields := self._fields(row)) is None:
                return False
            fields = with_prediction(fields, self._all_roles)
            cells, roles = self._cells(fields), self._all_roles.match(fields)
            answers = (fields[name] for role in _ANSWERS for name in roles.get(role, ()))
            if cells.get("messages") is None and not all(map(is_empty, answers)):
                return False
            messages = self.messages(cells)
        except RowError:
            return False
        return bool(messages) and messages[-1].role != "assistant"


class LessonEncoder:
    """Each row is read by its own kind, so a source may hold both. With `on_policy`, all are prompts."""

    only_roles = None

    def __init__(
        self, tokenizer: Tokenizer, settings: Tokenizing, source: Source, keep_columns: bool, on_policy: bool
    ) -> None:
        self._answers = SupervisedEncoder(tokenizer, settings, source, keep_columns)
        self._prompts, self._on_policy = _Prompts(tokenizer, settings, source), on_policy

    def fingerprint(self) -> str:
        return json.dumps([self._answers.fingerprint(), self._prompts.fingerprint(), self._on_policy])

    def receive(self, files: Sequence[str], folder: Path) -> None:
        """It takes no images."""

    def _is_prompt(self, row: Row | Malformed) -> bool:
        return self._on_policy or self._prompts.is_bare(row)

    def detect(self, rows: Sequence[Row]) -> Detected:
        answered = [row for row in rows if not self._is_prompt(row)]
        if len(answered) == len(rows):
            return self._answers.detect(rows)
        prompts = self._prompts.detect(rows)
        if not answered:
            return replace(
                prompts, shape=f"{prompts.shape}, for the student to complete", sampled=self._on_policy
            )
        found = self._answers.detect(answered)
        return replace(found, shape=f"{found.shape}; and bare prompts, for the student to complete")

    def stream(self, chunks: Iterator[Chunk], images: object = None) -> Outcomes:
        return spread(lambda _, rows: self._encode(rows), chunks, None, self._answers.source)

    def _encode(self, rows: Chunk) -> list[Outcome]:
        kinds = list(map(self._is_prompt, rows))
        made = {
            kind: iter(encoder.encode([row for row, its in zip(rows, kinds, strict=True) if its == kind]))
            for encoder, kind in ((self._answers, False), (self._prompts, True))
            if kind in kinds
        }
        return [next(made[kind]) for kind in kinds]
