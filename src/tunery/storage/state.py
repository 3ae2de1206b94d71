"""Training state as JSON and safetensors, so that opening a checkpoint runs no code."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from tunery.core.errors import StorageError
from tunery.storage.damage import FILES, PARTS, STATE, STATE_JSON, STATE_TENSORS, WEIGHTS, sizes
from tunery.storage.parts import read_parts
from tunery.storage.staging import write_text

_TENSOR, _PARTS = "$tensor", "$parts"


def is_sharded(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "to_local")


def sharded_tensors(state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Those that `write_state` leaves to all processes, under the names by which it points to them."""
    found: dict[str, torch.Tensor] = {}
    _plain(state, "", found.setdefault)
    return {path: tensor for path, tensor in found.items() if is_sharded(tensor)}


def _plain(value: object, path: str, stand_in: Callable[[str, torch.Tensor], object]) -> Any:
    if isinstance(value, torch.Tensor):
        return stand_in(path, value)
    if isinstance(value, Mapping):
        return {key: _plain(item, f"{path}/{key}", stand_in) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, f"{path}/{index}", stand_in) for index, item in enumerate(value)]
    return value


def write_state(state: Mapping[str, Any], folder: Path) -> None:
    """`state` nests dicts (with text keys), lists, tensors and plain values."""
    tensors: dict[str, torch.Tensor] = {}
    storages: set[int] = set()

    def pointer(path: str, value: torch.Tensor) -> dict[str, str]:
        if is_sharded(value):
            return {_PARTS: path}
        tensor = value.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        tensors[path] = tensor.clone() if storage in storages else tensor  # safetensors shares nothing
        storages.add(storage)
        return {_TENSOR: path}

    to_come = {WEIGHTS: (folder.parent / WEIGHTS).is_dir(), STATE: sharded_tensors(state)}
    files = sizes(folder.parent) | {f"{name}/{PARTS}": None for name in to_come if to_come[name]}
    text = json.dumps(_plain({**state, FILES: files}, "", pointer))
    folder.mkdir()
    (folder / "state.json").write_text(text, encoding="utf-8")
    save_file(tensors, folder / "tensors.safetensors")


def amend_state(checkpoint: Path, changes: Mapping[str, Any]) -> None:
    """Change plain values, in one move and without writing the weights again."""
    file = checkpoint / STATE_JSON
    write_text(file, json.dumps({**json.loads(file.read_bytes()), **changes}))


def read_state(checkpoint: Path, mapped: bool = False) -> dict[str, Any]:
    """With `mapped`, tensors take no memory, and the caller copies what it keeps of them.

    Those that are in parts are then read as they are indexed.
    """
    in_parts = read_parts(checkpoint / STATE).tensors if (checkpoint / STATE / PARTS).exists() else {}
    try:
        with safe_open(checkpoint / STATE_TENSORS, "pt") as file:

            def restore(entry: dict[str, Any]) -> Any:
                if _PARTS in entry:
                    return in_parts[entry[_PARTS]] if mapped else in_parts[entry[_PARTS]][...]
                if _TENSOR not in entry:
                    return entry
                tensor = file.get_tensor(entry[_TENSOR])
                return tensor if mapped else tensor.clone()  # rotation will delete the file that it maps

            return json.loads((checkpoint / STATE_JSON).read_text(encoding="utf-8"), object_hook=restore)
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise StorageError(f"The training state in {checkpoint / STATE} cannot be read: {error}") from error
