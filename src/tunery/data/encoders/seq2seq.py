"""Rows to examples for an encoder-decoder: the encoder reads the prompt, the decoder learns the answer."""

import copy
import json
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tunery.core.types import Answered, Example, Tokenizer, Tokens
from tunery.data.chat.codec import Codec, target_language
from tunery.data.chat.sequences import note_lost_reasoning
from tunery.data.chat.template import Chat, Turn
from tunery.data.chat.tokenizer import has_own_template
from tunery.data.chat.turns import turns
from tunery.data.encoders.base import RowEncoder, encodable, json_safe
from tunery.data.rows import Detected, Dropped, Kept, Row
from tunery.data.schema.conversation import Conversation
from tunery.data.schema.formatting import left_out
from tunery.data.schema.messages import Message, RowError
from tunery.data.schema.shapes import ROLES, Shapes
from tunery.settings.data import Source
from tunery.settings.tokenizing import Tokenizing


def with_source_template(tokenizer: Tokenizer, settings: Tokenizing) -> Tokenizer:
    """A tokenizer whose template gives the encoder's input: by default the bare messages, line by line."""
    if has_own_template(tokenizer):
        return tokenizer
    codec, tokenizer = Codec(tokenizer), copy.deepcopy(tokenizer)
    before, after = (
        json.dumps("".join(tokenizer.convert_ids_to_tokens(ids)) * settings.add_special_tokens)
        for ids in (codec.before, codec.after)
    )
    tokenizer.chat_template = (
        rf"{{{{ {before} + messages | map(attribute='content') | join('\n') + {after} }}}}"
    )
    return tokenizer


class _Turn(NamedTuple):
    prompt: str
    answer: str
    reference: str
    """The answer before it was shortened."""
    weight: float


class Seq2SeqEncoder(RowEncoder[list[_Turn]]):
    """Each trained answer is a part, and `max_length` limits its two sides separately."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        settings: Tokenizing,
        source: Source,
        start: int,
        keep_columns: bool,
        passed_on: Sequence[str] = (),
    ) -> None:
        self.chat = chat = Chat(tokenizer, settings.template_args, settings.date)
        own = chat.templates, start, keep_columns, target_language(tokenizer), passed_on
        super().__init__(chat.codec, settings, source, *own)
        self._shapes, self._start, self._keep_columns = Shapes(source, passed_on), start, keep_columns
        self.only_roles = None if keep_columns else ROLES

    def detect(self, rows: Sequence[Row]) -> Detected:
        shape = self._shapes.detect(rows)
        return Detected(f"{shape}, the prompt to the encoder and the response to the decoder")

    def examples(self, read: list[tuple[Row, list[_Turn]]]) -> Iterator[Kept | Dropped]:
        every = [turn for _, found in read for turn in found]
        distinct = list(dict.fromkeys(turn.prompt for turn in every))
        prompts = dict(zip(distinct, self.codec.encode(distinct), strict=True))
        answers = iter(self.codec.answers([turn.answer for turn in every], self.settings))
        for row, found in read:
            yield self._fit(row, found, [(prompts[turn.prompt], next(answers)) for turn in found])

    def read(self, row: Row) -> list[_Turn] | Dropped:
        if (samples := self._shapes.read(row.fields)) is None:
            return left_out(row)
        found = [turn for sample in samples for turn in self._turns(sample)]
        return found or row.dropped("no response to train on: it is missing, empty or has weight 0")

    def _turns(self, chat: object) -> list[_Turn]:
        if not isinstance(chat, Conversation):
            raise RowError(
                "an encoder-decoder needs a prompt and a response. "
                "Name them with --columns.prompt and --columns.completion."
            )
        if chat.tools or any(message.get("tool_calls") for message in chat.messages):
            raise RowError("an encoder-decoder cannot learn tool calls. Write them as text with `format`.")
        note_lost_reasoning(chat.messages)
        messages, shorten = chat.messages, partial(self.codec.shorten, limit=self.limit)
        places = [
            place
            for place, message in enumerate(messages)
            if place and message["role"] == "assistant" and message.get("weight", 1.0) > 0
            if message["content"].strip()
        ]
        places = places[-1:] if self.settings.train_on == "last" else places

        def render(said: Sequence[Message]) -> Turn:
            return Turn(encodable(self.chat.render(said[:-1], None, True, chat.template_args)), "", "")

        prompts = {
            place: shorten(turn.prompt)
            for place, turn in turns(messages, places, render, self.codec, self.limit)
        }
        found, prompt = [], ""
        for place in places:
            prompt = prompts.get(
                place, prompt
            )  # or else it is truncated to the same tokens as the one before
            answer = encodable(messages[place]["content"])
            found.append(_Turn(prompt, shorten(answer), answer, messages[place].get("weight", 1.0)))
        return found

    def _fit(
        self, row: Row, found: list[_Turn], encoded: list[tuple[list[int], list[int]]]
    ) -> Kept | Dropped:
        limit, closing = self.limit, self.codec.after
        sides = [len(side) for prompt, answer in encoded for side in (prompt, [self._start, *answer])]
        if dropped := self.too_long(row, max(sides)):
            return dropped
        if not all(prompt and answer for prompt, answer in encoded):
            return row.dropped("the prompt or the response has no tokens")
        parts = []
        for turn, (prompt, answer) in zip(found, encoded, strict=True):
            # A truncated prompt keeps its closing tokens. A truncated answer does not, as it has not ended.
            if len(prompt) > limit:
                end = closing if prompt[len(prompt) - len(closing) :] == closing else []
                prompt = prompt[: limit - len(end)] + end
            ids = np.array([self._start, *answer][:limit], np.int32)
            weights = np.array([0] + [turn.weight] * (len(ids) - 1), np.float32)
            parts.append(Tokens(ids, weights, context=np.array(prompt, np.int32)))
        columns = json_safe(row.fields) if self._keep_columns else None
        example = Example(tuple(parts), Answered(reference=found[-1].reference, columns=columns))
        return Kept(row.file, row.line, example, max(max(sides) - limit, 0))
