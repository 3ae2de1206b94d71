"""GRPO with three tool turns: episodes a second for tunery and for TRL, sampling and training included.

    python benchmarks/episodes.py
    python benchmarks/episodes.py --layers 30     # the whole model, in about three times as long

SmolLM2 calls no tools, so its first layers are given Qwen2.5's chat template, which TRL can parse, and a
short supervised start: look up three pages, and then answer. That model is made once, in runs/, and both
sides fully fine-tune it, on groups of 8 at temperature 0.3. A page's text is random, so a group's episodes
differ from their first result on.

TRL tries several settings, and then takes its steps in turn with tunery, at the fastest. The first step is
not timed.
"""

import random
from pathlib import Path

from against_trl import add_options, main
from corpora import tool_template
from sides import command_line

GROUP, TOOL_TURNS, TOKENS_A_TURN = 8, 3, 40
TEMPERATURE = 0.3  # low, so that nearly every episode takes all its turns
WORDS = "river stone market winter garden letter bridge forest island engine silver window".split()  # noqa: SIM905


def look_up(page: int) -> str:
    """Read one page of the notebook.

    Args:
        page: The page's number, from 1.
    """
    return " ".join(random.choices(WORDS, k=6))


def letters(episodes: list[list[dict]]) -> list[float]:
    """A reward that costs nothing and differs within a group. It also checks that the job is as described."""
    results = [[said["content"] for said in episode if said["role"] == "tool"] for episode in episodes]
    if (turns := sum(map(len, results)) / len(results)) < TOOL_TURNS - 0.75:
        raise RuntimeError(f"Episodes have only {turns:.1f} tool turns. Raise --start-steps.")
    return [len("".join(texts)) / 100 for texts in results]


def question(number: int) -> list[dict]:
    return [
        {"role": "user", "content": f"Read the first three pages of notebook {number}, and say when done."}
    ]


def worked(number: int) -> list[dict]:
    messages = question(number)
    for page in range(1, TOOL_TURNS + 1):
        call = {"type": "function", "function": {"name": "look_up", "arguments": {"page": page}}}
        messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": look_up(page)}]
    return [*messages, {"role": "assistant", "content": "I have read all three."}]


def with_a_start(job: dict) -> dict:
    folder = Path("runs") / f"episodes-{Path(job['model']).name}-{job['layers']}-{job['start_steps']}"
    if not (folder / "model").is_dir():
        import torch
        import transformers

        import tunery

        tokenizer = transformers.AutoTokenizer.from_pretrained(
            job["model"], chat_template=tool_template().read_text(encoding="utf-8")
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(
            job["model"], num_hidden_layers=job["layers"], dtype=torch.float32
        )
        tools = [transformers.utils.get_json_schema(look_up)]
        chats = [{"messages": worked(number), "tools": tools} for number in range(2 * job["start_steps"])]
        tunery.train(model=model, tokenizer=tokenizer, data=chats, batch_size=2, lr=1e-3, out=folder)
    return job | {"model": str((folder / "model").absolute())}


def rows(job: dict) -> list[dict]:
    return [{"prompt": question(number)} for number in range(job["steps"] * job["batch_size"] // GROUP)]


def recipe(job: dict) -> dict:
    return {
        "method": "grpo",
        "data": rows(job),
        "tools": [look_up],
        "rewards": [lambda messages: letters(messages)],
        "rollout": {"group": GROUP, "temperature": TEMPERATURE},
        "max_turns": TOOL_TURNS + 1,
        "max_new_tokens": TOKENS_A_TURN,
        "max_length": 512,
        "kl": job["kl"],
    }


def trl_trainer(job: dict, model, arguments: dict):
    import datasets
    import trl

    settings = trl.GRPOConfig(
        **arguments,
        num_generations=GROUP,
        temperature=TEMPERATURE,
        max_completion_length=256,  # of all turns together, with the tools' results
        generation_kwargs={"max_new_tokens": TOKENS_A_TURN},
        max_tool_calling_iterations=TOOL_TURNS,
        beta=job["kl"],
        shuffle_dataset=False,
    )
    data = datasets.Dataset.from_list(rows(job))
    return trl.GRPOTrainer(
        model, lambda completions, **_: letters(completions), settings, train_dataset=data, tools=[look_up]
    )


if __name__ == "__main__":
    parser = command_line(__doc__)
    add_options(parser, batch_size=8, micro_batches=[4, 8])
    parser.add_argument("--layers", type=int, default=10)
    parser.add_argument("--start-steps", type=int, default=60)
    parser.add_argument("--kl", type=float, default=0.04)
    main(__file__, parser, "episodes", recipe, trl_trainer, with_a_start)
