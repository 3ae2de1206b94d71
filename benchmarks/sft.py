"""Supervised training: tunery, the transformers Trainer and TRL on the same tokens.

    python benchmarks/sft.py                 # full fine-tuning on GSM8K
    python benchmarks/sft.py lora banking drone long
    python benchmarks/sft.py gsm8k drone --hybrid   # a Qwen3.5 of about 100M random parameters

Every tool takes 16 examples a step (or --batch-size) in the dataset's order, with the loss on the responses
and a constant learning rate of 1e-4. Each peer first tries several settings, on one timed step. Then tunery
and the peer at its fastest take their steps in turn. The first step is not timed.
"""

import argparse
import json
import tempfile
from functools import partial

import corpora
from sides import (
    MODEL,
    alternate,
    command_line,
    fastest,
    hardware,
    matmul_rate,
    measure,
    report,
    run_tunery,
    save_hybrid,
    step_timer,
    trainer_arguments,
)

JOBS = ("gsm8k", "lora", "banking", "drone", "long")
LEARNING_RATE = 1e-4


def recipe(model: str, job: str, steps: int, batch: int) -> dict:
    settings = {"model": model, "method": "sft", "steps": steps, "batch_size": batch, "shuffle": False}
    settings |= {"lr": LEARNING_RATE, "schedule": "constant"}
    if job == "banking":
        return settings | {"data": corpora.banking77(batch * steps)}
    if job == "drone":
        return settings | {"data": corpora.drone(batch * steps), "template": str(corpora.tool_template())}
    if job == "long":
        document = {"text": corpora.shakespeare()[:40_000]}
        return settings | {"data": [document], "max_length": 8192, "batch_size": 1, "memory": "6GB"}
    return (
        settings | {"data": corpora.gsm8k(batch * steps)} | ({"lora": {"rank": 16}} if job == "lora" else {})
    )


def run_ours(settings: dict, **job) -> None:
    run_tunery(recipe(**job) | settings)


def prepared(model: str, job: str, steps: int, batch: int):
    from tunery.run.job import new_job
    from tunery.settings.loading import make_recipe

    return new_job(make_recipe(recipe(model, job, steps, batch)))


def run_peer(
    tool: str,
    model: str,
    job: str,
    steps: int,
    batch: int,
    micro_batch: int,
    attention: str,
    bf16: bool,
    keep_pages: bool,
) -> None:
    import datasets
    import peft
    import torch
    import transformers

    from tunery.devices.host import keep_freed_pages

    if keep_pages:
        keep_freed_pages()
    ours = prepared(model, job, steps, batch)
    parts = [example.parts[0] for step in range(steps) for example in ours.data.examples(step + 1)]
    rows = datasets.Dataset.from_list(
        [
            {
                "input_ids": p.ids.tolist(),
                "labels": (p.ids * (p.weights > 0) - 100 * (p.weights == 0)).tolist(),
            }
            for p in parts
        ]
    )
    # Frozen weights need no float32 copy, so under LoRA the peer gets the lean and fast type too.
    dtype = torch.bfloat16 if bf16 and job == "lora" else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=dtype, attn_implementation=attention
    )
    if job == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    timer, tokenizer = step_timer(), ours.tokenizer
    with tempfile.TemporaryDirectory() as folder:
        arguments = trainer_arguments(folder, steps, batch, micro_batch, LEARNING_RATE, bf16)
        arguments["train_sampling_strategy"] = "sequential"
        if tool == "TRL":
            import trl

            settings = trl.SFTConfig(**arguments, max_length=None)
            trainer = trl.SFTTrainer(model, settings, train_dataset=rows, processing_class=tokenizer)
        else:
            collator = transformers.DataCollatorForSeq2Seq(tokenizer)
            trainer = transformers.Trainer(model, transformers.TrainingArguments(**arguments), collator, rows)
        trainer.add_callback(timer)
        trainer.train()
    tokens = [sum(map(len, parts[step * batch : (step + 1) * batch])) for step in range(steps)]
    report(loss=timer.losses, seconds=timer.seconds, tokens=tokens)


def run_matmul(model: str, job: str, steps: int, batch: int) -> None:
    """The machine's matmul rate, and the FLOPs of the matmuls that tunery's timed steps cannot do without."""
    from tunery.models.batch import Batch

    ours = prepared(model, job, steps, batch)
    config, flops = ours.config, 0
    hidden, keys = config.hidden_size, config.num_key_value_heads * config.head_dim
    layer = hidden * (2 * hidden + 2 * keys + 3 * config.intermediate_size)
    for step in range(2, steps + 1):
        batch = Batch(ours.data.examples(step), lambda tensor: tensor, share=True, trim=True)
        pairs = sum((len(branch.places) ** 2 - branch.shared**2) / 2 for branch in batch.branches)
        flops += 6 * config.num_hidden_layers * (layer * batch.size + 2 * hidden * pairs)
        flops += 6 * hidden * config.vocab_size * len(batch.labels)
    report(rate=matmul_rate(), flops=flops)


def rate(result: dict) -> float:
    return sum(result["tokens"][1:]) / sum(result["seconds"][1:])


def show(name: str, result: dict) -> None:
    losses = " ".join(f"{loss:.4f}" for loss in result["loss"])
    print(
        f"  {name:46}{rate(result):8,.0f} tokens/s {result['peak'] / 1e9:5.2f} GB  losses {losses}",
        flush=True,
    )


def compare(model: str, job: str, options: argparse.Namespace) -> None:
    from tunery.devices.accelerators import open_device

    print(f"{job}:")
    common = {"model": model, "job": job, "steps": options.steps, "batch": options.batch_size}
    sides = {"tunery": {"side": "tunery", "settings": options.settings}}

    def trial(peer: dict, **setting: object) -> float:
        found = measure(__file__, **peer | setting | common | {"steps": 2})
        show("trying {tool}, micro-batch {micro_batch}, {attention}".format(**peer, **setting), found)
        return rate(found)

    for tool in options.peers if job != "long" else ():
        side = {"side": "peer", "tool": tool, "bf16": open_device().precision == "bf16", "keep_pages": False}
        side |= fastest(partial(trial, side), micro_batch=options.micro_batches, attention=options.attention)
        sides[f"{tool}, micro-batch {side['micro_batch']}, {side['attention']}"] = side
        if options.keep_pages:
            sides[f"{tool}, keeping pages"] = side | {"keep_pages": True}
    results = dict(zip(sides, alternate(__file__, [side | common for side in sides.values()]), strict=True))
    for name, found in results.items():
        show(name, found)
    ours = results.pop("tunery")
    print(f"  estimated {ours['estimate'] / 1e9:.2f} GB, {ours['estimate'] / ours['peak']:.2f} of the peak")
    if job == "gsm8k" and model == MODEL:
        machine = measure(__file__, side="matmul", **common)
        reached, most = machine["flops"] / sum(ours["seconds"][1:]) / 1e9, machine["rate"] / 1e9
        print(f"  {reached:,.0f} GFLOP/s, {reached / most:.0%} of the matmul rate of {most:,.0f}")
    for name, theirs in results.items():
        gap = max(abs(a - b) for a, b in zip(ours["loss"], theirs["loss"], strict=True))
        print(
            f"  tunery / {name}: {rate(ours) / rate(theirs):.2f} × the speed, "
            f"{ours['peak'] / theirs['peak']:.2f} × the memory, losses within {gap:.4f}"
        )


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("jobs", nargs="*", default=["gsm8k"], help=" ".join(JOBS))
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--hybrid", action="store_true", help="a random Qwen3.5 in place of the model")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--peers", nargs="*", default=["Trainer", "TRL"], choices=["Trainer", "TRL"])
    parser.add_argument(
        "--keep-pages", action="store_true", help="peers with tunery's allocator settings too"
    )
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[1, 2, 4, 8], help="for peers to try")
    parser.add_argument("--attention", nargs="+", default=["sdpa", "eager"], help="for peers to try")
    parser.add_argument("--settings", type=json.loads, default={}, help="more of tunery's recipe, as JSON")
    options = parser.parse_args()
    if options.side:
        run = {"tunery": run_ours, "peer": run_peer, "matmul": run_matmul}[options.side.pop("side")]
        return run(**options.side)
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"no such job: {', '.join(unknown)}")
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        model = save_hybrid(folder) if options.hybrid else options.model
        for job in options.jobs:
            compare(model, job, options)


if __name__ == "__main__":
    main()
