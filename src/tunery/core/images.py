"""How a sequence of ids holds images.

A model's placeholder id is the same for every picture. Here an image's placeholders are negative, and spell
a digest of its content instead. So whatever compares ids (the prefix tree, the sampler, evaluation, the
search for repeats) tells images apart, and a tokenizer that is given them raises.
"""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tunery.core.types import Ids

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

_HALF = 2**30
KEYS = _HALF**2
"""An image's key is a digest of its content, below this."""


class Placed(NamedTuple):
    key: int
    places: NDArray[np.int64]
    """Of its placeholders. A processor may put other tokens between an image's tiles."""


class Album(Protocol):
    """The images that a job's ids name."""

    def picture(self, key: int) -> "Image":
        """Upright and in RGB."""
        ...

    def inputs(self, key: int) -> Mapping[str, "Tensor"]:
        """What the model's processor makes of this image alone, such as `pixel_values`."""
        ...

    def prefetch(self, keys: Iterable[int]) -> None:
        """Start to decode these in the background, as they will be asked for soon. It may skip some."""
        ...


def image_ids(key: int, count: int) -> Ids:
    """The `count` placeholders of an image, at least two. The first differs in range from the others."""
    high, low = divmod(key, _HALF)
    return np.array([-1 - _HALF - high, *[-1 - low] * (count - 1)], np.int32)


def images_in(ids: Ids) -> list[Placed]:
    places = np.flatnonzero(ids < 0)
    starts = np.flatnonzero(ids[places] < -_HALF)
    return [
        Placed((-1 - _HALF - int(ids[own[0]])) * _HALF + (-1 - int(ids[own[1]])), own)
        for own in np.split(places, starts)[1:]
    ]


def image_keys(ids: Ids) -> list[int]:
    return [image.key for image in images_in(ids)]


def whole_images(ids: Ids, length: int) -> int:
    """The greatest length up to `length` that does not end between two placeholders of one image."""
    later = ids[length:][ids[length:] < 0]
    if not len(later) or later[0] < -_HALF:
        return length
    return int(np.flatnonzero(ids[:length] < -_HALF)[-1])
