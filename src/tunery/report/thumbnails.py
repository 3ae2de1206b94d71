"""Small copies of the images in a run's prompts, for a page that needs no other file."""

import base64
import io
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from tunery.core.errors import TuneryError
from tunery.data.images.decoding import decode
from tunery.data.images.showing import SHOWN
from tunery.data.store.store import Store

_SIDE = 192
_MOST = 8  # for one prompt


class Thumbnails:
    def __init__(self, run: Path) -> None:
        self._run = run

    def of(self, prompt: object) -> list[str]:
        """Data URIs. A folder that was copied without its examples has none."""
        found = []
        for key in (int(text, 16) for text in SHOWN.findall(str(prompt))[:_MOST]):
            with suppress(TuneryError, StopIteration):
                image = decode(next(store for store in self._stores if store.has_image(key)).image(key))
                image.thumbnail((_SIDE, _SIDE))
                image.save(file := io.BytesIO(), "JPEG", quality=85)
                found.append("data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode())
        return found

    @cached_property
    def _stores(self) -> list[Store]:
        return list(map(Store, sorted(self._run.glob("examples/*.arrow"))))
