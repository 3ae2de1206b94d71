"""Write the tiny runs that stand for today's format. It is run once for each format, and they are committed.

    PYTHONPATH=tests python tests/formats/make.py

Each run stops part-way. `expected.json` holds what it evaluates to, and the losses with which it goes on.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import tiny_experts  # noqa: F401
from cases.preferences import pair_rows, rated_rows
from harness import EXACT, losses, stop_at
from tiny_models import chat_rows, save_tiny
from transformers import AutoModelForCausalLM, AutoTokenizer
from vision_models import image_rows, save_vision, write_image_rows

import tunery
from tunery.storage.folder import FORMAT

SHAPE = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
COMMON = {**EXACT, "steps": 4, "batch_size": 4, "lr": 1e-2, "dropout": 0.0, "max_new_tokens": 4}
COMMON |= {"eval": {"holdout": 0.2}}
REWARDED = {"rewards": ["chrf"], "lora": {"rank": 2}}
TALK = """class Talk:
    def reset(self, completion):
        self.left = len(completion) % 3

    def respond(self, text):
        self.left -= 1
        return "red" if self.left >= 0 else None
"""
EPISODES = REWARDED | {"method": "grpo", "environment": "given/talk.py:Talk", "max_length": 128}
RUNS = {
    # Two processes write it in parts, with the experts stacked as they are in memory.
    "sharded": ("experts-qwen3_moe", chat_rows(10), {"devices": 2, "shard": True}),
    "sharded-lora": ("llama", chat_rows(10), {"devices": 2, "shard": True, "lora": {"rank": 2}}),
    "kto": ("llama", rated_rows(10), {"method": "kto"}),
    "orpo": ("llama", pair_rows(10), {"method": "orpo"}),
    "simpo": ("llama", pair_rows(10), {"method": "simpo"}),
    "distill": ("llama", chat_rows(10), {"teacher": "given/teacher"}),
    "images": ("smolvlm", "rows.jsonl", {}),
    # Stopped inside a rollout.
    "episodes": ("llama", chat_rows(10), EPISODES | {"rollout": {"size": 8, "group": 2, "passes": 2}}),
}
"""What is new in this format. The runs of earlier ones cover the rest."""


def make(name, family, rows, settings, target):
    """From a live model, which the run keeps. What else it needs is in `given`."""
    if family == "smolvlm":
        start = {"model": str(save_vision(Path("given", family), family, **SHAPE))}
    else:
        tiny = save_tiny(Path(family), family, **SHAPE)
        start = {
            "model": AutoModelForCausalLM.from_pretrained(tiny),
            "tokenizer": AutoTokenizer.from_pretrained(tiny),
        }
    run = tunery.train(**COMMON, **start, **settings, data=rows, out=name, callbacks=[stop_at(2)])
    shutil.copytree(run.path, target / name, ignore=shutil.ignore_patterns(".lock"))
    return {"metrics": tunery.evaluate(run)[0]["metrics"], "losses": losses(tunery.resume(run))}


if __name__ == "__main__":
    target = Path(__file__).resolve().with_name(str(FORMAT))
    target.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        save_tiny(Path("given/teacher"), "llama", **SHAPE | {"hidden_size": 16})
        Path("given/talk.py").write_text(TALK)
        write_image_rows(Path("rows.jsonl"), image_rows(10))
        expected = {name: make(name, *run, target) for name, run in RUNS.items()}
        shutil.copytree("given", target / "given", ignore=shutil.ignore_patterns("__pycache__"))
        for file in [*target.rglob("*.json"), *target.rglob("*.yaml")]:  # as if they had been moved here
            file.write_text(file.read_text("utf-8").replace(str(Path.cwd()), "/runs"), "utf-8")
    (target / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
