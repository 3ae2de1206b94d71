"""From a row of any known shape to a conversation, a text or pre-tokenized ids. No tokenizer is involved."""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from tunery.core.errors import DataError
from tunery.data.rows import Row
from tunery.data.schema import images
from tunery.data.schema.chats import is_messages, read_messages
from tunery.data.schema.columns import Cells, Columns, assignment, flags, listing, names_in
from tunery.data.schema.conversation import (
    Conversation,
    conversation,
    note_unused,
    question,
    read_history,
    read_prompt,
)
from tunery.data.schema.formatting import Format
from tunery.data.schema.keys import Keys, is_empty, refuse_media, truth
from tunery.data.schema.layouts import usual_columns
from tunery.data.schema.messages import (
    REASONING_FIELDS,
    ChatMessage,
    RowDropped,
    RowError,
    as_json,
    as_text,
    fold,
    wrong_type,
)
from tunery.data.schema.notices import note
from tunery.data.schema.predicted import PREDICTION, with_prediction, with_predictions
from tunery.settings.data import Reading

ROLES = {
    "input_ids": ("input_ids",),
    "messages": ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "turns"),
    "prompt": (
        *("prompt", "instruction", "question", "query", "problem"),
        *("user", "human", "input", "inputs", "input_text", "src", "q"),
    ),
    "completion": (
        *("completion", "output", "response", "solution", "answer", "assistant"),
        *("reply", "target", "targets", "outputs", "output_text", "target_text", "tgt", "a"),
        PREDICTION,
    ),
    "input": ("input", "context"),
    "instances": ("instances",),
    "history": ("history",),
    "reasoning": REASONING_FIELDS,
    "system": ("system", "system_prompt", "system_instruction", "systeminstruction"),
    "tools": ("tools", "functions"),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "images": images.COLUMNS,
    "desirable": ("desirable", "kto_tag", "thumbs_up", "thumbs", "label"),
    "text": ("text", "content", "document"),
    "labels": ("labels",),
    "mask": ("completion_mask", "assistant_masks", "loss_mask", "mask"),
    "attention_mask": ("attention_mask",),
}
_CHAT = ("system", "tools", "chat_template_kwargs", "images", "desirable")
# Each shape's required and optional roles. The first that fits wins.
_SHAPES = {
    "input_ids": (("input_ids",), ("labels", "mask", "attention_mask")),
    "messages": (("messages",), _CHAT),
    "pair": (("prompt", "completion"), ("input", "history", "reasoning", *_CHAT)),
    "instances": (("prompt", "instances"), _CHAT),
    "text": (("text",), ()),
}
# Beside a text column, these say that the text alone is probably not what the user came to train on.
_TARGETS = {"label", "labels", "category", "class", "intent", "sentiment", "summary", *ROLES["completion"]}
_THUMBS = dict.fromkeys(("up", "thumbs_up", "desirable", "👍"), True)
_THUMBS |= dict.fromkeys(("down", "thumbs_down", "undesirable", "👎", "-1"), False)
_THUMBS |= dict.fromkeys(("thumbs up", "thumbs-up", "good", "like", "y", "t", "+1"), True)
_THUMBS |= dict.fromkeys(("thumbs down", "thumbs-down", "bad", "dislike", "n", "f", "-1.0"), False)
EVERY_COLUMN = "**"


@dataclass(frozen=True)
class Pretokenized:
    ids: list[int]
    weights: list[float]


Sample = Conversation | Pretokenized | str


@dataclass(frozen=True)
class _Shape:
    kind: str
    required: tuple[tuple[str, str], ...]
    """Each required role, and its column."""


def verdict(value: object) -> bool | None:
    """Whether a cell marks its row's answer as good or as bad. None if it does neither."""
    return _THUMBS.get(fold(value), truth(value)) if isinstance(value, str | int | float) else None


class Shapes:
    """Reads one source's rows. `detect` settles one shape, so that a broken row cannot pass for another."""

    def __init__(self, reading: Reading, passed_on: Collection[str] = ()) -> None:
        """The columns that are `passed_on` to a user's loss are not unused."""
        self._passed_on = set(passed_on)
        self.format = Format(reading)
        self._columns = Columns(ROLES, reading.columns)
        self._system = reading.system
        self._shape: _Shape | None = None
        self._announced: set[str] = set()
        self._rated = True
        """Whether `desirable` holds verdicts. A column `label` may hold topics or classes instead."""

    def detect(self, rows: Sequence[Row]) -> str:
        """Choose the shape that most of `rows` have, and describe it."""
        formatted = self.format.sample(rows)
        tables = [fields for fields in formatted if isinstance(fields, dict)]
        tables = usual_tables(tables, self._columns.given.values())
        tables = with_predictions(tables, self._columns)
        via = " from `format`" if self.format else ""
        if not tables:
            return ("text" if any(formatted) else "rows") + via
        names = names_in(tables)
        filled = [[name for name in fields if fields[name] is not None] for fields in tables]
        votes = Counter(shape for row in filled if (shape := self._choose(row)))
        self._shape = votes.most_common(1)[0][0] if votes else self._choose(names)
        if self._shape is None or self._columns.absent(names):
            raise DataError(f"{rows[0].file}: {self._no_shape(names)}")
        self._announced = set(names)
        marks = (Cells(fields, self._columns.match(fields)).get("desirable") for fields in tables)
        self._rated = all(is_empty(mark) or verdict(mark) is not None for mark in marks)
        return self._describe(self._shape, names) + via

    def read(self, fields: dict[str, Any]) -> list[Sample] | None:
        """What a row holds (several samples only with `instances`), or None if `format` drops it."""
        row = self.format(fields)
        if not isinstance(row, dict):
            return None if row is None else [row]
        row = with_prediction(usual_columns(row, self._columns.given.values()), self._columns)
        if (shape := self._shape_of(row)) is None:
            raise RowError(self._no_shape(list(row)))
        cells = self._cells(row, shape)
        values = [cells.need(role, column) for role, column in shape.required]
        required, optional = _SHAPES[shape.kind]
        if len(row) > len(required) and EVERY_COLUMN not in self._passed_on:
            note_unused(row, cells.columns(required + optional) | self._passed_on, self._announced)
        if shape.kind in ("text", "input_ids"):
            images.refuse_without_chat(cells)
        if shape.kind == "text":
            return [as_text(values[0], cells.name("text"))]
        if shape.kind == "input_ids":
            return [_pretokenized(cells)]
        refuse_media(row, but=cells.columns(["images"]))
        self._drop_if_bad(cells)
        if shape.kind == "messages":
            return [conversation(read_messages(values[0], cells.name("messages")), cells, self._system)]
        if shape.kind == "instances":
            return [conversation(messages, cells, self._system) for messages in _instances(cells)]
        named = self._columns.spelled | {fold(cells.name(role)) for role in ("prompt", "completion")}
        bare = {"prompt", "completion"} <= named and not (
            is_messages(values[0]) or _answers_are_listed(cells)
        )
        return [conversation(_pair(cells), cells, self._system, bare and not cells.get("reasoning"))]

    def _drop_if_bad(self, cells: Cells) -> None:
        mark, name = cells.get("desirable"), cells.name("desirable")
        if verdict(mark) is False and (self._rated or fold(mark) == "false"):
            raise RowDropped(
                f"'{name}' marks the response as bad, so it is not trained on "
                "(if the column means something else, remove it with `format`)"
            )
        if self._rated and not is_empty(mark) and verdict(mark) is None:
            note(f"'{name}' is neither true nor false, so the response is trained.")

    def _shape_of(self, row: dict[str, Any]) -> _Shape | None:
        """The source's shape, unless `format` gave this row another. No broken chat passes for a text."""
        own = self._choose([name for name in row if row[name] is not None]) if self.format else None
        return own if own and own.kind != "text" else self._shape or self._choose(list(row))

    def _cells(self, row: dict[str, Any], shape: _Shape) -> Cells:
        """The row's roles. The required ones stay with the columns that `detect` announced."""
        roles = dict(self._columns.match(row))
        for role, column in shape.required:
            if role not in self._columns.given:
                roles[role] = [name for name in row if fold(name) == fold(column)][:1]
        return Cells(row, roles)

    def _choose(self, names: list[str]) -> _Shape | None:
        roles, given = self._columns.match(names), set(self._columns.given)
        for kind, (required, optional) in _SHAPES.items():
            if all(role in roles for role in required) and given <= {*required, *optional}:
                if kind == "text" and not given and any(fold(name) in _TARGETS for name in names):
                    return None
                return _Shape(kind, tuple((role, " + ".join(map(str, roles[role]))) for role in required))
        return _Shape("text", (("text", names[0]),)) if len(names) == 1 and not roles and not given else None

    def _describe(self, shape: _Shape, names: list[str]) -> str:
        roles = self._columns.match(names) | {
            role: [column] for role, column in shape.required if role not in self._columns.given
        }
        required, optional = _SHAPES[shape.kind]
        used = {role: roles[role] for role in (*required, *optional) if role in roles}
        if not self._rated:
            used.pop("desirable", None)
        first = fold(shape.required[0][1])
        pair = {"instruction": "Alpaca", "question": "question/answer"}.get(first, "prompt/completion")
        title = {
            "messages": "ShareGPT conversations" if first == "conversations" else "chat messages",
            "pair": pair,
            "instances": "Alpaca with instances",
            "input_ids": "pre-tokenized ids",
            "text": "text",
        }[shape.kind]
        taken = {fold(name) for columns in used.values() for name in columns}
        unused = [n for n in names if fold(n) not in taken and self._passed_on.isdisjoint((n, EVERY_COLUMN))]
        return f"{title} ({assignment(used)}" + (f"; not used: {listing(unused)})" if unused else ")")

    def _no_shape(self, names: list[str]) -> str:
        has = f"The columns{' that `format` returns' if self.format else ''} are {listing(names) or 'none'}."
        if absent := self._columns.absent(names):
            return f"`columns` names {listing(absent)}, which is not there. {has} Name one of those."
        if {"chosen", "rejected"} <= {fold(name) for name in names}:
            return (
                f"these rows are preference pairs. {has} Give --method dpo, or name the --columns.completion."
            )
        roles = self._columns.match(names)
        prompt = (roles.get("prompt") or roles.get("text") or [""])[0]
        completion = (roles.get("completion") or [""])[0]
        others = iter([name for name in names if name not in (prompt, completion)])
        prompt = prompt or next(others, "COLUMN")
        pair = flags(prompt=prompt, completion=completion or next(others, "COLUMN"))
        return (
            f"cannot tell what to train on. {has} Name the prompt and the response, as in {pair}; "
            f"or give {flags(text=prompt)} to train on one column alone; or give a `format` function."
        )


def usual_tables(tables: list[dict[str, Any]], named: Collection[Collection[str]]) -> list[dict[str, Any]]:
    """`usual_columns` of each row. One that is broken stays as it is, and is reported when it is encoded."""
    found = list(tables)
    for i, fields in enumerate(tables):
        with suppress(RowError):
            found[i] = usual_columns(fields, named)
    return found


def _answers_are_listed(cells: Cells) -> bool:
    """After a plain prompt, JSON text is what the model should write, even if it looks like a chat."""
    value = cells.get("completion")
    return is_messages(value) and (not isinstance(value, str) or is_messages(cells.get("prompt")))


def _pair(cells: Cells) -> list[ChatMessage]:
    # Answers inside the prompt are context: only the completion is trained.
    prompt = [replace(said, weight=0.0) if said.role == "assistant" else said for said in read_prompt(cells)]
    value, name = cells.get("completion"), cells.name("completion")
    while name == PREDICTION and prompt and prompt[-1].role == "assistant":
        prompt.pop()  # the prediction stands in for the chat's own answer
    if _answers_are_listed(cells):
        completion = read_messages(value, name)
    else:
        completion = [ChatMessage("assistant", as_text(value, name))]
    completion[-1].reasoning = completion[-1].reasoning or cells.optional_text("reasoning")
    return read_history(cells) + prompt + completion


def _instances(cells: Cells) -> list[list[ChatMessage]]:
    instruction, name = as_text(cells.get("prompt"), cells.name("prompt")), cells.name("instances")
    chats = []
    for i, value in enumerate(as_json(cells.get("instances"), name, list, "a list")):
        item = Keys(value, f"{name}[{i}]")
        answer = ChatMessage("assistant", item.need("output"), weight=item.weight())
        chats.append([question(instruction, item.text("input")), answer])
        item.close("an instance")
    return chats


def _pretokenized(cells: Cells) -> Pretokenized:
    def numbers(role: str, kinds: tuple[type, ...], default: list[Any] | None = None) -> list[Any]:
        if default is not None and cells.get(role) is None:
            return default
        values = as_json(cells.get(role), cells.name(role), list, "a list of numbers")
        if not all(type(value) in kinds for value in values):
            raise wrong_type(
                values, cells.name(role), f"a list of {'' if float in kinds else 'whole '}numbers"
            )
        if default is not None and len(values) != len(default):
            raise RowError(
                f"'{cells.name(role)}' has {len(values)} items for {len(default)} ids. Give one each."
            )
        return values

    ids = numbers("input_ids", (int,))
    labels = numbers("labels", (int,), ids)
    mask = numbers("mask", (int, bool, float), [1] * len(ids))
    real = [i for i, attend in enumerate(numbers("attention_mask", (int, bool), [1] * len(ids))) if attend]
    if any(labels[i] not in (ids[i], -100) for i in real):
        raise RowError(
            f"'{cells.name('labels')}' must repeat the ids, unshifted, with -100 where not trained."
        )
    if not all(0 <= weight < 1e30 for weight in mask):
        raise wrong_type(mask, cells.name("mask"), "a list of numbers that are 0 or more")
    return Pretokenized([ids[i] for i in real], [float(mask[i]) * (labels[i] != -100) for i in real])
