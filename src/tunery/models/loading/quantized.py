"""Checkpoints that are stored quantized: which can be trained, and the weights that their files stand for.

`transformers` decides by the GPU that it finds whether to dequantize, or to run kernels from the hub. So it
is given plain weights and a plain config. Only bitsandbytes' 4 bits may stay as they are, under LoRA.
"""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from tunery.core.errors import ModelError
from tunery.core.imports import require
from tunery.models.loading.locating import ModelRef, explained
from tunery.models.loading.tensors import Stored, stored_tensors

BNB4, BNB8, FP8, MXFP4 = "bitsandbytes' 4 bits", "bitsandbytes' 8 bits", "FP8", "MXFP4"
SCALES = re.compile(r"[._](weight_scale(_inv)?|scale_inv|qweight|weight_packed|SCB|absmax|proj_scales)$")
"""Tensors that only a quantized checkpoint has."""
ORIGINAL = "Give the model that it was made from, which its card names"

_KINDS = {"fp8": FP8, "mxfp8": FP8, "fbgemm_fp8": FP8, "mxfp4": MXFP4}
_BNB4_PART = re.compile(r"(.+)\.((?:nested_)?(?:absmax|quant_map)|quant_state\.bitsandbytes__\w+)")
# They say how a server rounds activations or lays weights out, and training does neither.
_FOR_SERVING = re.compile(r"[._]((activation|input|output|k|v|kv)_scale|qscale_act|weight_format)$")


@dataclass(frozen=True)
class Quantization:
    kind: str
    settings: dict[str, Any]
    """The `quantization_config`."""


def quantization_of(ref: ModelRef) -> Quantization | None:
    """Of a model, or of an adapter's base. A kind that cannot be read is refused."""
    if ref.base:
        return quantization_of(ref.base)
    with explained(ref.name):
        file = ref.file("config.json")
        config = json.loads(file.read_bytes()) if file else {}
        found = config.get("quantization_config") or (config.get("text_config") or {}).get(
            "quantization_config"
        )
        if not found:
            return None
        if kind := _kind(found):
            return Quantization(kind, found)
    method = found.get("quant_method") or "a method that its config.json does not name"
    raise ModelError(
        f"{ref.name} is quantized with {method!s:.60}, and tunery reads only bitsandbytes, FP8 and MXFP4. "
        f"{ORIGINAL}. To train that in little memory, add --lora --quantize 4bit."
    )


def _kind(settings: dict[str, Any]) -> str | None:
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return BNB4 if settings.get("load_in_4bit") else BNB8
    method = str(settings.get("quant_method")).lower()
    if method == "compressed-tensors":
        # A transform rotates activations at run time, and sparse weights are packed.
        sparse = (settings.get("sparsity_config") or {}).get("format", "dense") != "dense"
        plain = not (sparse or settings.get("transform_config"))
        return FP8 if plain and settings.get("format") == "float-quantized" else None
    return _KINDS.get(method)


def without_quantization(config: PreTrainedConfig) -> PreTrainedConfig:
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    return config


def is_stored_in_4_bits(ref: ModelRef) -> bool:
    found = quantization_of(ref)
    return found is not None and found.kind == BNB4


def stays_in_4_bits(ref: ModelRef) -> bool:
    """Whether the model can run on the 4-bit weights of its files.

    Not under an adapter that is merged, which they would round away. Nor can fused experts hold them,
    and bytes that were stored as floats, for FSDP, would be cast like any other weight.
    """
    if ref.base or not is_stored_in_4_bits(ref):
        return False
    with explained(ref.name):
        stored = stored_tensors(ref)
    packed = [name for name in stored if f"{name}.absmax" in stored]
    return all(".experts." not in name and stored[name].get_dtype() == "U8" for name in packed)


@dataclass(frozen=True)
class _Deferred:
    """Like a slice of a file, so that a loader holds only the weights that it is working on."""

    compute: Callable[[], Tensor]
    transposed: bool = False

    def __getitem__(self, index: Any) -> Tensor:
        weight = self.compute()
        return (weight.T.contiguous() if self.transposed else weight)[index]


def dequantized(ref: ModelRef, quantization: Quantization, transposed: Collection[str] = ()) -> Stored:
    """The tensors of the same model unquantized. `transposed` are the weights of GPT-2's kind of layer."""
    stored = {name: part for name, part in stored_tensors(ref).items() if not _FOR_SERVING.search(name)}
    if not stored:
        raise ModelError(f"{ref.name} is quantized, and has no safetensors files. {ORIGINAL}.")
    found = _READERS[quantization.kind](stored, quantization.settings)
    for name, part in stored.items():
        packed = part.get_dtype().startswith("F8") or (part.get_dtype()[1:] == "8" and "weight" in name)
        if packed or SCALES.search(name):
            raise ModelError(
                f"{ref.name} is stored in {quantization.kind}, but {name} is not laid out as tunery knows "
                f"it, or lacks its scale or weight. {ORIGINAL}."
            )
    turned = transposed if quantization.kind in (BNB4, BNB8) else ()
    return stored | {name: _Deferred(compute, name in turned) for name, compute in found.items()}


# Each reader takes the tensors that it knows out of `stored`, and gives the weights that they make.
_Weights = dict[str, Callable[[], Tensor]]


def _read_bnb4(stored: Stored, settings: dict[str, Any]) -> _Weights:
    functional = require("bitsandbytes", "bitsandbytes").functional

    def weight(packed: Tensor, parts: Stored) -> Tensor:
        tensors = {name: part[...] for name, part in parts.items()}
        state = functional.QuantState.from_dict(tensors, torch.device("cpu"))
        state.dtype = torch.float32  # its layers do not round to the type that they were quantized from
        return functional.dequantize_4bit(packed[...].view(torch.uint8).view(-1, 1), state)

    states: dict[str, Stored] = {}
    for match in filter(None, map(_BNB4_PART.fullmatch, list(stored))):
        if match[1] in stored:
            states.setdefault(match[1], {})[match[2]] = stored.pop(match[0])
    return {name: partial(weight, stored.pop(name), parts) for name, parts in states.items()}


def _read_bnb8(stored: Stored, settings: dict[str, Any]) -> _Weights:
    # Its own layers quantize activations by the batch's outliers, so results would depend on the micro-batch.
    def weight(values: Tensor, largest: Tensor) -> Tensor:
        return values[...] * (largest[...].float()[:, None] / 127)

    layers = [name.removesuffix(".weight") for name in stored if name.endswith(".weight")]
    return {
        f"{layer}.weight": partial(weight, stored.pop(f"{layer}.weight"), stored.pop(f"{layer}.SCB"))
        for layer in layers
        if f"{layer}.SCB" in stored
    }


def _read_fp8(stored: Stored, settings: dict[str, Any]) -> _Weights:
    groups = (settings.get("config_groups") or {}).values()
    blocks = [settings.get("weight_block_size"), *(g["weights"].get("block_structure") for g in groups)]
    block = next(filter(None, blocks), (None, None))
    found: _Weights = {}
    for name in [name for name, part in stored.items() if part.get_dtype().startswith(("F8_E4", "F8_E5"))]:
        layer = name.removesuffix(".weight")
        usual = (f"{name}_scale_inv", f"{name}_scale", f"{layer}.scale", f"{layer}.qscale_weight")
        scale = next((one for one in usual if one in stored), None)
        if scale and (spans := _spans(stored[name].get_shape(), stored[scale].get_shape(), block)):
            found[name] = partial(_scaled, stored.pop(name), stored.pop(scale), spans)
    return found


def _spans(shape: list[int], grid: list[int], block: Any) -> list[int] | None:
    """How many weights share a scale along each axis. The last block of an axis may be a partial one."""
    if not 2 <= len(shape) >= len(grid):
        return None
    grid = grid + [1] * (len(shape) - len(grid))
    spans = []
    for size, count, stated in zip(shape, grid, [None] * (len(shape) - 2) + list(block), strict=True):
        if stated and count == -(-size // stated):
            spans.append(stated)
        elif size % count == 0 and (not stated or count in (1, size)):
            spans.append(size // count)
        else:
            return None
    return spans


def _scaled(values: Tensor, scales: Tensor, spans: list[int]) -> Tensor:
    weight, scale = values[...].float(), scales[...]
    scale = (scale.float() - 127).exp2() if scale.dtype == torch.uint8 else scale.float()  # an exponent
    scale = scale.reshape(*scale.shape, *[1] * (weight.ndim - scale.ndim))
    for axis, span in enumerate(spans):
        if scale.shape[axis] > 1:
            scale = scale.index_select(axis, torch.arange(weight.shape[axis]) // span)
    return weight.mul_(scale)


def _read_mxfp4(stored: Stored, settings: dict[str, Any]) -> _Weights:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def weight(blocks: Tensor, scales: Tensor) -> Tensor:
        return convert_moe_packed_tensors(blocks[...], scales[...], dtype=torch.bfloat16)  # which is exact

    names = [name.removesuffix("_blocks") for name in stored if name.endswith("_blocks")]
    return {
        name: partial(weight, stored.pop(f"{name}_blocks"), stored.pop(f"{name}_scales"))
        for name in names
        if f"{name}_scales" in stored
    }


_READERS = {BNB4: _read_bnb4, BNB8: _read_bnb8, FP8: _read_fp8, MXFP4: _read_mxfp4}
