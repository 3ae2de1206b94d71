"""DPO on LLMBar: pairs a second for tunery and for TRL, the reference's pass included.

    python benchmarks/dpo.py

Both train all weights on the same pairs in the same order: the file's, shuffled once, as its subsets differ
in length. The first step is left out of the timing. TRL runs with several settings, and its fastest
counts. Its losses differ a little, as it also trains the line break after each answer.
"""

import argparse
import json
import random

from against_trl import main
from sides import DATA

ROLES = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}


def rows(job: dict) -> list[dict]:
    lines = (DATA / "preference/llmbar.jsonl").read_bytes().splitlines()
    random.Random(0).shuffle(lines)
    pairs = map(json.loads, lines[: job["steps"] * job["batch_size"]])
    return [{key: [{"role": role, "content": pair[key]}] for key, role in ROLES.items()} for pair in pairs]


def recipe(job: dict) -> dict:
    return {"method": "dpo", "data": rows(job), "max_length": job["max_length"]}


def trl_trainer(job: dict, model, arguments: dict):
    import copy

    import datasets
    import trl

    settings = trl.DPOConfig(**arguments, max_length=job["max_length"], train_sampling_strategy="sequential")
    data = datasets.Dataset.from_list(rows(job))
    return trl.DPOTrainer(model, copy.deepcopy(model), settings, train_dataset=data)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--max-length", type=int, default=1024)
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[1, 2, 4], help="for TRL to try")
    main(__file__, parser, "pairs", recipe, trl_trainer)
