"""A model's folder by its content, as a commit pins one on the hub."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

from tunery.storage.damage import WEIGHTS


def model_digest(folder: Path) -> str:
    """Of the config and the weights. A run has its own copy of the tokenizer."""
    weights = [*folder.glob("*model*.safetensors")] or [*folder.glob("*model*.bin")]
    weights += folder.glob(f"{WEIGHTS}/part-*.safetensors")
    files = sorted([*folder.glob("config.json"), *folder.glob("adapter_config.json"), *weights])
    with ThreadPoolExecutor(8) as pool:
        return hashlib.sha256(b"".join(pool.map(_file_digest, files))).hexdigest()


def _file_digest(file: Path) -> bytes:
    found = file.stat()
    return _read(file, (found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns))


@lru_cache(4096)
def _read(file: Path, version: tuple[int, ...]) -> bytes:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").digest()
