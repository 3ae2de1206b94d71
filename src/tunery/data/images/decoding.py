"""From an image file's bytes to the picture that a person sees in it: upright, opaque and in RGB."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from tunery.data.schema.messages import RowError

MAX_PIXELS = 89_000_000
"""About where Pillow begins to suspect a decompression bomb."""
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")  # none runs a program
_TOO_LARGE = f"it has over {MAX_PIXELS:,} pixels. Scale it down."
_ON_ITS_SIDE = (5, 6, 7, 8)


def decode(data: bytes) -> Image.Image:
    """Of an animation or several pages, the first."""
    with _opened(data) as image:
        return _plain(image)


def measure(data: bytes) -> tuple[int, int]:
    """The size that `decode` gives. The whole file is read, so that a damaged one is found now."""
    with _opened(data) as image:
        if image.format not in ("JPEG", "MPO"):
            return _plain(image).size
        width, height = image.size
        image.draft(None, (1, 1))  # an eighth of each side, which is several times as fast
        image.load()
        turned = image.getexif().get(ExifTags.Base.Orientation) in _ON_ITS_SIDE
        return (height, width) if turned else (width, height)


def as_file(image: Image.Image) -> bytes:
    """Without loss."""
    with _explained():
        _check_size(image)
        plain = _plain(image)
        plain.info.clear()
        plain.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    Image.init()
    known = [name for name in _FORMATS if name in Image.OPEN]
    with _explained(), Image.open(io.BytesIO(data), formats=known) as image:
        _check_size(image)
        yield image


def _check_size(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise RowError(_TOO_LARGE)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (RowError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise RowError(_TOO_LARGE) from error
    except UnidentifiedImageError as error:
        raise RowError("it is no image of a known format. Convert it to PNG or JPEG.") from error
    except Exception as error:  # each of Pillow's decoders fails in ways of its own
        raise RowError(f"it is damaged ({error}). Replace it.") from error


def _plain(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # converting would clip all above 255 to white
        values = np.nan_to_num(np.asarray(image, np.float32))
        top = values.max()
        white = 65535 if image.mode.startswith("I;16") or top > 255 else 255 if top > 1 else 1
        image = Image.fromarray((values.clip(0) * (255 / max(white, top))).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
