"""GRPO on GSM8K prompts: completions a second for tunery and for TRL, sampling and training included.

    python benchmarks/grpo.py
    python benchmarks/grpo.py --kl 0     # TRL then skips its reference; tunery still measures the KL

Both fully fine-tune on groups of 8 at temperature 1, with one update on each rollout and the same prompts in
the same order.

TRL tries several settings, and then takes its steps in turn with tunery, at the fastest. The first step is
not timed.
"""

from against_trl import add_options, main
from corpora import chat, gsm8k
from sides import command_line

GROUP = 8


def digits(completions, **_):
    """A reward that costs nothing and differs within a group."""
    texts = [text if isinstance(text, str) else text[0]["content"] for text in completions]
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in texts]


def rows(job: dict) -> list[dict]:
    return [
        {"prompt": chat(user=row["question"])} for row in gsm8k(job["steps"] * job["batch_size"] // GROUP)
    ]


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
    parser = command_line(__doc__)
    add_options(parser, batch_size=32, micro_batches=[4, 8])
    parser.add_argument("--max-new-tokens", type=int, default=64)
    parser.add_argument("--kl", type=float, default=0.04)
    main(__file__, parser, "completions", recipe, trl_trainer)
