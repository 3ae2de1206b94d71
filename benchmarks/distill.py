"""On-policy distillation: answers a second for tunery and for TRL, sampling and the teacher's pass included.

    python benchmarks/distill.py

Both train all weights with the reverse KL at temperature 1, on the same prompts in the same order: the demo's
café orders, under the template's own system prompt. Both hold the teacher in the type that they compute in.
The first step is left out of the timing. TRL's DistillationTrainer runs with several settings, and its
fastest counts.
"""

import argparse
import json
from pathlib import Path

from against_trl import main

ORDERS = Path(__file__).resolve().parents[1] / "examples/demo/train.jsonl"


def rows(job: dict) -> list[dict]:
    orders = [json.loads(line)["prompt"] for line in ORDERS.read_text(encoding="utf-8").splitlines()]
    asked = (orders[number % len(orders)] for number in range(job["steps"] * job["batch_size"]))
    return [{"prompt": [{"role": "user", "content": order}]} for order in asked]


def recipe(job: dict) -> dict:
    return {"data": rows(job), "teacher": job["teacher"], "max_new_tokens": job["max_new_tokens"]}


def trl_trainer(job: dict, model, arguments: dict):
    import datasets
    import transformers
    import trl

    teacher = transformers.AutoModelForCausalLM.from_pretrained(
        job["teacher"],
        dtype="bfloat16" if arguments["bf16"] else "float32",
        attn_implementation=model.config._attn_implementation,
    )
    settings = trl.DistillationConfig(
        **arguments, beta=1.0, max_completion_length=job["max_new_tokens"], shuffle_dataset=False
    )
    return trl.DistillationTrainer(model, teacher, settings, datasets.Dataset.from_list(rows(job)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--max-new-tokens", type=int, default=32)
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[4, 8], help="for TRL to try")
    parser.set_defaults(steps=6)
    main(__file__, parser, "answers", recipe, trl_trainer)
