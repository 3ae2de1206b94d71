"""On-policy distillation: completions a second for tunery and for TRL, sampling and the teacher included.

    python benchmarks/distill.py

Both fully fine-tune with the reverse KL at temperature 1, on the same prompts in the same order: the demo's
café orders, under the template's own system prompt. Both hold the teacher in the dtype that they compute in.

TRL tries several settings, and then takes its steps in turn with tunery, at the fastest. The first step is
not timed.
"""

from against_trl import add_options, main
from corpora import cafe_orders, chat
from sides import command_line


def rows(job: dict) -> list[dict]:
    return [{"prompt": chat(user=order)} for order in cafe_orders(job["steps"] * job["batch_size"])]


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
    parser = command_line(__doc__)
    add_options(parser, batch_size=8, micro_batches=[4, 8])
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--max-new-tokens", type=int, default=32)
    main(__file__, parser, "completions", recipe, trl_trainer)
