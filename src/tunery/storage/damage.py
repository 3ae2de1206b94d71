"""Whether a checkpoint is intact. Ours are written atomically, but a copy or a disk can truncate a file."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

STATE = "state"
STATE_JSON, STATE_TENSORS = f"{STATE}/state.json", f"{STATE}/tensors.safetensors"
FILES = "files"
"""The key under which a checkpoint's state lists its other files, with their sizes."""
WEIGHTS, PARTS = "weights", "parts.json"
"""A sharded run's processes write parts to `WEIGHTS` and to `STATE`. In each, `PARTS` lists them."""


def sizes(folder: Path) -> dict[str, int]:
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}


def damage(checkpoint: Path, to_resume: bool = False) -> str | None:
    """The first file that is missing or truncated. Only a resume needs the training state."""
    expected = _expected(checkpoint)
    if to_resume:
        expected = {STATE_JSON: None, STATE_TENSORS: None, **expected}
    else:
        expected = {name: size for name, size in expected.items() if not name.startswith(f"{STATE}/")}
    for name, size in {**expected, **_parts(checkpoint, expected)}.items():
        if not (checkpoint / name).is_file():
            return f"{checkpoint / name} is missing"
        if not _is_whole(checkpoint / name, size):
            return f"{checkpoint / name} is truncated or damaged"
    return None


def in_parts(checkpoint: Path) -> bool:
    """Whether a sharded run wrote it."""
    return any((checkpoint / folder / PARTS).is_file() for folder in (WEIGHTS, STATE))


def _parts(checkpoint: Path, expected: Iterable[str]) -> dict[str, None]:
    found: dict[str, None] = {}
    for index in (Path(name) for name in expected if Path(name).name == PARTS):
        with suppress(OSError, ValueError, KeyError, TypeError):  # the index itself is checked first
            files = json.loads((checkpoint / index).read_bytes())[FILES]
            found |= {(index.parent / file).as_posix(): None for file in files}
    return found


def _expected(checkpoint: Path) -> Mapping[str, int | None]:
    with suppress(OSError, ValueError, KeyError):
        return json.loads((checkpoint / STATE_JSON).read_bytes())[FILES]
    # Without a list, it should have the run's tokenizer, a config, weights, and what the others have.
    adapter = any(checkpoint.glob("adapter_*"))
    names = ["adapter_config.json" if adapter else "config.json"]
    names += [path.name for path in checkpoint.parent.glob("step-*/*_config.json")]
    try:
        names += json.loads((checkpoint / "model.safetensors.index.json").read_bytes())["weight_map"].values()
    except (OSError, ValueError):
        whole = "adapter_model.safetensors" if adapter else "model.safetensors"
        names.append(f"{WEIGHTS}/{PARTS}" if (checkpoint / WEIGHTS).is_dir() else whole)
    return dict.fromkeys(names) | sizes(checkpoint.parent.parent / "tokenizer")


def _is_whole(file: Path, size: int | None) -> bool:
    """A config that has been edited by hand is intact."""
    try:
        if file.suffix == ".safetensors":
            with safe_open(file, "numpy"):  # it checks the length against the header
                return True
        if file.suffix == ".json" and file.stat().st_size != size:
            return json.loads(file.read_bytes()) is not None
        return file.stat().st_size >= (size or 0)
    except (OSError, ValueError, SafetensorError):
        return False
