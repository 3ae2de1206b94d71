"""Checking an output path before any work is done."""

import os
from contextlib import suppress
from pathlib import Path

from tunery.core.errors import StorageError

_STAGING = "..staged-01234567"
"""What a name grows by while it is written."""


def output_path(value: str | os.PathLike[str], flag: str) -> Path:
    """`value` resolved, unless the system refuses it. Nothing is created, so writing may still fail."""
    try:
        path = Path(value).expanduser().resolve()
        with suppress(FileNotFoundError):
            path.stat()
        # The system checks a name only where its folder exists.
        folder = next(filter(Path.exists, path.parents), path)
        *folders, name = path.relative_to(folder).parts or ("",)
        for each in (*folders, name + _STAGING):
            with suppress(FileNotFoundError):
                (folder / each).stat()
    except (OSError, RuntimeError, ValueError) as error:  # also an unknown ~user, a link loop or a NUL
        reason = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise StorageError(f"Cannot write {os.fspath(value):.300}: {reason}. Give another {flag}.") from error
    return path
