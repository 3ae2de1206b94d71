"""Rows to examples for a classifier: a text or a pair, tokenized as a pipeline would, with its label."""

import copy
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunery.core.errors import DataError
from tunery.core.types import Example, Label, Labelled, Tokenizer, Tokens
from tunery.data.chat.codec import Codec
from tunery.data.encoders.base import RowEncoder, encodable, json_safe
from tunery.data.images.processor import find_processor
from tunery.data.rows import Detected, Dropped, Kept, Row
from tunery.data.schema.columns import Cells, Columns, assignment, flags, listing, names_in
from tunery.data.schema.formatting import Format, left_out
from tunery.data.schema.images import refuse_images
from tunery.data.schema.labels import Task, read_label
from tunery.data.schema.messages import RowError, as_text
from tunery.data.schema.notices import note
from tunery.data.schema.predicted import PREDICTION
from tunery.settings.data import Source
from tunery.settings.tokenizing import Tokenizing

LABEL_COLUMNS = ("label", "labels", "gold_label", "category", "class", "intent", "sentiment", "quality")
"""A column of one of these names marks the data as a classifier's."""
ROLES = {
    "text": (
        *("text", "sentence1", "premise", "#1 string", "question1", "text1", "text_a", "question"),
        *("sentence", "review", "comment_text", "content", "document"),
    ),
    "text_pair": (
        *("text_pair", "sentence2", "hypothesis", "#2 string", "question2", "text2", "text_b"),
        *("sentence", "passage"),
    ),
    "label": (
        *LABEL_COLUMNS,
        "is_duplicate",
        "target",
        "topic",
        "tags",
        "score",
        "rating",
        "stars",
        PREDICTION,
    ),
}
_LONGEST_LABEL = 40


def guess_label(rows: Sequence[Mapping[str, Any]], names: Sequence[str]) -> str | None:
    """The one of these columns whose cells are short and repeat, if there is just one."""
    cells = {name: [str(row.get(name)) for row in rows] for name in names}
    found = [
        name
        for name, values in cells.items()
        if max(map(len, values)) <= _LONGEST_LABEL and len(set(values)) <= len(values) / 2
    ]
    return found[0] if len(found) == 1 else None


@dataclass(frozen=True)
class Expected:
    """What the model and the run ask of each row."""

    task: Task | None
    """If it is known already, a label that does not suit it spoils its row."""
    class_names: Mapping[str, Sequence[str]]
    """For columns that number their labels, the names."""
    evaluation: bool
    keep_columns: bool
    token_types: bool
    reads_last_token: bool
    lines: bool
    """Whether the rows are a text file's lines, whose line breaks are no part of the text."""


_Read = tuple[list[str], Label | None]


class LabelledEncoder(RowEncoder[_Read]):
    def __init__(
        self, tokenizer: Tokenizer, settings: Tokenizing, source: Source, expected: Expected
    ) -> None:
        self._vision = find_processor(tokenizer) is not None
        own = expected, self._vision, tokenizer.truncation_side, tokenizer.model_input_names
        super().__init__(Codec(tokenizer), settings, source, *own)
        self._tokenizer, self._expected, self._format = tokenizer, expected, Format(source)
        self.parallel = not (expected.lines and self._format)
        self._columns = Columns(ROLES, source.columns)
        self.only_roles = None if expected.keep_columns else ROLES
        self._roles: dict[str, list[str]] = {}
        self._lock = threading.Lock()  # a call changes the tokenizer's truncation

    def detect(self, rows: Sequence[Row]) -> Detected:
        self._tokenizer = copy.deepcopy(self._tokenizer)  # or its truncation would be saved with the model
        tables = self._format.tables(rows)
        if not tables:
            return Detected("rows from `format`")
        names = names_in(tables)
        roles = self._roles = dict(self._columns.match(names))
        if "text" in self._columns.given and "text_pair" not in self._columns.given:
            roles.pop("text_pair", None)  # or nothing could say that there is just one text
        free = [name for name in names if not any(name in taken for taken in roles.values())]
        # A narrow table, such as one without a header, shows its roles by what it holds.
        if len(names) <= 3:
            unnamed = "label" not in roles and "label" not in self._columns.given and len(names) > 1
            if unnamed and (label := guess_label(tables, free)):
                roles["label"] = [free.pop(free.index(label))]
            texts = [name for name in free if not all(str(row.get(name)).isdigit() for row in tables)]
            if "text" not in roles and "text_pair" not in roles and len(texts) <= 2:
                roles |= {role: [name] for role, name in zip(("text", "text_pair"), texts, strict=False)}
        needed = {"text", "label", *self._columns.given} - ({"label"} if self._expected.evaluation else set())
        if needed - roles.keys():
            absent = self._columns.absent(names)
            problem = f"there is no column '{absent[0]}'" if absent else "cannot tell the text and the label"
            raise DataError(
                f"{rows[0].file}: {problem}. The columns are {listing(names)}. Name them, "
                f"as in {flags(text=names[0], label=names[-1])}, and a second text with --columns.text_pair."
            )
        used = assignment({role: roles[role] for role in ROLES if role in roles})
        pairs = "text_pair" in roles
        what = f"{'' if 'label' in roles else 'un'}labelled {'pairs' if pairs else 'texts'}"
        return Detected(f"{what} ({used})", text_pairs=pairs)

    def examples(self, read: list[tuple[Row, _Read]]) -> Iterator[Kept | Dropped]:
        encoded = self._tokenize([texts for _, (texts, _) in read])
        return (self._fit(row, *found, *ids) for (row, found), ids in zip(read, encoded, strict=True))

    def read(self, row: Row) -> _Read | Dropped:
        given = {"text": row.fields["text"].removesuffix("\n")} if self._expected.lines else row.fields
        if (fields := self._format(given)) is None:
            return left_out(row)
        if isinstance(fields, str) or not self._roles:
            raise RowError("`format` must return a row with a text and a label, such as {text, label}.")
        if self._vision:
            refuse_images(fields)
        cells = Cells(dict.fromkeys(n for names in self._roles.values() for n in names) | fields, self._roles)
        texts = [
            encodable(as_text(cells.need(role, cells.name(role)), cells.name(role)))
            for role in ("text", "text_pair")
            if role in self._roles
        ]
        label = self._label(fields, cells.name("label"))
        if not "".join(texts).strip():
            return row.dropped("the text is empty")
        for role, text in zip(("text", "text_pair"), texts, strict=False):
            if not text.strip():
                note(f"'{cells.name(role)}' is empty. Check the data, or name another with --columns.{role}.")
        if label is None and not self._expected.evaluation:
            return row.dropped("the label is missing or empty")
        return self.codec.shorten_together(texts, self.limit), label

    def _label(self, fields: Mapping[str, Any], field: str) -> Label | None:
        columns, task = self._roles.get("label", []), self._expected.task
        value = fields.get(columns[0]) if len(columns) == 1 else {name: fields.get(name) for name in columns}
        names = self._expected.class_names.get(field, ())

        def named(item: Any) -> Any:
            return names[item] if type(item) is int and 0 <= item < len(names) else item

        label = read_label(list(map(named, value)) if isinstance(value, list) else named(value), field)
        # GLUE and `datasets` hide a test set's labels behind -1.
        if label == "-1" and (names or (task and task.kind != "regression" and label not in task.places)):
            return None
        if task and label is not None:
            task.target(label)
        return label

    def _tokenize(self, texts: list[list[str]], **options: Any) -> list[tuple[list[int], list[int] | None]]:
        if not texts:
            return []
        options |= {"add_special_tokens": self.settings.add_special_tokens, "return_attention_mask": False}
        with self._lock:
            encoded = self._tokenizer(*map(list, zip(*texts, strict=True)), verbose=False, **options)
        types = self._expected.token_types and len(texts[0]) > 1 and encoded.get("token_type_ids")
        return list(zip(encoded["input_ids"], types or [None] * len(texts), strict=True))

    def _fit(
        self, row: Row, texts: list[str], label: Label | None, ids: list[int], types: list[int] | None
    ) -> Kept | Dropped:
        cut = max(0, len(ids) - self.limit)
        if dropped := self.too_long(row, len(ids)):
            return dropped
        if cut:  # the tokenizer shortens the longer text of a pair, and keeps its own tokens
            ((ids, types),) = self._tokenize([texts], truncation=True, max_length=self.limit)
        # `transformers` reads the last token that is not the pad token, which may be the end token too.
        while self._expected.reads_last_token and ids[-1:] == [self._tokenizer.pad_token_id]:
            ids = ids[:-1]
        if not 0 < len(ids) <= self.limit:
            return row.dropped(f"no text is left within max_length ({self.limit})")
        info = Labelled(label=label, columns=json_safe(row.fields) if self._expected.keep_columns else None)
        kinds = None if types is None else np.array(types[: len(ids)], np.int32)
        part = Tokens(np.array(ids, np.int32), np.zeros(len(ids), np.float32), types=kinds)
        return Kept(row.file, row.line, Example((part,), info), cut)
