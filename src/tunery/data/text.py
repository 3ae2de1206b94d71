"""Raw text as examples: documents are cut into blocks of max_length, and short blocks share an example.

Each block is a part of its own, so it sees no other. A causal model therefore has nothing to predict a
block's first token from, and that token is not trained, as in `model(block, labels=block)`.
"""

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunery.core.errors import SettingError
from tunery.core.types import Example, Ids, Tokens
from tunery.data.documents import Batch, Documents
from tunery.data.pieces import Cutter, Piece, PieceTokenizer, Tokenized
from tunery.data.prepare import Chunk, Outcome, overlapped, prepare_stream
from tunery.data.readers import Opened
from tunery.data.rows import Detected, Dropped, Row
from tunery.data.store import Store
from tunery.data.tokenizer import Codec
from tunery.settings.data import Source
from tunery.settings.recipe import Recipe
from tunery.settings.text import TextSettings


def prepare_text(
    opened: Opened, tokenizer: Any, recipe: Recipe, source: Source, *, wrap: bool = False
) -> Store:
    """Each example's `info["bytes"]` is the UTF-8 size of the text of its trained tokens.

    With `wrap`, for a masked model, the tokenizer's special tokens go around each block rather than each
    document, no end token is appended, and every token of the text has weight 1.
    """
    settings = recipe if isinstance(recipe, TextSettings) else TextSettings()
    documents = Documents(source, settings.documents if opened.running_text else "row")
    return prepare_stream(opened, TextEncoder(tokenizer, recipe, documents, wrap), bad_rows=recipe.bad_rows)


class TextEncoder:
    """A `StreamEncoder`."""

    def __init__(self, tokenizer: Any, recipe: Recipe, documents: Documents, wrap: bool) -> None:
        assert recipe.max_length is not None
        self._codec, self._documents = Codec(tokenizer), documents
        self._max_length, self._wrap = recipe.max_length, wrap
        self._before, self._after = (
            (self._codec.before, self._codec.after) if recipe.add_special_tokens else ([], [])
        )
        if wrap and self._max_length <= len(self._before + self._after):
            raise SettingError(
                f"max_length ({self._max_length}) leaves no room between the special tokens. Raise it."
            )
        if recipe.append_eos and not wrap and self._after[-1:] != [tokenizer.eos_token_id]:
            self._after = [*self._after, self._codec.end()]

    def fingerprint(self) -> str:
        layout = [self._max_length, self._wrap, self._before, self._after]
        return json.dumps(["text", self._codec.fingerprint(), self._documents.settings, layout])

    def detect(self, rows: Sequence[Row]) -> Detected:
        return Detected(f"{self._documents.detect(rows)}, in blocks of up to {self._max_length:,} tokens")

    def stream(self, chunks: Iterator[Chunk]) -> Iterator[Outcome]:
        around, nothing = (self._before, self._after), ((), ())
        tokenize = PieceTokenizer(self._codec, *(nothing if self._wrap else around))
        blocks = _Blocks(self._max_length, around if self._wrap else None)

        def work(batch: Batch) -> tuple[Batch, Tokenized]:
            return batch, tokenize(batch[0])

        batches = self._documents.batches(chunks, Cutter(self._codec))
        for (pieces, notes), tokenized in overlapped(work, batches):
            yield from notes
            yield from blocks.add(pieces, tokenized)
        yield from blocks.finish()


class _Blocks:
    """Cuts the stream of tokens into blocks, and fills examples with them in order."""

    def __init__(self, max_length: int, wrapping: tuple[list[int], list[int]] | None) -> None:
        self._max_length = max_length
        self._wrapping = wrapping and [np.array(ids, np.int32) for ids in wrapping]
        self._room = max_length - sum(map(len, wrapping or ()))
        self._untrained = 0 if wrapping else 1  # tokens of text at the start of each block
        self._rest = np.zeros(0, np.int32), np.zeros(0)  # the open document's tokens that no block has yet
        self._parts: list[Tokens] = []
        self._tokens, self._bytes = 0, 0.0

    def add(self, pieces: Sequence[Piece], tokenized: Tokenized) -> Iterator[Example | Dropped]:
        carried = len(self._rest[0])
        ids = np.concatenate([self._rest[0], tokenized.ids])
        sizes = np.concatenate([self._rest[1], tokenized.bytes])
        bytes_before = np.concatenate([[0], np.cumsum(sizes)]).data  # gives floats, not slow numpy scalars
        start, room, untrained = 0, self._room, self._untrained
        for piece, end in zip(pieces, tokenized.ends, strict=True):
            end += carried
            if piece.last and not piece.lead_in and (end - start <= untrained or not piece.text.strip()):
                one = "one token leaves nothing to predict, as append_eos is off"
                reason = one if end - start == 1 and piece.text.strip() else "no text to train on"
                yield Dropped(piece.row.file, piece.row.line, reason)
                start = end
            # A block waits until it is known not to leave a single token behind.
            while end - start > (0 if piece.last else room + untrained):
                left = end - start
                # That token could not be predicted, so the block before it gives it a companion.
                stop = start + (left if left <= room else min(room, left - untrained - 1))
                part = self._part(ids[start:stop])
                size = len(part.ids)
                if self._tokens + size > self._max_length:
                    yield from self.finish()
                self._parts.append(part)
                self._tokens += size
                self._bytes += bytes_before[stop] - bytes_before[start + untrained]
                start = stop
        self._rest = ids[start:], sizes[start:]

    def finish(self) -> Iterator[Example]:
        if self._parts:
            yield Example(tuple(self._parts), {"bytes": round(self._bytes)})
        self._parts, self._tokens, self._bytes = [], 0, 0.0

    def _part(self, ids: Ids) -> Tokens:
        if not self._wrapping:
            return Tokens(ids, _weights(1, len(ids) - 1, 0))
        before, after = self._wrapping
        return Tokens(np.concatenate([before, ids, after]), _weights(len(before), len(ids), len(after)))


@lru_cache(256)
def _weights(before: int, trained: int, after: int) -> NDArray[np.float32]:
    return np.repeat(np.array([0, 1, 0], np.float32), [before, trained, after])
