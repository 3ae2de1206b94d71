"""Where an image's bytes come from: a file, a data URI or a URL."""

import base64
import hashlib
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from urllib.parse import unquote_to_bytes
from urllib.request import Request, url2pathname, urlopen

from tunery.core.images import KEYS
from tunery.data.schema.messages import RowError

MAX_BYTES = 2**27
SECONDS = 30.0
"""For one download."""
_TOO_LARGE = f"it is over the limit of {MAX_BYTES >> 20} MiB. Scale it down."

Named = tuple[int | None, str]
"""An image's path as a row has it, after the number of the row's file among its source's, if it has one."""


def key_of(data: bytes) -> int:
    if len(data) > MAX_BYTES:
        raise RowError(_TOO_LARGE)
    return int.from_bytes(hashlib.sha256(data).digest()) % KEYS


def read_file(named: Named, files: Sequence[str]) -> bytes:
    """A relative path starts beside the row's file, or failing that in the working directory."""
    number, name = named
    try:
        path = Path(url2pathname(name[7:]) if name.startswith("file://") else name).expanduser()
        beside = path.absolute() if number is None else Path(files[number]).parent / path
        if (found := next((one for one in (beside, path) if one.is_file()), None)) is None:
            raise RowError(f"there is no file {str(beside)[:300]}. Fix the path.")
        if found.stat().st_size > MAX_BYTES:
            raise RowError(_TOO_LARGE)
        return found.read_bytes()
    except RowError:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise RowError(f"its file cannot be read ({reason}). Give a path, or a data URI.") from error


def keys_now(paths: Iterable[Named], files: Sequence[str]) -> list[int | None]:
    """What these files hold now; None for one that cannot be read."""

    def key(named: Named) -> int | None:
        with suppress(RowError):
            return key_of(read_file(named, files))
        return None

    return list(map(key, paths))


def read_data_uri(uri: str) -> bytes:
    head, _, body = uri.partition(",")
    try:
        return base64.b64decode(body + "==", b"-_") if head.endswith("base64") else unquote_to_bytes(body)
    except ValueError as error:
        raise RowError(f"its base64 is damaged ({error}). Encode it again.") from error


def download(address: str) -> bytes:
    data, deadline = bytearray(), time.monotonic() + SECONDS
    try:
        with urlopen(Request(address, headers={"User-Agent": "tunery"}), timeout=SECONDS) as response:
            while len(data) <= MAX_BYTES and (piece := response.read1(2**20)):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it takes over {SECONDS:g} seconds")
                data += piece
    except (OSError, ValueError, HTTPException) as error:
        raise RowError(f"it cannot be fetched ({error}). Fix the URL, or give a file.") from error
    return bytes(data)
