"""What encoders have in common."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic

import numpy as np
from numpy.typing import NDArray

from tunery.core.errors import DataError
from tunery.core.images import images_in
from tunery.core.types import Ids, Prompted, T
from tunery.data.chat.codec import Codec
from tunery.data.chat.template import Chat
from tunery.data.encoders.spreading import spread
from tunery.data.images.intake import Received, RowIntake
from tunery.data.images.showing import with_tags
from tunery.data.rows import COUNTED, Detected, Dropped, Kept, Malformed, Row
from tunery.data.schema.columns import Roles
from tunery.data.schema.images import taking
from tunery.data.schema.messages import RowDropped, RowError
from tunery.data.schema.notices import collecting
from tunery.data.schema.predicted import has_failed
from tunery.data.store.prepare import Chunk, Outcome, Outcomes
from tunery.settings.data import Source
from tunery.settings.scopes import Scope, keys
from tunery.settings.tokenizing import Tokenizing


class BaseEncoder:
    only_roles: Roles | None = None

    def __init__(self, codec: Codec, settings: Tokenizing, source: Source, *own: object) -> None:
        """`own` is whatever else decides the examples."""
        assert settings.max_length is not None
        self.settings, self.source, self.limit, self._own = settings, source, settings.max_length, own
        self.codec = codec

    def receive(self, files: Sequence[str], folder: Path) -> Received | None:
        processor = self.codec.processor
        return Received(processor, self.settings.image_urls, files, folder) if processor else None

    def fingerprint(self) -> str:
        values = [getattr(self.settings, key) for key in keys(Tokenizing, Scope.TOKENS)]
        values += [getattr(self.source, key) for key in keys(Source, Scope.MEANING) if key != "format"]
        return json.dumps([type(self).__name__, self.codec.fingerprint(), values, self._own], default=repr)


class RowEncoder(BaseEncoder, Generic[T]):
    """One example for each row. Rows are read one by one, and then tokenized together."""

    parallel = True
    """Whether workers may encode. They must not call `format`, so it may be given only a row's own fields."""

    def read(self, row: Row) -> T | Dropped:
        """It may raise `RowError`."""
        raise NotImplementedError

    def examples(self, read: list[tuple[Row, T]]) -> Iterator[Kept | Dropped]:
        raise NotImplementedError

    def stream(self, chunks: Iterator[Chunk], images: Received | None = None) -> Outcomes:
        reading = self.source if self.parallel else None
        return spread(lambda images, rows: self.encode(rows, images), chunks, images, reading)

    def encode(self, rows: Chunk, images: Received | None = None) -> list[Outcome]:
        outcomes: list[Any] = []
        notices: dict[int, tuple[str, ...]] = {}
        with collecting() as notes:
            for row in rows:
                try:
                    found = self._read_with(images, row) if isinstance(row, Row) else row
                except RowDropped as reason:
                    found = Dropped(row.file, row.line, str(reason))
                except RowError as error:
                    found = Malformed(row.file, row.line, str(error))
                    if isinstance(row, Row) and has_failed(row.fields):
                        found = row.dropped("`tunery predict` had no prediction for it")
                if notes:
                    notices[len(outcomes)] = tuple(dict.fromkeys(notes))
                    notes.clear()
                outcomes.append(found if isinstance(found, Dropped | Malformed) else (row, found))
        made = self.examples([found for found in outcomes if isinstance(found, tuple)])
        outcomes = [next(made) if isinstance(found, tuple) else found for found in outcomes]
        for place, reasons in notices.items():
            if isinstance(outcomes[place], Kept):
                outcomes[place] = replace(outcomes[place], notices=reasons)
        return list(map(_with_images_named, outcomes)) if images and images.count else outcomes

    def _read_with(self, images: Received | None, row: Row) -> T | Dropped:
        if images is None:
            return self.read(row)
        with taking(RowIntake(images, row.file)):
            return self.read(row)

    def prompt_too_long(self, row: Row) -> Dropped:
        return row.dropped(f"the prompt fills max_length ({self.limit}), so no response is left")

    def too_long(self, row: Row, length: int) -> Dropped | None:
        """None if a row with a sequence of this length fits or may be truncated."""
        if length <= self.limit or self.settings.long_rows == "truncate":
            return None
        bound = "at least " * (length > self.limit + COUNTED)
        reason = f"{bound}{length} tokens are more than max_length ({self.limit})"
        if self.settings.long_rows == "drop":
            return row.dropped(f"{reason}, and long_rows is drop")
        raise DataError(
            f"{row.file}, line {row.line}: {reason}. Raise max_length, or set long_rows to truncate or drop."
        )


def _with_images_named(outcome: Outcome) -> Outcome:
    """Its info lists its images, and has a tag wherever its row spells one out."""
    if not isinstance(outcome, Kept):
        return outcome
    example = outcome.example
    keys = [f"{key:015x}" for key, _ in images_in(example.parts[-1].ids)]
    info = replace(example.info, images=keys or None, columns=with_tags(example.info.columns))
    if isinstance(info, Prompted):
        info = replace(info, given=with_tags(info.given))
    return replace(outcome, example=replace(example, info=info))


def all_trained(codec: Codec, ids: Ids) -> NDArray[np.float32]:
    """The weights of `train_on: all`. No model generates an image or its frame."""
    trained = np.arange(len(ids)) > 0
    return (trained & ~codec.processor.covered(ids) if codec.processor else trained).astype(np.float32)


def without_template(shape: str, bare: bool, chat: Chat) -> Detected:
    """What becomes of prompts, which may all be `bare`, under a model that has no template of its own."""
    if bare:
        return Detected(f"{shape}, joined as they are, as the model has no chat template", bare_prompts=True)
    shown = f"User: …\\nAssistant: …{chat.tokenizer.eos_token or ''}"
    return Detected(f"{shape}, as '{shown}', since the model has no chat template")


def encodable(text: str) -> str:
    """`text`, unless it would make the tokenizer refuse its whole batch."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RowError(f"the text holds {text[error.start]!a}, half of a character. Remove it.") from error
    return text


def json_safe(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields that JSON can hold."""
    safe = {}
    for name, value in fields.items():
        try:
            safe[str(name)] = json.loads(json.dumps(value, allow_nan=False))
        except (TypeError, ValueError):
            continue
    return safe
