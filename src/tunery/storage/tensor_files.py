"""Writing safetensors a little at a time. The library's own writers need all of a file's tensors at once."""

import json
from collections.abc import Iterator, Mapping
from typing import BinaryIO

import torch

# fmt: off
TYPES = {
    "I64": torch.int64, "F64": torch.float64, "F32": torch.float32, "I32": torch.int32,
    "BF16": torch.bfloat16, "F16": torch.float16, "I16": torch.int16, "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2, "I8": torch.int8, "U8": torch.uint8, "BOOL": torch.bool,
}
"""The widest first, as in a file, so that every tensor is aligned."""
# fmt: on
TYPE_NAMES = {dtype: name for name, dtype in TYPES.items()}
_CHUNK = 2**23


def write_header(file: BinaryIO, tensors: Mapping[str, torch.Tensor], **metadata: str) -> dict[str, int]:
    """Where in the file each tensor belongs. Only their shapes and types are read."""
    header: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    starts, end, order = {}, 0, list(TYPE_NAMES)
    for name in sorted(tensors, key=lambda name: (order.index(tensors[name].dtype), name)):
        tensor = tensors[name]
        starts[name], end = end, end + tensor.nbytes
        header[name] = {
            "dtype": TYPE_NAMES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [starts[name], end],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    return {name: 8 + len(text) + start for name, start in starts.items()}


def chunks(tensor: torch.Tensor) -> Iterator[memoryview]:
    """Its bytes, from whatever device or mapped file holds them."""
    for chunk in tensor.detach().reshape(-1).view(torch.uint8).split(_CHUNK):
        yield chunk.to("cpu", copy=True).numpy().data
