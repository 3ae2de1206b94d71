"""MRPC with one command in both tools: accuracy and F1 on the validation set after every epoch.

    python benchmarks/mrpc.py
    python benchmarks/mrpc.py --only tunery --seed 1

The arguments are those of the `transformers` text-classification example, whose README reports an accuracy of
0.841 and an F1 of 0.889 after five epochs. `tunery train` gets them, and then a Trainer with dynamic padding.
The tools shuffle and initialize differently from one seed, and the set has 408 pairs, so try several seeds.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sides import hardware

PUBLISHED = (
    "--task_name mrpc --do_train --do_eval --max_seq_length 128 --per_device_train_batch_size 32 "
    "--learning_rate 2e-5"
)
REPORTING = "--eval_strategy epoch --save_strategy no --report_to none"
Scores = list[tuple[float, float, float]]
"""The epoch, the accuracy and the F1 of each evaluation."""


def run_tunery(arguments: list[str], out: Path) -> Scores:
    subprocess.run([sys.executable, "-m", "tunery", "train", *arguments], check=True)
    events = map(json.loads, (out / "metrics.jsonl").read_bytes().splitlines())
    return [
        (event["epoch"], event["metrics"]["validation/accuracy"], event["metrics"]["validation/f1"])
        for event in events
        if event["event"] == "eval" and event["step"]
    ]


def run_trainer(arguments: list[str], out: Path) -> Scores:
    import datasets
    import transformers

    parser = transformers.HfArgumentParser(transformers.TrainingArguments)
    for flag, kind in {"--model_name_or_path": str, "--task_name": str, "--max_seq_length": int}.items():
        parser.add_argument(flag, type=kind)
    training, script = parser.parse_args_into_dataclasses(arguments)
    transformers.set_seed(training.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(script.model_name_or_path)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(script.model_name_or_path)

    def tokenize(rows: dict) -> dict:
        return tokenizer(
            rows["sentence1"], rows["sentence2"], truncation=True, max_length=script.max_seq_length
        )

    def score(evaluated) -> dict:
        predicted, right = evaluated.predictions.argmax(1), evaluated.label_ids
        f1 = 2 * (predicted & right).sum() / (predicted.sum() + right.sum())
        return {"accuracy": (predicted == right).mean(), "f1": f1}

    data = datasets.load_dataset("nyu-mll/glue", script.task_name).map(tokenize, batched=True)
    collator = transformers.DataCollatorWithPadding(tokenizer)
    trainer = transformers.Trainer(
        model, training, collator, data["train"], data["validation"], compute_metrics=score
    )
    trainer.train()
    logs = trainer.state.log_history
    return [(log["epoch"], log["eval_accuracy"], log["eval_f1"]) for log in logs if "eval_f1" in log]


def main() -> None:
    sides = {"tunery": run_tunery, "trainer": run_trainer}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="google-bert/bert-base-cased")
    parser.add_argument("--epochs", default="5")
    parser.add_argument("--seed", default="42", help="the example's by default")
    parser.add_argument("--only", choices=list(sides))
    options = parser.parse_args()
    arguments = ["--model_name_or_path", options.model, *PUBLISHED.split(), *REPORTING.split()]
    arguments += ["--num_train_epochs", options.epochs, "--seed", options.seed]
    print(hardware(), " ".join(arguments), sep="\n", flush=True)
    for name in [options.only] if options.only else sides:
        with tempfile.TemporaryDirectory() as folder:
            began, out = time.perf_counter(), Path(folder, "run")
            scores = sides[name]([*arguments, "--output_dir", str(out)], out)
        print(f"\n{name} took {(time.perf_counter() - began) / 60:.1f} minutes")
        for epoch, accuracy, f1 in scores:
            print(f"{name}, epoch {epoch:.3g}: accuracy {accuracy:.4f}, F1 {f1:.4f}", flush=True)


if __name__ == "__main__":
    main()
