"""Rows to examples for supervised training: token ids, and a loss weight for each."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain

import numpy as np

from tunery.core.types import Answered, Example, Ids, Info, Tokenizer, Tokens
from tunery.data.chat.cuts import Incremental
from tunery.data.chat.markup import MarkupChat
from tunery.data.chat.tokenizer import has_own_template
from tunery.data.chat.turns import turns
from tunery.data.encoders.base import RowEncoder, all_trained, encodable, json_safe, without_template
from tunery.data.encoders.calls import calling_chat
from tunery.data.rows import COUNTED, Detected, Dropped, Kept, Row
from tunery.data.schema.conversation import Conversation
from tunery.data.schema.formatting import left_out
from tunery.data.schema.messages import Message, RowError
from tunery.data.schema.notices import note
from tunery.data.schema.shapes import ROLES, Pretokenized, Sample, Shapes
from tunery.settings.data import Source
from tunery.settings.tokenizing import Tokenizing


@dataclass(frozen=True)
class _Piece:
    """Text to train on, after a prompt. Without `info`, it is not an answer and has no prompt."""

    prompt: str
    answer: str
    weight: float = 1.0
    info: Answered | None = None
    templated: bool = False


@dataclass
class _Part:
    """A sequence being built. `answers` has what evaluation needs to know of each answer in it."""

    ids: list[int]
    weights: list[float]
    answers: list[Answered] = field(default_factory=list)


_Plan = list[_Piece] | tuple[_Part, ...]
"""Pieces that wait to be tokenized with those of other rows, or sequences that are ready."""


class SupervisedEncoder(RowEncoder[list[_Plan]]):
    """For chats, completions, texts and pre-tokenized ids."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        settings: Tokenizing,
        source: Source,
        keep_columns: bool = False,
        passed_on: Sequence[str] = (),
    ) -> None:
        self.chat = chat = MarkupChat(tokenizer, settings.template_args, settings.date)
        super().__init__(chat.codec, settings, source, chat.templates, keep_columns, passed_on)
        self._shapes, self._keep_columns = Shapes(source, passed_on), keep_columns
        self.only_roles = None if keep_columns else ROLES
        self._own_template = has_own_template(tokenizer)
        self._eos, self._vocabulary = tokenizer.eos_token_id, len(tokenizer)

    def detect(self, rows: Sequence[Row]) -> Detected:
        description = self._shapes.detect(rows)
        chats = [sample for sample in self._readable(rows) if isinstance(sample, Conversation)]
        if not chats:
            return Detected(description)
        if not self._own_template:
            return without_template(description, all(chat.plain for chat in chats), self.chat)
        if all(map(self._is_plain, chats)):
            return Detected(f"{description}, joined as they are", bare_prompts=True)
        some = "some joined as they are and some " if any(map(self._is_plain, chats)) else ""
        return Detected("; ".join([f"{description}, {some}in the chat template", *self._cautions(chats)]))

    def _readable(self, rows: Sequence[Row]) -> Iterator[Sample]:
        for row in rows:
            try:
                yield from self._shapes.read(row.fields) or ()
            except RowError:
                continue  # `encode` reports it

    def _cautions(self, chats: list[Conversation]) -> Iterator[str]:
        """What works, but probably not as the user means it."""
        if self.settings.bare_prompts:
            yield "`bare_prompts` holds only for texts in `prompt` and `completion`, with no system prompt"
        if ends := self.chat.end_tokens():
            ending = f"it ends responses with {ends[0]}"
            if ends[0] not in self.chat.tokenizer.get_added_vocab():
                yield f"{ending}, which is not one token: add it to `new_tokens`, or generation cannot stop"
            elif self.settings.eos_token not in (None, *ends):
                yield f"{ending}, so `eos_token` is not trained: give a `template` that prints it"
        reasoned = next((chat for chat in chats if any(map(_has_reasoning, chat.messages))), None)
        if reasoned and self.chat.thinking_is_off(reasoned.template_args):
            yield "the rows have reasoning, but thinking is off: set enable_thinking in `template_args`"

    def examples(self, read: list[tuple[Row, list[_Plan]]]) -> Iterator[Kept | Dropped]:
        encoded = iter(self.codec.encode([text for _, plans in read for text in _texts(plans)]))
        for row, plans in read:
            parts: list[_Part] = []
            for plan in plans:
                if isinstance(plan, tuple):
                    parts += plan
                else:
                    parts += self._parts((piece, next(encoded), next(encoded)) for piece in plan)
            yield self._fit(row, parts)

    def read(self, row: Row) -> list[_Plan] | Dropped:
        if (samples := self._shapes.read(row.fields)) is None:
            return left_out(row)
        plans = [plan for sample in samples if (plan := self._plan(sample))]
        if plans:
            return plans
        what = "text" if samples and isinstance(samples[0], str) else "response"
        return row.dropped(f"no {what} to train on: it is missing, empty or has weight 0")

    def _is_plain(self, chat: Conversation) -> bool:
        return chat.plain and (self.settings.bare_prompts or not self._own_template)

    def _plan(self, sample: Sample) -> _Plan:
        if isinstance(sample, Pretokenized):
            if wrong := [token for token in sample.ids if not 0 <= token < self._vocabulary]:
                raise RowError(
                    f"'input_ids' holds {wrong[0]}, but the vocabulary has {self._vocabulary} tokens. "
                    "Tokenize with this model's tokenizer."
                )
            self._note_unused(sample.weights[1:])
            return (_Part(sample.ids, sample.weights),)
        pieces, waiting, characters = iter(self._pieces(sample)), [], 0
        for piece in pieces:
            waiting.append(piece)
            characters += len(encodable(piece.prompt)) + len(encodable(piece.answer))
            if characters > 8 * (self.limit + COUNTED):  # too much to hold, or to tokenize whole
                return tuple(self._parts(self._one_by_one(chain(waiting, pieces))))
        return waiting

    def _note_unused(self, weights: Iterable[float]) -> None:
        if self.settings.train_on == "all" and any(weight != 1 for weight in weights):
            note(
                "`train_on: all` trains every token alike, also those that the row masks or weights. "
                "To follow its flags and weights, give --train-on answers."
            )

    def _one_by_one(self, pieces: Iterable[_Piece]) -> Iterator[tuple[_Piece, list[int], list[int]]]:
        encode = Incremental(self.codec).encode
        for piece in pieces:
            prompt, answer = (
                self.codec.shorten(encodable(text), self.limit) for text in (piece.prompt, piece.answer)
            )
            yield replace(piece, answer=answer), encode(prompt), encode(prompt + answer)

    def _pieces(self, sample: Conversation | str) -> Iterable[_Piece]:
        if isinstance(sample, str):
            whole = self.chat.document(sample)
            piece = _Piece("", whole or self.chat.once_ended(sample), templated=bool(whole))
            return [piece] if sample.strip() else []
        if self._is_plain(sample):
            prompt, answer = (message["content"] for message in sample.messages)
            answer = self.chat.once_ended(answer)
            return [_Piece(prompt, answer, info=Answered(reference=answer))] if answer.strip() else []
        return self._plan_chat(self.chat.unwrap(sample))

    def _plan_chat(self, chat: Conversation) -> Iterator[_Piece]:
        messages, tools, args = chat.messages, chat.tools, chat.template_args
        # An answer that opens the chat has no prompt, so it is context only.
        answers = [i for i, message in enumerate(messages) if i and _is_trained(message)]
        self._note_unused(message.get("weight", 1) for message in messages)
        if self.settings.train_on == "all" and messages and len(messages) - 1 not in answers:
            self.chat.check(messages, tools, args)
            yield _Piece("", self.chat.render(messages, tools, False, args), templated=True)
            return
        places, i = answers if self.settings.train_on == "answers" else answers[-1:], 0
        calling = calling_chat(chat, answers) if self._keep_columns else None
        render = partial(self.chat.turn, tools=tools, template_args=args)
        for i, turn in turns(messages, places, render, self.codec, self.limit):
            message = messages[i]
            info = Answered(reference=message["content"])
            if calls := message.get("tool_calls"):
                functions = json.loads(json.dumps([call["function"] for call in calls], default=str))
                info = Answered(reference=turn.answer.removesuffix(turn.end), tool_calls=functions)
            info = replace(info, chat=calling) if calling else info
            yield _Piece(turn.prompt, turn.answer, message.get("weight", 1.0), info, templated=True)
        if answers:
            self.chat.check(messages[: i + 1], tools, args)

    def _parts(self, encoded: Iterable[tuple[_Piece, list[int], list[int]]]) -> list[_Part]:
        """One sequence for as long as each prompt's ids continue the turns before it, then a new one."""
        parts: list[_Part] = []
        for piece, prompt, joined in encoded:
            answer = self.codec.continuation(prompt, joined, piece.answer)
            if not piece.templated:
                prompt, answer = self._with_special_tokens(prompt, answer, document=piece.info is None)
            if not parts or prompt[: len(parts[-1].ids)] != parts[-1].ids:
                parts.append(_Part([], []))
            part = parts[-1]
            part.weights += [0.0] * (len(prompt) - len(part.ids)) + [piece.weight] * len(answer)
            part.ids = prompt + answer
            if piece.info is not None and prompt:
                part.answers.append(replace(piece.info, prompt_length=len(prompt)))
        return parts

    def _with_special_tokens(
        self, prompt: list[int], text: list[int], document: bool
    ) -> tuple[list[int], list[int]]:
        codec = self.codec
        if self.settings.add_special_tokens:
            if prompt or text[: len(codec.before)] != codec.before:
                prompt = codec.begin(prompt)
            if document and text[-len(codec.after) :] != codec.after:
                text = text + codec.after
        if self.settings.append_eos and text[-1:] != [self._eos]:
            text = [*text, codec.end()]
        return prompt, text

    def _cut(self, ids: Ids) -> Ids:
        """An image that does not fit goes whole, with its frame."""
        stop = self.limit
        if self.codec.processor and len(ids) > stop:
            covered = self.codec.processor.covered(ids)
            while stop and covered[stop - 1] and covered[stop]:
                stop -= 1
        return ids[:stop]

    def _fit(self, row: Row, parts: list[_Part]) -> Kept | Dropped:
        limit, longest = self.limit, max(len(part.ids) for part in parts)
        if dropped := self.too_long(row, longest):
            return dropped
        kept: list[Tokens] = []
        info = Info()
        for part in parts:
            ids = self._cut(np.array(part.ids, np.int32))
            weights = np.array(part.weights[: len(ids)], np.float32)
            if self.settings.train_on == "all":
                weights = all_trained(self.codec, ids)
            weights[:1] = 0
            if weights.any():
                kept.append(Tokens(ids, weights))
                info = next((a for a in reversed(part.answers) if (a.prompt_length or 0) < limit), Info())
        if not kept and longest > limit:
            return self.prompt_too_long(row)
        if not kept:
            return row.dropped("nothing to predict: it is one token long, or all masked")
        if self._keep_columns:
            info = replace(info, columns=json_safe(row.fields))
        return Kept(row.file, row.line, Example(tuple(kept), info), max(longest - limit, 0))


def _has_reasoning(message: Message) -> bool:
    thinks = "reasoning_content" in message or "</think>" in message["content"]
    return message["role"] == "assistant" and thinks


def _is_trained(message: Message) -> bool:
    says = message["content"].strip() or message.get("tool_calls") or message.get("reasoning_content")
    return message["role"] == "assistant" and message.get("weight", 1) > 0 and bool(says)


def _texts(plans: list[_Plan]) -> Iterator[str]:
    """Each prompt as inference will see it, and then with its answer."""
    for plan in plans:
        for piece in plan if isinstance(plan, list) else ():
            yield piece.prompt
            yield piece.prompt + piece.answer
