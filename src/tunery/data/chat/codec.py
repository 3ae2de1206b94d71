"""Text to ids, without the tokenizer's changing state."""

import hashlib
import json
import threading
import zlib
from collections.abc import Sequence
from typing import Any

import tokenizers

from tunery.core.errors import SettingError
from tunery.core.types import Tokenizer
from tunery.data.images.processor import Processor
from tunery.data.rows import COUNTED
from tunery.data.schema.images import OPENING
from tunery.data.schema.messages import RowError
from tunery.settings.tokenizing import Tokenizing

MAX_UNSPLIT = 1_000_000
"""The most characters to tokenize at once in search of a token's end. Each can take 200 bytes."""
_CHARACTERS_PER_TOKEN = 6  # a little more than prose has
_MARGIN = 256  # characters or tokens, more than a cut can change or a template closes with
_SIDE = threading.Lock()  # a translation model's tokenizer changes its state for answers


def added_around(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before and after a text."""
    bare, full = (tokenizer.encode("a", add_special_tokens=add) for add in (False, True))
    start = next(i for i in range(len(full) + 1) if full[i : i + len(bare)] == bare)
    return full[:start], full[start + len(bare) :]


def target_language(tokenizer: Tokenizer) -> list[int]:
    """Ids that differ with the language that a translation model's tokenizer is set to answer in."""
    return tokenizer(text_target="a").input_ids


class Codec:
    """Batches of text to ids. It can be used from threads."""

    def __init__(self, tokenizer: Tokenizer, processor: Processor | None = None) -> None:
        self.tokenizer, self.processor = tokenizer, processor
        self.before, self.after = added_around(tokenizer)
        self._backend: tokenizers.Tokenizer | None = None
        if hasattr(tokenizer, "backend_tokenizer"):
            # Our own copy, as the original keeps the padding and truncation of whoever called it last.
            self._backend = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
            self._backend.no_padding()
            self._backend.no_truncation()

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each text, with nothing added. With a `processor`, marks become their images' ids."""
        if (processor := self.processor) is None or not any(OPENING in text for text in texts):
            return self._encode(texts)
        found = zip(texts, self._encode(list(map(processor.expand, texts))), strict=True)
        return [processor.name_images(text, ids) if OPENING in text else ids for text, ids in found]

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        if self._backend is None:
            with _SIDE:
                return [self.tokenizer.encode(text, add_special_tokens=False) for text in texts]
        return [item.ids for item in self._backend.encode_batch_fast(list(texts), add_special_tokens=False)]

    def spans(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids and the characters that each spells. Nothing, if the tokenizer cannot tell."""
        if self._backend is None:
            return [], []
        found = self._backend.encode(text, add_special_tokens=False)
        return found.ids, found.offsets

    def shorten(self, text: str, limit: int | None, keep_end: bool = False) -> str:
        """A text with the same first `limit` tokens (or last), to tokenize in place of a far longer one.

        It is over the limit by more than `COUNTED`, and has the same few tokens at its other end.
        """
        if limit is None:
            return text
        wanted = limit + COUNTED + _MARGIN
        size = _CHARACTERS_PER_TOKEN * wanted
        while 2 * size < len(text):
            kept = text[-size:] if keep_end else text[:size]
            if (count := len(self.encode([kept])[0])) > wanted:
                # Texts that differ only in the middle, as a pair's answers may, still differ.
                middle = f" {zlib.crc32(text.encode())} "
                return text[:_MARGIN] + middle + kept if keep_end else kept + middle + text[-_MARGIN:]
            if size > MAX_UNSPLIT + 16 * wanted:
                raise RowError(
                    f"a text has {len(text):,} characters, of which {size:,} make only {count:,} tokens, so "
                    "it cannot be truncated at max_length. Shorten it, or add whitespace."
                )
            size *= 2
        return text

    def shorten_together(self, texts: Sequence[str], limit: int) -> list[str]:
        """A text or a pair, which the tokenizer's own truncation cuts to the same tokens.

        That builds every combination of a pair's leftovers, so a long pair is cut closely here.
        """
        keep_end, wanted = self.tokenizer.truncation_side == "left", limit + COUNTED + _MARGIN
        short = [self.shorten(text, limit, keep_end) for text in texts]
        if len(texts) < 2 or not all(texts) or max(map(len, texts)) <= wanted:
            return short
        spans = [self.spans(text)[1] for text in short]
        first, second = (len(spans[n]) * len(texts[n]) / len(short[n]) for n in (0, 1))
        longer = int(second >= first)  # it stays so, as it gets the odd token
        for n, count in ((longer, wanted), (1 - longer, limit + _MARGIN)):
            if len(spans[longer]) > wanted and len(spans[n]) > count:
                short[n] = short[n][spans[n][-count][0] :] if keep_end else short[n][: spans[n][count][0]]
        return short

    def answers(self, texts: list[str], settings: Tokenizing) -> list[list[int]]:
        """The ids that an encoder-decoder learns to write for each text."""
        if not texts:
            return []
        with _SIDE:
            found = self.tokenizer(
                text_target=texts, add_special_tokens=settings.add_special_tokens, verbose=False
            )
        eos = self.tokenizer.eos_token_id if settings.append_eos else None
        return [ids if eos is None or eos in ids[-2:] else [*ids, eos] for ids in found.input_ids]

    def end(self) -> int:
        if self.tokenizer.eos_token_id is None:
            raise SettingError("The tokenizer has no EOS token. Give `eos_token` or --no-append-eos.")
        return self.tokenizer.eos_token_id

    def begin(self, ids: list[int]) -> list[int]:
        """`ids` after the tokenizer's opening tokens, unless the text brought its own."""
        return ids if ids[: len(self.before)] == self.before else self.before + ids

    def continuation(self, prompt: list[int], joined: list[int], answer: str) -> list[int]:
        """The ids that spell `answer` after `prompt`, given the ids of the two texts joined."""
        if joined[: len(prompt)] == prompt:
            return joined[len(prompt) :]
        # A token straddles the boundary, which cannot happen at inference. On its own the answer could gain
        # a leading space (SentencePiece), so it is encoded after a character that it does not merge with.
        prompt, joined = ([token for token in ids if token >= 0] for ids in (prompt, joined))
        wanted = self.tokenizer.decode(joined)
        for anchor in ("", "\n", "0", "\x01", "."):
            head, whole = self.encode([anchor, anchor + answer])
            if whole[: len(head)] == head and self.tokenizer.decode(prompt + whole[len(head) :]) == wanted:
                return whole[len(head) :]
        return self.encode([answer])[0]

    def fingerprint(self) -> str:
        tokenizer = self.tokenizer
        if self._backend is not None:
            definition: Any = self._backend.to_str()
        else:
            pieces = tokenizer.sp_model.serialized_model_proto() if hasattr(tokenizer, "sp_model") else None
            merges = list(getattr(tokenizer, "bpe_ranks", ()))
            definition = [type(tokenizer), tokenizer.init_kwargs, tokenizer.get_vocab(), pieces, merges]
        parts = [definition, tokenizer.special_tokens_map, self.before, self.after]
        parts += [self.processor.files] if self.processor else []
        return hashlib.sha256(json.dumps(parts, default=repr).encode()).hexdigest()
