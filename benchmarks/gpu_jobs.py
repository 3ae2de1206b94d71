"""The jobs of the GPU table: their models, their tokens, and the settings that each peer is tried with."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import corpora

LONGEST = 32768
_SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
SHAPES = {  # the family, _SIZES, the width of a head, the vocabulary, and whether the embeddings are tied
    "tiny": ("llama", (64, 128, 2, 4, 2), 16, 49152, True),
    "qwen-0.6b": ("qwen3", (1024, 3072, 28, 16, 8), 128, 151936, True),
    "llama-1b": ("llama", (2048, 8192, 16, 32, 8), 64, 128256, True),
    "llama-8b": ("llama", (4096, 14336, 32, 32, 8), 128, 128256, False),
    "hybrid-0.8b": ("qwen3_5_text", (1024, 3584, 24, 8, 2), 256, 248320, True),
    "moe": ("qwen3_moe", (2048, 6144, 6, 32, 4), 128, 151936, False),  # 6 of Qwen3-30B-A3B's 48 layers
    "tiny-hybrid": ("qwen3_5_text", (64, 128, 4, 4, 2), 16, 49152, True),
    "tiny-moe": ("qwen3_moe", (64, 128, 2, 4, 2), 16, 49152, True),
}
_MORE = {
    "hybrid-0.8b": {"linear_num_key_heads": 16, "linear_num_value_heads": 16},
    "moe": {
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "tiny-hybrid": {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 16},
    "tiny-moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}


def tried(liger: list[dict], unsloth: list[dict]) -> dict[str, list[dict]]:
    """`micro` is the micro-batch size, a whole step unless given; `checkpointing` is off unless given."""
    return {"liger": liger, "unsloth": unsloth}


@dataclass(frozen=True)
class Job:
    model: str
    rank: int
    """Of LoRA; 0 is full fine-tuning."""
    batch_size: int
    data: str
    target: str
    peers: dict[str, list[dict]]
    settings: dict = field(default_factory=dict)
    untimed: int = 8
    timed: int = 16
    layers: dict = field(default_factory=dict)
    """What a peer must be told in order to adapt the layers that tunery does."""


_OFFLOADED = {"checkpointing": "unsloth"}
_ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
_DELTA_NET = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]
_HYBRID = {"target_modules": [*_ATTENTION, *_DELTA_NET, "gate_proj", "up_proj", "down_proj"]}
_MOE = {"target_modules": _ATTENTION, "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
_PADDED = {"padded": True}  # packed, the Trainer would carry the recurrent state from one row to the next
_ON_A_CPU = {"settings": {"compile": False}, "untimed": 1, "timed": 5}
JOBS = {
    "lora-8b": Job(
        "llama-8b", 16, 32, "gsm8k", "1.2 ×, and 55%", tried([{}, {"micro": 16}], [{}, _OFFLOADED])
    ),
    "full-1b": Job("llama-1b", 0, 64, "gsm8k", "1.3 ×", tried([{}], [{}])),
    "lora-0.6b": Job("qwen-0.6b", 16, 16, "gsm8k", "2 ×", tried([{}], [{}])),
    "prefix-8b": Job(
        "llama-8b", 16, 16, "drone", "6 ×", tried([{"micro": 4}], [{"micro": 4}]), untimed=3, timed=6
    ),
    "long-8b": Job(
        *(
            "llama-8b",
            16,
            1,
            "long",
            "1 ×, in no more memory",
            tried([{"checkpointing": True}], [_OFFLOADED]),
        ),
        settings={"memory": "30GB"},
        untimed=1,
        timed=5,
    ),
    "lora-hybrid": Job("hybrid-0.8b", 16, 16, "gsm8k", "none", tried([_PADDED], [{}]), layers=_HYBRID),
    "lora-moe": Job("moe", 16, 32, "gsm8k", "none", tried([{}], [{}, _OFFLOADED]), layers=_MOE),
    "tiny": Job("tiny", 16, 4, "gsm8k", "none", tried([{}], []), **_ON_A_CPU),
    "tiny-hybrid": Job(
        "tiny-hybrid", 16, 4, "gsm8k", "none", tried([_PADDED], []), **_ON_A_CPU, layers=_HYBRID
    ),
    "tiny-moe": Job("tiny-moe", 16, 4, "gsm8k", "none", tried([{}], []), **_ON_A_CPU, layers=_MOE),
}


def make(names: set[str], models: Path, tokenizer_name: str) -> None:
    """Write the models that are missing, and each job's rows."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name, model_max_length=4 * LONGEST)
    for model in {JOBS[name].model for name in names if not (models / JOBS[name].model).exists()}:
        family, sizes, head, vocabulary, tied = SHAPES[model]
        special = {
            f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("bos", "eos", "pad")
        }
        config = transformers.AutoConfig.for_model(
            family, **dict(zip(_SIZES, sizes, strict=True)), **special, head_dim=head, vocab_size=vocabulary,
            tie_word_embeddings=tied, max_position_embeddings=4 * LONGEST, **_MORE.get(model, {}),
        )  # fmt: skip
        torch.manual_seed(0)
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
                models / model
            )
        tokenizer.save_pretrained(models / model)
    torch.cuda.empty_cache()
    for name in names:
        job = JOBS[name]
        rows = _rows(job.data, job.batch_size * (job.untimed + job.timed + 1), tokenizer)
        (models / f"{name}.json").write_text(json.dumps(list(rows)))


def _rows(data: str, count: int, tokenizer):
    def ids(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False)

    if data == "long":
        play = ids(corpora.shakespeare())
        for start in range(0, 1000 * count, 1000):
            yield dict.fromkeys(("input_ids", "labels"), play[start : start + LONGEST])
        return
    for row in corpora.gsm8k(count) if data == "gsm8k" else corpora.drone(count):
        options = {"tokenize": False}
        if data == "gsm8k":
            messages = corpora.chat(user=row["question"], assistant=row["answer"])
        else:
            template = corpora.tool_template().read_text(encoding="utf-8")
            messages, options = row["messages"], options | {"tools": row["tools"], "chat_template": template}
        asked = len(ids(tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, **options)))
        whole = ids(tokenizer.apply_chat_template(messages, **options).rstrip())
        yield {"input_ids": whole, "labels": [-100] * asked + whole[asked:]}
