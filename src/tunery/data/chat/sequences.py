"""A prompt and an answer as one sequence, for pairs, rollouts and reward models."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from tunery.core.images import whole_images
from tunery.core.types import Tokens
from tunery.data.chat.template import Chat
from tunery.data.chat.tokenizer import has_own_template
from tunery.data.schema.conversation import Conversation
from tunery.data.schema.messages import Message
from tunery.data.schema.notices import note
from tunery.settings.tokenizing import Tokenizing

Prompt = Conversation | str
"""A chat that waits for its answer, or a text that the model continues as it is."""


class Sequences:
    """A prompt and its answer as a model reads them. `start` is an encoder-decoder's first decoder token.

    With a `limit`, a sequence that is far longer is right only in its first `limit` tokens.
    """

    def __init__(
        self, chat: Chat, settings: Tokenizing, start: int | None = None, limit: int | None = None
    ) -> None:
        self.chat, self.start, self.own_template = chat, start, has_own_template(chat.tokenizer)
        self._settings, self._shorten = settings, partial(chat.codec.shorten, limit=limit)

    def join(self, prompt: Prompt, answer: Message | None) -> tuple[Tokens, int]:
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
        asked, answered = self._shorten(asked), self._shorten(answered)
        before, joined = codec.encode([asked, asked + answered])
        after = codec.continuation(before, joined, answered)
        if isinstance(prompt, str):
            before = codec.begin(before) if self._settings.add_special_tokens else before
            before = before or [codec.end()]  # an answer's first token needs something to follow
            if answer and self._settings.append_eos and after[-1:] != [codec.end()]:
                after += [codec.end()]
        return _tokens(before, after), len(before)

    def join_to_score(self, prompt: Prompt, answer: Message) -> tuple[Tokens, int]:
        """As `join`, for a reward model. One without a template reads the two as a pair of texts."""
        if self.chat.templates:
            tokens, asked = self.join(prompt, answer)
            # `transformers` scores the last token that is not padding, and many pad with the end token.
            return cut(tokens, len(tokens) - (tokens.ids[-1] == self.chat.tokenizer.pad_token_id)), asked
        first = self._shorten(flat_text(prompt))
        pair = self.chat.tokenizer(first, self._shorten(answer["content"]), verbose=False)
        asked = len(self.chat.codec.begin(self.chat.codec.encode([first])[0]))
        tokens = _tokens(pair["input_ids"][:asked], pair["input_ids"][asked:])
        types = np.array(pair["token_type_ids"], np.int32) if "token_type_ids" in pair else None
        return replace(tokens, types=types), asked

    def _two_sided(self, prompt: Prompt, answer: Message | None, start: int) -> Tokens:
        chat, codec = as_chat(prompt), self.chat.codec
        note_lost_reasoning([*chat.messages, answer or {}])
        asked = self.chat.render(chat.messages, chat.tools, True, chat.template_args)
        (context,) = codec.encode([self._shorten(asked)])
        after = codec.answers([self._shorten(answer["content"])], self._settings)[0] if answer else []
        return replace(_tokens([start], after), context=np.array(context, np.int32))


def note_lost_reasoning(messages: Iterable[Message]) -> None:
    """For an encoder-decoder, which has no markup to tell reasoning from the answer."""
    if any(message.get("reasoning_content") for message in messages):
        note(
            "an encoder-decoder learns responses without their reasoning. Put it in their text with `format`."
        )


def _tokens(before: list[int], after: list[int]) -> Tokens:
    weights = np.arange(len(before) + len(after)) >= len(before)
    return Tokens(np.array(before + after, np.int32), weights.astype(np.float32))


def cut(tokens: Tokens, limit: int) -> Tokens:
    """The first `limit` tokens of each side. An encoder's input keeps the token that closes it."""
    context, types = tokens.context, tokens.types
    if context is not None and len(context) > limit:
        context = np.append(context[: limit - 1], context[-1])
    limit = whole_images(tokens.ids, limit)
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


def longest_side(tokens: Tokens) -> int:
    return max(len(tokens.ids), len(tokens) - len(tokens.ids))
