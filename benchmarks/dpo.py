"""DPO on LLMBar: pairs a second for tunery and for TRL, the reference's forward pass included.

    python benchmarks/dpo.py

Both fully fine-tune on the same pairs in the same order. TRL's losses differ a little, as it also trains on
the line break after each response.

TRL tries several settings, and then takes its steps in turn with tunery, at the fastest. The first step is
not timed.
"""

from against_trl import add_options, main
from corpora import llmbar
from sides import command_line


def rows(job: dict) -> list[dict]:
    return llmbar(job["steps"] * job["batch_size"])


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
    parser = command_line(__doc__)
    add_options(parser, batch_size=8, micro_batches=[1, 2, 4])
    parser.add_argument("--max-length", type=int, default=1024)
    main(__file__, parser, "pairs", recipe, trl_trainer)
