"""GRPO on GSM8K prompts: completions a second for tunery and for TRL, sampling and training included.

    python benchmarks/grpo.py
    python benchmarks/grpo.py --kl 0     # TRL then skips its reference; tunery still measures the KL

Both train all weights, on groups of 8 at temperature 1, with one update on each rollout and the same
prompts in file order. The first step is left out of the timing. TRL runs with several settings, and its
fastest counts.
"""

import argparse
import json

from against_trl import main
from sides import DATA

GROUP = 8


def digits(completions, **_):
    """A reward that costs nothing and differs within a group."""
    texts = [text if isinstance(text, str) else text[0]["content"] for text in completions]
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in texts]


def rows(job: dict) -> list[dict]:
    lines = (DATA / "gsm8k/train.jsonl").read_text(encoding="utf-8").splitlines()
    questions = [json.loads(line)["question"] for line in lines[: job["steps"] * job["batch_size"] // GROUP]]
    return [{"prompt": [{"role": "user", "content": question}]} for question in questions]


def recipe(job: dict) -> dict:
    shared = {key: job[key] for key in ("max_new_tokens", "kl")}
    return {"method": "grpo", "data": rows(job), "rewards": [digits], "rollout": {"group": GROUP}, **shared}


def trl_trainer(job: dict, model, arguments: dict):
    import datasets
    import trl

    settings = trl.GRPOConfig(
        **arguments,
        num_generations=GROUP,
        max_completion_length=job["max_new_tokens"],
        beta=job["kl"],
        shuffle_dataset=False,
    )
    return trl.GRPOTrainer(model, digits, settings, train_dataset=datasets.Dataset.from_list(rows(job)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--max-new-tokens", type=int, default=64)
    parser.add_argument("--kl", type=float, default=0.04)
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[4, 8], help="for TRL to try")
    main(__file__, parser, "completions", recipe, trl_trainer)
