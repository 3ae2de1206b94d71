"""Tiny models with layers that carry state. Importing this makes them families of the `tiny` fixture."""

from functools import cache

import torch
from safetensors.torch import load_file, save_file
from tiny_experts import EXPERTS
from tiny_models import DECODER, FAMILIES, WORDS, chat_rows

_TEXT = {**DECODER, "head_dim": 8}
_KEYS = {"linear_key_head_dim": 8, "linear_num_key_heads": 2}
_VALUES = {"linear_value_head_dim": 6, "linear_num_value_heads": 4}
_DELTA = _TEXT | _KEYS | _VALUES | {"layer_types": ["linear_attention", "full_attention"]}
_MAMBA = {"mamba_n_heads": 4, "mamba_n_groups": 2, "mamba_d_state": 8, "mamba_chunk_size": 16}
HYBRIDS = {
    "qwen3_5": ("qwen3_5_text", _DELTA),
    "qwen3_5_moe": ("qwen3_5_moe_text", _DELTA | EXPERTS["qwen2_moe"]),
    "qwen3_next": ("qwen3_next", _DELTA | EXPERTS["qwen2_moe"]),
    "lfm2": ("lfm2", {**DECODER, "layer_types": ["conv", "full_attention"]}),
    "granite4": (
        "granitemoehybrid",
        DECODER
        | _MAMBA
        | {"layer_types": ["mamba", "attention"], "num_local_experts": 4, "shared_intermediate_size": 16},
    ),
    "nemotron_h": (
        "nemotron_h",
        {key: value for key, value in _TEXT.items() if key != "num_hidden_layers"}
        | {"layers_block_type": ["mamba", "attention", "mlp"], "mamba_num_heads": 4, "mamba_head_dim": 6}
        | {"n_groups": 2, "ssm_state_size": 8, "chunk_size": 16, "time_step_limit": [0.002, 0.05]},
    ),
    # Its scan is Mamba 1's, which only its own code has.
    "jamba": (
        "jamba",
        DECODER
        | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "num_experts_per_tok": 1}
        | {"mamba_d_state": 4, "use_mamba_kernels": False},
    ),
}
FAMILIES.update(HYBRIDS)


@cache
def hybrid(tiny, family):
    """Random heads forget within a token or two, which would hide a state that is lost between chunks."""
    folder = tiny(family, use_cache=True)
    weights = load_file(folder / "model.safetensors")
    for name, weight in weights.items():
        if name.endswith("A_log"):
            weights[name] = torch.linspace(-5, 1, weight.numel()).view_as(weight)
    save_file(
        {name: x.clone() for name, x in weights.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    return str(folder)


# The prefix and some answers are longer than a chunk. Rows fork at several depths, and one comes twice.
ROWS = [
    row | {"completion": " ".join([row["completion"]] * (1 + i % 2 * 12))}
    for i, row in enumerate(chat_rows(4))
]
ROWS += [ROWS[1], ROWS[1] | {"completion": ROWS[1]["completion"][:200] + " cat"}]
SYSTEM = " ".join(WORDS * 6)
