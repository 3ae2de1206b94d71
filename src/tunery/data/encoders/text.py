"""Raw text as examples: documents are cut into blocks of max_length, and short blocks share an example.

Each block is a part of its own, so it sees no other. A causal model therefore has nothing to predict a
block's first token from, and that token is not trained, as in `model(block, labels=block)`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from tunery.core.errors import SettingError
from tunery.core.types import Example, Ids, TextBlock, Tokenizer, Tokens
from tunery.data.chat.codec import Codec
from tunery.data.encoders.base import BaseEncoder
from tunery.data.encoders.documents import Batch, Documents
from tunery.data.encoders.tokenize import Cutter, Piece, PieceTokenizer, Tokenized
from tunery.data.images.processor import find_processor
from tunery.data.readers import Opened
from tunery.data.rows import Detected, Dropped, Row
from tunery.data.schema.shapes import ROLES
from tunery.data.store.prepare import Chunk, Outcomes
from tunery.data.store.workers import overlapped
from tunery.settings.tokenizing import Tokenizing

_NO_TEXT = "no text to train on"


class TextEncoder(BaseEncoder):
    """With `wrap`, for a masked model, the tokenizer's special tokens go around each block rather than each
    document, no end token is appended, and every token of the text has weight 1.
    """

    def __init__(
        self, tokenizer: Tokenizer, settings: Tokenizing, opened: Opened, wrap: bool = False
    ) -> None:
        unit = settings.documents if opened.running_text else "row"
        vision = find_processor(tokenizer) is not None
        super().__init__(Codec(tokenizer), settings, opened.source, unit, wrap, vision)
        self._documents = Documents(opened.source, unit, vision)
        self.only_roles = {"text": ROLES["text"]}
        self._wrap, self._join = wrap, settings.join_documents
        self._before, self._after = (
            (self.codec.before, self.codec.after) if settings.add_special_tokens else ([], [])
        )
        if wrap and self.limit <= len(self._before + self._after):
            raise SettingError(
                f"max_length ({self.limit}) leaves no tokens between the special tokens. Raise it."
            )
        if settings.append_eos and not wrap and self._after[-1:] != [tokenizer.eos_token_id]:
            self._after = [*self._after, self.codec.end()]

    def detect(self, rows: Sequence[Row]) -> Detected:
        blocks = f"{'joined ' * self._join}in blocks of up to {self.limit:,} tokens"
        return Detected(f"{self._documents.detect(rows)}, {blocks}")

    def stream(self, chunks: Iterator[Chunk], images: object = None) -> Outcomes:
        around, nothing = (self._before, self._after), ((), ())
        tokenize = PieceTokenizer(self.codec, *(nothing if self._wrap else around))
        blocks = (_JoinedBlocks if self._join else _Blocks)(self.limit, around if self._wrap else None)

        def work(batch: Batch) -> tuple[Batch, Tokenized]:
            return batch, tokenize(batch[0])

        batches = self._documents.batches(chunks, Cutter(self.codec))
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
                reason = one if end - start == 1 and piece.text.strip() else _NO_TEXT
                yield piece.row.dropped(reason)
                start = end
            # A block waits until it is known not to leave a single token behind.
            while end - start > (0 if piece.last else room + untrained):
                left = end - start
                # That token could not be predicted, so the block before it gives it a companion.
                stop = start + (left if left <= room else min(room, left - untrained - 1))
                part = self._part(ids[start:stop])
                size = len(part.ids)
                if self._tokens + size > self._max_length:
                    yield from self._example()
                self._parts.append(part)
                self._tokens += size
                self._bytes += bytes_before[stop] - bytes_before[start + untrained]
                start = stop
        self._rest = ids[start:], sizes[start:]

    def finish(self) -> Iterator[Example | Dropped]:
        return self._example()

    def _example(self) -> Iterator[Example]:
        if self._parts:
            yield Example(tuple(self._parts), TextBlock(bytes=round(self._bytes)))
        self._parts, self._tokens, self._bytes = [], 0, 0.0

    def _part(self, ids: Ids) -> Tokens:
        if not self._wrapping:
            return Tokens(ids, _weights(1, len(ids) - 1, 0))
        before, after = self._wrapping
        return Tokens(np.concatenate([before, ids, after]), _weights(len(before), len(ids), len(after)))


class _JoinedBlocks(_Blocks):
    """Takes all documents for one, each with the tokens that were put around it."""

    _latest: Piece | None = None

    def add(self, pieces: Sequence[Piece], tokenized: Tokenized) -> Iterator[Example | Dropped]:
        # An empty row would add only an end token.
        kept = [bool(piece.text or piece.lead_in) for piece in pieces]
        for piece, has_text in zip(pieces, kept, strict=True):
            if has_text:
                self._latest = piece
            else:
                yield piece.row.dropped(_NO_TEXT)
        if self._latest and any(kept):
            places = np.repeat(kept, np.diff([0, *tokenized.ends]))
            joined = Tokenized(tokenized.ids[places], tokenized.bytes[places], [int(places.sum())])
            yield from super().add([replace(self._latest, last=False)], joined)

    def finish(self) -> Iterator[Example | Dropped]:
        if len(self._rest[0]) > self._untrained and self._latest:
            end = Piece(self._latest.row, "", lead_in=self._latest.lead_in + self._latest.text)
            yield from super().add([end], Tokenized(np.zeros(0, np.int32), np.zeros(0), [0]))
        yield from super().finish()


@lru_cache(256)
def _weights(before: int, trained: int, after: int) -> NDArray[np.float32]:
    return np.repeat(np.array([0, 1, 0], np.float32), [before, trained, after])
