"""Training state as JSON and safetensors, so that opening a checkpoint runs no code."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from tunery.core.errors import StorageError
from tunery.storage.damage import FILES, STATE, STATE_JSON, STATE_TENSORS, sizes
from tunery.storage.staging import write_text

_TENSOR = "$tensor"


def write_state(state: Mapping[str, Any], folder: Path) -> None:
    """`state` nests dicts (with text keys), lists, tensors and plain values."""
    tensors: dict[str, torch.Tensor] = {}
    storages: set[int] = set()

    def plain(value: object, path: str) -> Any:
        if isinstance(value, torch.Tensor):
            tensor = value.detach().cpu().contiguous()
            storage = tensor.untyped_storage().data_ptr()
            tensors[path] = tensor.clone() if storage in storages else tensor  # safetensors shares nothing
            storages.add(storage)
            return {_TENSOR: path}
        if isinstance(value, Mapping):
            return {key: plain(item, f"{path}/{key}") for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item, f"{path}/{index}") for index, item in enumerate(value)]
        return value

    text = json.dumps(plain({**state, FILES: sizes(folder.parent)}, ""))
    folder.mkdir()
    (folder / "state.json").write_text(text, encoding="utf-8")
    save_file(tensors, folder / "tensors.safetensors")


def amend_state(checkpoint: Path, changes: Mapping[str, Any]) -> None:
    """Change plain values, in one move and without writing the weights again."""
    file = checkpoint / STATE_JSON
    write_text(file, json.dumps({**json.loads(file.read_bytes()), **changes}))


def read_state(checkpoint: Path, mapped: bool = False) -> dict[str, Any]:
    """With `mapped`, tensors take no memory, and the caller copies what it keeps of them."""
    try:
        with safe_open(checkpoint / STATE_TENSORS, "pt") as file:

            def restore(entry: dict[str, Any]) -> Any:
                if _TENSOR not in entry:
                    return entry
                tensor = file.get_tensor(entry[_TENSOR])
                return tensor if mapped else tensor.clone()  # rotation will delete the file that it maps

            return json.loads((checkpoint / STATE_JSON).read_text(encoding="utf-8"), object_hook=restore)
    except (OSError, ValueError, SafetensorError) as error:
        raise StorageError(f"The training state in {checkpoint / STATE} cannot be read: {error}") from error
