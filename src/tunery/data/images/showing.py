"""Images as logs, predictions and rewards get them."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from tunery.core.images import Album, images_in
from tunery.core.metric import Record
from tunery.core.types import Ids, Tokenizer
from tunery.data.schema.images import MARK, SLOT, TAG

SHOWN = re.compile(r"<image ([0-9a-f]{15}): [\d,]+ tokens>")
_BASE64 = re.compile(r"data:image/[^,\s]{0,80},[\w+/=%-]+|\A(iVBORw0KGg|/9j/|UklGR|R0lGOD)[\w+/=-]{32,}\Z")


def readable(tokenizer: Tokenizer, ids: Ids, **options: bool) -> str:
    """`tokenizer.decode`, with a few words that name each image in the place of its placeholders."""
    text, start = "", 0
    for key, places in images_in(ids := np.asarray(ids)):
        text += tokenizer.decode(ids[start : places[0]].tolist(), **options)
        text += f"<image {key:015x}: {len(places):,} tokens>"
        start = places[-1] + 1
    return text + tokenizer.decode(ids[start:].tolist(), **options)


def with_pictures(records: Sequence[Record], album: Album) -> list[Record]:
    """Each with its example's pictures as the column `images`."""
    picture = cache(lambda key: album.picture(int(key, 16)))
    return [
        {**r, "columns": {**r.get("columns", {}), "images": list(map(picture, r.get("images", ())))}}
        for r in records
    ]


def with_tags(value: object) -> Any:
    """JSON with `TAG` for each mark, and for each image that it spells out."""
    if isinstance(value, dict):
        return {key: with_tags(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(with_tags, value))
    return _BASE64.sub(TAG, MARK.sub(TAG, value).replace(SLOT, TAG)) if isinstance(value, str) else value
