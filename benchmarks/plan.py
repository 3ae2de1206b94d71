"""`tunery plan` against the runs that it predicts, and its own time on a 70B config.

    python benchmarks/plan.py              # four jobs, about seven minutes on two cores
    python benchmarks/plan.py grpo t5      # others of JOBS

The plan and the run each get a fresh process. A run's time is from its imports to its published model. The
texts are random words, as neither memory nor time depends on what they say.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sides import MODEL, command_line, measure, report

BERT, LARGER = "google-bert/bert-base-uncased", "HuggingFaceTB/SmolLM2-360M-Instruct"
WORDS = "the a farmer sells twelve red apples and buys seven more each day so how many are left now".split()  # noqa: SIM905
LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
# The most words in each column.
CHATS, PAIRS = {"prompt": 80, "completion": 160}, {"prompt": 160, "chosen": 80, "rejected": 80}
LABELLED, TEXT, PROMPTS = {"text": 80, "label": 1}, {"text": 900}, {"prompt": 80}
REWARDED = {"rewards": ["distinct-2"], "max_new_tokens": 48}
JOBS = {
    "sft": (CHATS, {"batch_size": 8, "steps": 8}),
    "lora": (CHATS, {"model": LARGER, "lora": {}, "batch_size": 4, "steps": 6}),
    "dpo": (PAIRS, {"batch_size": 4, "steps": 7}),
    "classify": (LABELLED, {"model": BERT, "batch_size": 32, "steps": 6, "eval": {"holdout": 0.2}}),
    "text": (TEXT, {"model": "distilbert/distilgpt2", "max_length": 512, "batch_size": 2, "steps": 10}),
    "mlm": ({"text": 200}, {"model": BERT, "max_length": 128, "batch_size": 4, "steps": 10}),
    "t5": (CHATS, {"model": "google-t5/t5-small", "batch_size": 8, "steps": 10}),
    "qlora": (CHATS, {"lora": {}, "quantize": "4bit", "batch_size": 2, "steps": 10}),
    "long": (
        {"text": 9000},
        {"method": "text", "max_length": 2048, "batch_size": 1, "steps": 2, "memory": "4GB"},
    ),
    "grpo": (PROMPTS, {**REWARDED, "batch_size": 16, "steps": 4}),
    "ppo": (PROMPTS, {**REWARDED, "method": "ppo", "lora": {}, "batch_size": 2, "steps": 16}),
}


def write_rows(file: Path, columns: dict[str, int], count: int) -> str:
    draw = random.Random(0)

    def text(most: int) -> str:
        return " ".join(draw.choices(WORDS, k=draw.randint(-(-most // 4), most)))

    rows = ({name: text(most) for name, most in columns.items()} for _ in range(count))
    file.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(file)


def side(verb: str, settings: dict, cpu_time: bool) -> None:
    if cpu_time:
        time.perf_counter = time.process_time
    began, ends = time.perf_counter(), []
    import tunery

    if verb == "plan":
        return report(plan=tunery.plan(**settings))
    run = tunery.train(**settings, callbacks=[lambda step: ends.append(time.perf_counter() - began)])
    memory = [event["memory"] for event in run.metrics if event["event"] == "train"]
    report(seconds=time.perf_counter() - began, ends=ends, memory=memory)


def time_70b(folder: Path) -> float:
    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder / "70b")
    (folder / "70b" / "config.json").write_text(json.dumps(LLAMA_70B), encoding="utf-8")
    data, began = write_rows(folder / "70b.jsonl", CHATS, 2000), time.perf_counter()
    command = ["plan", "--model", str(folder / "70b"), "--data", data, "--on", "8xH100"]
    subprocess.run([sys.executable, "-m", "tunery", *command], check=True, capture_output=True)
    return time.perf_counter() - began


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("jobs", nargs="*", default=[*list(JOBS)[:4], "70b"], help=f"70b, {', '.join(JOBS)}")
    parser.add_argument("--settings", type=json.loads, default={}, help="JSON, over each job's own")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1")
    parser.add_argument("--json", action="store_true", help="also print all that was found")
    options = parser.parse_args()
    if options.side:
        return side(**options.side)
    print("| Job | Peak GB, planned and measured | Ratio | Seconds, planned and measured | Ratio |")
    print("|---|---|---:|---|---:|")
    for name in (name for name in options.jobs if name != "70b"):
        with tempfile.TemporaryDirectory() as folder:
            columns, own = JOBS[name]
            data = write_rows(Path(folder, "rows.jsonl"), columns, 20 if name == "long" else 256)
            settings = {"model": MODEL, "data": data, "out": f"{folder}/run", **own, **options.settings}
            planned, run = (
                measure(__file__, verb=verb, settings=settings, cpu_time=options.cpu_time)
                for verb in ("plan", "train")
            )
        peak, seconds = planned["plan"]["peak_bytes"], planned["plan"]["seconds"]
        print(
            f"| `{name}` | {peak / 1e9:.2f}, {run['peak'] / 1e9:.2f} | {peak / run['peak']:.2f} "
            f"| {seconds:.0f}, {run['seconds']:.0f} | {seconds / run['seconds']:.2f} |",
            flush=True,
        )
        if options.json:
            print(json.dumps({"job": name, "settings": settings, "plan": planned["plan"], "run": run}))
    if "70b" in options.jobs:
        with tempfile.TemporaryDirectory() as folder:
            print(f"\nPlanning a 70B config on 8 H100s took {time_70b(Path(folder)):.1f} s.")


if __name__ == "__main__":
    main()
