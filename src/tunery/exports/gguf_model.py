"""A Llama or Qwen model as a GGUF file, and back."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tunery.core.errors import ModelError
from tunery.core.imports import require
from tunery.exports.gguf_vocabulary import fit_to_model, read_stops, read_tokenizer
from tunery.models.loading.pretrained import eos_ids

FAMILIES = ("llama", "qwen2", "qwen3")
"""Named alike by `transformers` and GGUF."""

_SETTINGS = {
    "vocab_size": "vocab_size",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_ROPE = {
    "rope.freq_base": ("rope_theta", float),
    "rope.scaling.type": ("rope_type", str),
    "rope.scaling.factor": ("factor", float),
    "rope.scaling.original_context_length": ("original_max_position_embeddings", int),
}
_HEAD_SIZES = ("attention.key_length", "attention.value_length", "rope.dimension_count")
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale": None}
_ROPE_FACTORS = "rope_freqs.weight"


def refuse_unless_supported(config: PreTrainedConfig, auto_class: type) -> None:
    if getattr(config, "vision_config", None):
        raise ModelError(
            "format: tunery writes no projector (mmproj) in GGUF, and without one this model would read no "
            "images. Export with --format hf; llama.cpp's convert_hf_to_gguf.py may take that folder, and "
            "writes the projector with --mmproj."
        )
    if problem := _problem(config, auto_class):
        raise ModelError(
            f"format: GGUF is for text generators of the Llama, Qwen2 and Qwen3 families, and this model "
            f"{problem}. Export with --format hf; llama.cpp's convert_hf_to_gguf.py may take that folder."
        )
    require("gguf", "gguf")


def _problem(config: PreTrainedConfig, auto_class: type) -> str | None:
    if config.model_type not in FAMILIES:
        return f"is of the {config.model_type} family"
    if auto_class is not AutoModelForCausalLM:
        return "does not generate text"
    if config.hidden_act != "silu":
        return f"has the activation {config.hidden_act}"
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        return "has sliding-window layers"
    if config.model_type == "qwen3" and config.attention_bias:
        return "has attention biases"
    rope = config.rope_parameters
    known = ("default", "linear", "yarn", *(["llama3"] if config.model_type == "llama" else []))
    if rope["rope_type"] not in known:
        return f"has {rope['rope_type']} rope scaling"
    if tuned := [key for key, usual in _YARN_DEFAULTS.items() if rope.get(key) not in (None, usual)]:
        return f"sets {tuned[0]} in its rope scaling"
    return None


def _ggml(dtype: str) -> str:
    return dtype.upper().replace("FP", "F")


def write_gguf(
    model: PreTrainedModel, tokenizer_metadata: Mapping[str, Any], file: Path, dtype: str, name: str
) -> None:
    gguf, config = require("gguf", "gguf"), model.config
    writer = gguf.GGUFWriter(file, config.model_type)
    writer.add_name(name)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == "fp32" else f"MOSTLY_{_ggml(dtype)}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    metadata = {f"{config.model_type}.{key}": value for key, value in _describe(config).items()}
    metadata |= fit_to_model(tokenizer_metadata, config.vocab_size, eos_ids(model))
    for key, value in metadata.items():
        unsigned = type(value) is int  # llama.cpp insists, and the package would choose a signed type
        kind = gguf.GGUFValueType.UINT32 if unsigned else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for key, tensor in _tensors(model):
        # Vectors stay exact, and q8_0 works on blocks of 32 along a row.
        own = "fp32" if tensor.ndim == 1 else "fp16" if dtype == "q8_0" and tensor.shape[1] % 32 else dtype
        kind = gguf.GGMLQuantizationType[_ggml(own)]
        writer.add_tensor(key, gguf.quantize(tensor.detach().float().numpy(), kind), raw_dtype=kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def read_gguf(file: Path, dtype: torch.dtype) -> tuple[Any, Any]:
    """The model and the tokenizer, from the file alone. `transformers`' own reader drops rope scaling."""
    gguf = require("gguf", "gguf")
    reader = gguf.GGUFReader(file)
    metadata = {key: field.contents() for key, field in reader.fields.items()}
    tensors = {
        tensor.name: torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type), dtype=dtype)
        for tensor in reader.tensors
    }
    family = metadata["general.architecture"]
    own = {key.removeprefix(f"{family}."): value for key, value in metadata.items()}
    config = AutoConfig.for_model(
        family,
        **{setting: own[key] for key, setting in _SETTINGS.items()},
        head_dim=own[_HEAD_SIZES[0]],
        rope_parameters={setting: own[key] for key, (setting, _) in _ROPE.items() if key in own},
        attention_bias="blk.0.attn_output.bias" in tensors,
        mlp_bias="blk.0.ffn_up.bias" in tensors,
        tie_word_embeddings="output.weight" not in tensors,
    )
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(config)
    state = {
        name: _reorder(tensors.pop(key), key, config, to_gguf=False) for name, key in _names(empty).items()
    }
    model = type(empty).from_pretrained(None, config=config, state_dict=state, dtype=dtype)
    model.model.rotary_emb.inv_freq /= tensors.get(_ROPE_FACTORS, 1)
    model.generation_config.eos_token_id = read_stops(metadata)
    return model, read_tokenizer(metadata)


def _describe(config: PreTrainedConfig) -> dict[str, Any]:
    rope = config.rope_parameters
    if rope["rope_type"] not in ("linear", "yarn"):  # Llama 3's scaling is a tensor
        rope = {"rope_theta": rope["rope_theta"]}
    return (
        {key: getattr(config, setting) for key, setting in _SETTINGS.items()}
        | dict.fromkeys(_HEAD_SIZES, _head_size(config))
        | {key: kind(rope[setting]) for key, (setting, kind) in _ROPE.items() if rope.get(setting)}
    )


def _tensors(model: PreTrainedModel) -> Iterator[tuple[str, torch.Tensor]]:
    config = model.config
    for name, key in _names(model).items():
        yield key, _reorder(model.get_parameter(name), key, config, to_gguf=True)
    if config.rope_parameters["rope_type"] == "llama3":
        size = _head_size(config)
        unscaled = config.rope_parameters["rope_theta"] ** (-torch.arange(0, size, 2) / size)
        yield _ROPE_FACTORS, unscaled / ROPE_INIT_FUNCTIONS["llama3"](config)[0]


def _names(model: PreTrainedModel) -> dict[str, str]:
    """GGUF's name for each parameter. A tied head is not listed, and llama.cpp then uses the embeddings."""
    gguf, config = require("gguf", "gguf"), model.config
    known = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    return {name: known.get_name(name, (".weight", ".bias")) for name, _ in model.named_parameters()}


def _reorder(tensor: torch.Tensor, key: str, config: PreTrainedConfig, to_gguf: bool) -> torch.Tensor:
    """`transformers` rotates a head's two halves together. For Llama, llama.cpp rotates neighbouring rows."""
    if config.model_type != "llama" or not (".attn_q." in key or ".attn_k." in key):
        return tensor
    half = _head_size(config) // 2
    return tensor.unflatten(0, (-1, 2, half) if to_gguf else (-1, half, 2)).transpose(1, 2).flatten(0, 2)


def _head_size(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
