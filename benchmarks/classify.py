"""Classifying MRPC with bert-base-cased: tunery and the transformers Trainer with dynamic padding.

    python benchmarks/classify.py

Both take 32 pairs a step in the dataset's order, truncated to 128 tokens, with the model's dropout and a
constant learning rate of 2e-5. The Trainer tries each precision given, and then takes its steps in turn with
tunery, in the fastest. The first step is not timed.
"""

import tempfile

from corpora import mrpc
from sides import (
    alternate,
    command_line,
    fastest,
    hardware,
    measure,
    report,
    run_tunery,
    step_timer,
    trainer_arguments,
)

BATCH, LENGTH, LEARNING_RATE = 32, 128, 2e-5


def run_side(model: str, steps: int, precision: str | None = None) -> None:
    """The Trainer's side has a precision."""
    rows = mrpc(BATCH * steps)
    if not precision:
        settings = {"batch_size": BATCH, "max_length": LENGTH, "lr": LEARNING_RATE}
        return run_tunery({"model": model, "data": rows, "steps": steps, **settings})
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    examples = [
        {
            **tokenizer(row["sentence1"], row["sentence2"], truncation=True, max_length=LENGTH),
            "labels": row["label"],
        }
        for row in rows
    ]
    classifier, timer = transformers.AutoModelForSequenceClassification.from_pretrained(model), step_timer()
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            **trainer_arguments(folder, steps, BATCH, BATCH, LEARNING_RATE, precision == "bf16"),
            train_sampling_strategy="sequential",
        )
        collator = transformers.DataCollatorWithPadding(tokenizer)
        transformers.Trainer(classifier, arguments, collator, examples, callbacks=[timer]).train()
    report(loss=timer.losses, seconds=timer.seconds)


def rate(name: str, result: dict) -> float:
    """Print a side's result, and return its examples a second."""
    timed = result["seconds"][1:]
    speed, seconds = BATCH * len(timed) / sum(timed), " ".join(f"{step:.2f}" for step in result["seconds"])
    print(f"  {name:22}{speed:8.1f} examples/s {result['peak'] / 1e9:5.2f} GB  seconds {seconds}", flush=True)
    return speed


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--model", default="google-bert/bert-base-cased")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument(
        "--precisions",
        nargs="+",
        choices=["bf16", "fp32"],
        help="the Trainer's. Default: fp32, and bf16 where the hardware has it",
    )
    options = parser.parse_args()
    if options.side:
        return run_side(**options.side)
    from tunery.devices.accelerators import open_device

    def trial(precision: str) -> float:
        return rate(f"trying Trainer, {precision}", measure(__file__, **job, precision=precision))

    print(hardware())
    job = {"model": options.model, "steps": options.steps}
    precisions = options.precisions or ["bf16"] * (open_device().precision == "bf16") + ["fp32"]
    best = fastest(trial, precision=precisions)
    ours, theirs = alternate(__file__, [job, job | best])
    ratio = rate("tunery", ours) / rate(f"Trainer, {best['precision']}", theirs)
    print(f"  tunery / Trainer: {ratio:.2f} × the speed (the target is 1.3)")


if __name__ == "__main__":
    main()
