"""Which examples have the same prompt, told by a few hashes of each."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunery.core.errors import StorageError
from tunery.core.types import Example, Tokenizer
from tunery.data.chat.probes import (
    ASKED,
    SAID,
    TWO_TURNS,
    USER,
    shared_start,
    try_render,
)
from tunery.data.store.cache import cache_folder
from tunery.data.store.store import Store
from tunery.storage.staging import staged

Keys = NDArray[np.uint64]
"""[examples, 3]: hashes, from the coarsest to the finest."""
OPENING, PROMPT, WHOLE = range(3)
"""A chat up to the end of its first question, the same up to its last, and all of the example's tokens."""


def question_end(tokenizer: Tokenizer, template_args: Mapping[str, Any]) -> str:
    """What the template prints after a question, in a prompt as in a chat's history. It may be nothing."""
    options = {**template_args, "add_generation_prompt": True}
    texts = (try_render(tokenizer, chat, **options) for chat in ([USER], TWO_TURNS))
    return shared_start(*(text.partition(ASKED)[2].partition(SAID)[0] for text in texts)).strip()


def prompt_keys(store: Store, end: list[int]) -> Keys:
    """`end` is `question_end` as ids. The cache keeps the hashes, so only a first start reads examples."""
    mark = np.array(end, np.int32).tobytes()
    file = store.path.with_name(f"prompts-{hashlib.sha256(mark).hexdigest()[:32]}.bin")
    with suppress(OSError, ValueError):
        return np.fromfile(file, "<u8").reshape(len(store), 3)
    hashes = bytearray()
    for example in store:
        for text in _texts(example, mark):
            hashes += hashlib.blake2b(text, digest_size=8).digest()
    if store.path.is_relative_to(cache_folder()):  # and not into a run folder
        with suppress(OSError, StorageError), staged(file) as stage:  # a cache may be read-only
            stage.write_bytes(hashes)
    return np.frombuffer(hashes, "<u8").reshape(len(store), 3)


def _texts(example: Example, end: bytes) -> tuple[bytes, bytes, bytes]:
    """An example without a prompt, such as a classifier's, is its own."""
    sides = [side for part in example.parts for side in (part.context, part.ids) if side is not None]
    whole, asked = b"".join(side.tobytes() for side in sides), example.prompt
    prompt = whole if asked is None else asked.tobytes()
    if end and end in prompt:
        return prompt.partition(end)[0], prompt.rpartition(end)[0], whole
    return prompt, prompt, whole


def count_trained(trained: Keys, evaluated: Keys) -> tuple[NDArray[np.intp], int]:
    """The evaluated examples whose prompt is trained on, and how many are trained on just as they are."""
    asked = np.isin(evaluated[:, PROMPT], trained[:, [OPENING, PROMPT]])
    return np.flatnonzero(asked), int(np.isin(evaluated[:, WHOLE], trained[:, WHOLE]).sum())
