"""Rows to prompts for the model to answer, each with the columns that rewards read."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar

from tunery.core.errors import DataError
from tunery.core.types import Example, Prompted, Tokenizer
from tunery.data.chat.codec import target_language
from tunery.data.chat.markup import MarkupChat
from tunery.data.chat.sequences import Prompt, Sequences, cut, flat_text, longest_side
from tunery.data.encoders.base import RowEncoder, all_trained, encodable, json_safe, without_template
from tunery.data.rows import Detected, Dropped, Kept, Row
from tunery.data.schema.chats import is_message, is_messages, read_messages
from tunery.data.schema.columns import Cells, Columns, Roles, assignment, flags, listing, names_in
from tunery.data.schema.conversation import conversation, note_unused, read_history, read_prompt
from tunery.data.schema.formatting import Format, left_out
from tunery.data.schema.images import OPENING, refuse_without_chat
from tunery.data.schema.keys import is_empty, refuse_media
from tunery.data.schema.layouts import usual_columns
from tunery.data.schema.messages import ChatMessage, Message, RowError, as_text, for_template, parsed
from tunery.data.schema.notices import note
from tunery.data.schema.shapes import ROLES
from tunery.settings.data import Source
from tunery.settings.tokenizing import Tokenizing

_ROLES = ("messages", "prompt", "input", "history", "system", "tools", "chat_template_kwargs", "images")
PROMPT_ROLES = {role: ROLES[role] for role in _ROLES}


class BasePromptEncoder(RowEncoder[Kept]):
    """For rows that hold a prompt. A subclass says what else they hold."""

    roles: ClassVar[Roles]
    title: ClassVar[str]
    sampled: ClassVar[bool] = False
    """Whether the answers come from the model. Rewards then get every column, so none is unused."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        settings: Tokenizing,
        source: Source,
        start: int | None = None,
        keep_columns: bool = False,
    ) -> None:
        language = start is not None and target_language(tokenizer)
        self.chat = chat = MarkupChat(tokenizer, settings.template_args, settings.date)
        super().__init__(chat.codec, settings, source, chat.templates, start, keep_columns, language)
        self.sequences = Sequences(chat, settings, start, self.limit)
        self._columns = Columns(self.roles, source.columns)
        self._format, self.keep_columns = Format(source), keep_columns
        self.only_roles = None if keep_columns or self.sampled else self.roles
        self._announced: set[str] = set()

    def missing(self, roles: Mapping[str, list[str]]) -> str | None:
        """What to do if rows with these roles cannot be read."""
        raise NotImplementedError

    def prompt(self, cells: Cells) -> Prompt:
        raise NotImplementedError

    def example(self, row: Row, fields: dict[str, Any], cells: Cells) -> Kept | Dropped:
        """`fields` are the row's after `format`. It may raise `RowError`."""
        raise NotImplementedError

    def detect(self, rows: Sequence[Row]) -> Detected:
        return replace(self._detect(rows), sampled=self.sampled)

    def _detect(self, rows: Sequence[Row]) -> Detected:
        tables, plain = [], []
        for row in rows:
            with suppress(RowError):  # `encode` reports it, with its line
                if (fields := self._fields(row)) is not None:
                    tables.append(fields)
                    plain.append(isinstance(self.prompt(self._cells(fields)), str))
        if not tables:
            return Detected(self.title)
        names = names_in(tables)
        roles, has = self._columns.match(names), f"The columns are {listing(names)}."
        if absent := self._columns.absent(names):
            problem = f"`columns` names '{absent[0]}', which is not there"
            raise DataError(f"{rows[0].file}: {problem}. {has} Name one of those.")
        if remedy := self.missing(roles):
            raise DataError(f"{rows[0].file}: cannot find the {self.title}. {has} {remedy}")
        if "chosen" in roles:  # only without it is the row's own answer the chosen one
            roles = {role: columns for role, columns in roles.items() if role != "completion"}
        self._announced = set(names)
        unused = [name for name in names if not any(name in taken for taken in roles.values())]
        rest = f"; not used: {listing(unused)}" if unused and not self.sampled else ""
        shape = f"{self.title} ({assignment(roles)}{rest})"
        if self.sequences.start is not None or not self.chat.templates:
            return Detected(shape)
        if self.sequences.own_template:
            return Detected(f"{shape}, {'as plain text' if all(plain) else 'in the chat template'}")
        return without_template(shape, all(plain), self.chat)

    def read(self, row: Row) -> Kept | Dropped:
        if (fields := self._fields(row)) is None:
            return left_out(row)
        encodable(json.dumps(fields, ensure_ascii=False, default=str, skipkeys=True))
        cells = self._cells(fields)
        refuse_media(fields, but=cells.columns(["images"]))
        if not self.sampled:
            note_unused(fields, cells.columns(self.roles), self._announced)
        return self.example(row, fields, cells)

    def examples(self, read: list[tuple[Row, Kept]]) -> Iterator[Kept]:
        return (kept for _, kept in read)

    def _fields(self, row: Row) -> dict[str, Any] | None:
        fields = self._format(row.fields)
        if isinstance(fields, dict):
            return usual_columns(fields, self._columns.given.values())
        return None if fields is None else {"text": fields}

    def _cells(self, fields: dict[str, Any]) -> Cells:
        return Cells(fields, self._columns.match(fields))

    def messages(self, cells: Cells) -> list[ChatMessage]:
        """The chat in the row's `messages` or `prompt`; empty if it has neither."""
        if (value := cells.get("messages")) is not None:
            return read_messages(value, cells.name("messages"))
        if cells.get("prompt") is None:
            return []
        if not is_empty(history := cells.get("history")) and not isinstance(parsed(history), list | tuple):
            note(f"'{cells.name('history')}' is no list of earlier turns, so it is not part of the prompt.")
            return read_prompt(cells)
        return read_history(cells) + read_prompt(cells)

    def asking(
        self, messages: list[ChatMessage], answer: ChatMessage | None, cells: Cells
    ) -> tuple[Prompt, Message | None]:
        """As in supervised training, a model without a template continues a bare `prompt` as it is."""
        chat = conversation([*messages, answer] if answer else messages, cells, self.source.system)
        named = "prompt" in self._columns.spelled or cells.name("prompt").strip().casefold() == "prompt"
        bare = named and cells.get("prompt") is not None and not is_messages(cells.get("prompt"))
        alone = len(chat.messages) == 1 + bool(answer)
        bare = bare and OPENING not in chat.messages[0]["content"]
        if bare and alone and not chat.tools and not self.sequences.own_template:
            return self.continuing(messages[0].text, answer)
        if self.sequences.start is None:
            chat = self.chat.unwrap(chat)
        return (replace(chat, messages=chat.messages[:-1]), chat.messages[-1]) if answer else (chat, None)

    def continuing(self, text: str, answer: ChatMessage | None) -> tuple[Prompt, Message | None]:
        if answer is None:
            return text, None
        return text, for_template([replace(answer, text=self.chat.once_ended(answer.text))])[0]


class PromptEncoder(BasePromptEncoder):
    """A row's own answer, if it has one, follows the prompt. It is for evaluation and is never trained on."""

    title = "prompts"
    sampled = True
    roles = {**PROMPT_ROLES, "completion": ROLES["completion"], "text": ROLES["text"]}  # noqa: RUF012

    def missing(self, roles: Mapping[str, list[str]]) -> str | None:
        if roles.keys() & {"messages", "prompt", "text"}:
            return None
        return f"Name their column, as in {flags(prompt='COLUMN')}, or give a `format` function."

    def prompt(self, cells: Cells) -> Prompt:
        return self._read(cells)[0]

    def example(self, row: Row, fields: dict[str, Any], cells: Cells) -> Kept | Dropped:
        prompt, given, answer = self._read(cells)
        if self._is_empty(prompt, None if cells.get("images") else given):
            return row.dropped("the prompt is empty")
        if answer and fields.get("label") is False:
            note("'label' marks the row's response as bad, so it is not used as a reference.")
            answer = None
        whole, asked = self.sequences.join(prompt, answer)
        if dropped := self.too_long(row, longest_side(replace(whole, ids=whole.ids[:asked]))):
            return dropped
        if asked >= self.limit:
            return self.prompt_too_long(row)
        tokens = cut(whole, self.limit)
        if self.settings.train_on == "all":
            tokens = replace(tokens, weights=all_trained(self.codec, tokens.ids))
        info = Prompted(
            prompt_length=asked,
            line=row.line,
            continued=isinstance(prompt, str) and self.sequences.start is None,
            columns=json_safe(row.fields | fields),
            given=json_safe({"given": given}).get("given"),
            reference=answer["content"] if answer else None,
            opening=self._opening(prompt),
        )
        return Kept(row.file, row.line, Example((tokens,), info), len(whole) - len(tokens))

    def _is_empty(self, prompt: Prompt, given: object) -> bool:
        return not flat_text(prompt).strip() or (isinstance(given, str) and not given.strip())

    def _opening(self, prompt: Prompt) -> dict[str, Any] | None:
        return None

    def _read(self, cells: Cells) -> tuple[Prompt, str | list[Message], Message | None]:
        """The prompt, the same as a reward function gets it, and the row's answer."""
        messages, answer = self.messages(cells), _answer(cells)
        if not messages:
            refuse_without_chat(cells)
            text = as_text(cells.need("text", cells.name("prompt")), cells.name("text"))
            prompt, reference = self.continuing(text, answer)
            return prompt, text, reference
        while messages and messages[-1].role == "assistant":
            answer = messages.pop()
        if not messages:
            raise RowError("the chat has only assistant messages. Add the prompt before them.")
        listed = cells.get("messages") is not None or is_messages(cells.get("prompt"))
        prompt, reference = self.asking(messages, answer, cells)
        return prompt, for_template(messages) if listed else messages[-1].text, reference


def _answer(cells: Cells) -> ChatMessage | None:
    """Any other value in this column, such as a list of tests, is the reward's business."""
    value, name = cells.get("completion"), cells.name("completion")
    if is_messages(value) and (isinstance(value, str) or is_message(value[0])):
        return read_messages(value, name)[-1]
    if cells.columns(["completion"]) and not str("" if value is None else value).strip():
        note(f"'{name}' is empty, so rewards and metrics have no reference.")
        return None
    return ChatMessage("assistant", str(value)) if type(value) in (str, int, float) else None
