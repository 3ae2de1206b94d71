"""What pairs and prompts have in common: reading a row's prompt, and putting it before an answer."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from tunery.core.errors import DataError
from tunery.core.types import Tokens
from tunery.data.chat import Chat
from tunery.data.columns import Cells, Columns, Roles, assignment, listing, names_in
from tunery.data.formatting import Format, left_out
from tunery.data.messages import Message, RowError, as_text, is_messages, read_messages
from tunery.data.rows import Detected, Dropped, Kept, Malformed, Row
from tunery.data.shapes import ROLES, Conversation, conversation
from tunery.data.tokenizer import has_own_template
from tunery.data.whole_rows import chat_fingerprint, encodable, without_template
from tunery.settings.data import Source
from tunery.settings.recipe import Recipe

Prompt = Conversation | str
"""A chat that waits for its answer, or a text that the model continues as it is."""
PROMPT_ROLES = {
    role: ROLES[role] for role in ("messages", "prompt", "input", "system", "tools", "chat_template_kwargs")
}


class Framing:
    """A prompt and its answer as a model reads them. `start` is an encoder-decoder's first decoder token."""

    def __init__(self, tokenizer: Any, recipe: Recipe, start: int | None = None) -> None:
        self.chat, self.start = Chat(tokenizer, recipe.template_args, recipe.date), start
        self.own_template = has_own_template(tokenizer)
        self._recipe = recipe

    def frame(self, prompt: Prompt, answer: Message | None) -> tuple[Tokens, int]:
        """The sequence, with weight on the answer, and how many of its ids come before the answer."""
        if self.start is not None:
            return self._two_sided(prompt, answer, self.start), 1
        codec = self.chat.codec
        if isinstance(prompt, str):
            asked, answered = prompt, answer["content"] if answer else ""
        else:
            messages, tools, args = prompt.messages, prompt.tools, prompt.template_args
            self.chat.check([*messages, answer] if answer else messages, tools, args)
            asked = self.chat.render(messages, tools, True, args)
            answered = self.chat.turn([*messages, answer], tools, args).answer if answer else ""
        before, joined = codec.encode([asked, asked + answered])
        after = codec.continuation(before, joined, answered)
        if isinstance(prompt, str):
            before = codec.begin(before) if self._recipe.add_special_tokens else before
            before = before or [codec.end()]  # an answer's first token needs something to follow
            if answer and self._recipe.append_eos and after[-1:] != [codec.end()]:
                after += [codec.end()]
        return _tokens(before, after), len(before)

    def frame_to_score(self, prompt: Prompt, answer: Message) -> tuple[Tokens, int]:
        """As `frame`, for a reward model. One without a template reads the two as a pair of texts."""
        if self.chat.templates:
            tokens, asked = self.frame(prompt, answer)
            # The stock model scores the last token that is not padding, and many pad with the end token.
            return cut(tokens, len(tokens) - (tokens.ids[-1] == self.chat.tokenizer.pad_token_id)), asked
        pair = self.chat.tokenizer(flat_text(prompt), answer["content"], verbose=False)
        asked = len(self.chat.codec.begin(self.chat.codec.encode([flat_text(prompt)])[0]))
        tokens = _tokens(pair["input_ids"][:asked], pair["input_ids"][asked:])
        types = np.array(pair["token_type_ids"], np.int32) if "token_type_ids" in pair else None
        return replace(tokens, types=types), asked

    def _two_sided(self, prompt: Prompt, answer: Message | None, start: int) -> Tokens:
        chat = as_chat(prompt)
        context = self.chat.prompt_ids(chat.messages, chat.tools, chat.template_args)
        after = self.chat.codec.answers([answer["content"]], self._recipe)[0] if answer else []
        return replace(_tokens([start], after), context=np.array(context, np.int32))


def _tokens(before: list[int], after: list[int]) -> Tokens:
    weights = np.arange(len(before) + len(after)) >= len(before)
    return Tokens(np.array(before + after, np.int32), weights.astype(np.float32))


def cut(tokens: Tokens, limit: int) -> Tokens:
    """The first `limit` tokens of each side. An encoder's input keeps the token that closes it."""
    context, types = tokens.context, tokens.types
    if context is not None and len(context) > limit:
        context = np.append(context[: limit - 1], context[-1])
    return Tokens(
        tokens.ids[:limit], tokens.weights[:limit], context, None if types is None else types[:limit]
    )


def as_chat(prompt: Prompt) -> Conversation:
    return Conversation([{"role": "user", "content": prompt}]) if isinstance(prompt, str) else prompt


def flat_text(prompt: Prompt) -> str:
    """For a model that takes no chats."""
    return prompt if isinstance(prompt, str) else "\n\n".join(m["content"] for m in prompt.messages)


def assistant(text: str) -> Message:
    return {"role": "assistant", "content": text}


class FramedEncoder:
    """An `Encoder` of rows that hold a prompt. A subclass says what else they hold."""

    roles: ClassVar[Roles]
    title: ClassVar[str]

    def __init__(self, tokenizer: Any, recipe: Recipe, source: Source, start: int | None = None) -> None:
        assert recipe.max_length is not None
        self.framing, self.recipe, self.limit = Framing(tokenizer, recipe, start), recipe, recipe.max_length
        self._source, self._columns = source, Columns(self.roles, source.columns)
        self._format = Format(source)

    def missing(self, roles: Mapping[str, list[str]]) -> str | None:
        """What to do if rows with these roles cannot be read."""
        raise NotImplementedError

    def prompt(self, cells: Cells) -> Prompt:
        raise NotImplementedError

    def example(self, row: Row, fields: dict[str, Any], cells: Cells) -> Kept | Dropped:
        """`fields` are the row's after `format`. It may raise `RowError`."""
        raise NotImplementedError

    def fingerprint(self) -> str:
        own: list[Any] = [type(self).__name__, self._format.digest, self.framing.start]
        if self.framing.start is not None:
            own += self.framing.chat.codec.answers(["a"], self.recipe)  # it shows the target language
        return chat_fingerprint(self.framing.chat, self.recipe, self._source, *own)

    def detect(self, rows: Sequence[Row]) -> Detected:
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
        shape = f"{self.title} ({assignment(roles)})"
        if self.framing.start is not None or not self.framing.chat.templates:
            return Detected(shape)
        if self.framing.own_template:
            return Detected(f"{shape}, {'as plain text' if all(plain) else 'in the chat template'}")
        return without_template(shape, all(plain), self.framing.chat)

    def encode(self, rows: Sequence[Row]) -> list[Kept | Dropped | Malformed]:
        return [self._encode(row) for row in rows]

    def _encode(self, row: Row) -> Kept | Dropped | Malformed:
        try:
            if (fields := self._fields(row)) is None:
                return left_out(row)
            encodable(json.dumps(fields, ensure_ascii=False, default=str, skipkeys=True))
            return self.example(row, fields, self._cells(fields))
        except RowError as error:
            return Malformed(row.file, row.line, str(error))

    def _fields(self, row: Row) -> dict[str, Any] | None:
        fields = self._format(row.fields)
        return {"text": fields} if isinstance(fields, str) else fields

    def _cells(self, fields: dict[str, Any]) -> Cells:
        return Cells(fields, self._columns.match(fields))

    def messages(self, cells: Cells) -> list[Message]:
        """The chat in the row's `messages` or `prompt`; empty if it has neither."""
        for role in ("messages", "prompt"):
            value = cells.get(role)
            if value is not None and (role == "messages" or is_messages(value)):
                return read_messages(value, cells.name(role))
        if cells.get("prompt") is None:
            return []
        texts = as_text(cells.get("prompt"), cells.name("prompt")), cells.optional_text("input")
        return [{"role": "user", "content": "\n\n".join(filter(None, texts))}]

    def asking(self, messages: list[Message], cells: Cells) -> Prompt:
        """As in supervised training, a model without a template continues a bare `prompt` as it is."""
        chat = conversation(messages, cells, self._source.system)
        named = "prompt" in self._columns.spelled or cells.name("prompt").strip().casefold() == "prompt"
        bare = named and cells.get("prompt") is not None and not is_messages(cells.get("prompt"))
        if bare and len(chat.messages) == 1 and not chat.tools and not self.framing.own_template:
            return messages[0]["content"]
        return chat


def longest_side(tokens: Tokens) -> int:
    return max(len(tokens.ids), len(tokens) - len(tokens.ids))
