"""What short runs learn at the default settings, or at others.

    python benchmarks/defaults.py --held-out                              # the tasks that no tuning saw
    python benchmarks/defaults.py numbers --methods grpo ppo --settings '{}' '{"lr": 1e-5}'

Each line is one run: its score on 128 unseen rows before and after, and for RL the KL divergence per token
from the base model at the end, which tells how much of its fluency the model gave up.
"""

import argparse
import contextlib
import io
import itertools
import json
import statistics
import tempfile

from defaults_tasks import TASKS, Task

import tunery

EVALUATED = 128


def train(task: Task, method: str | None, changes: dict) -> str:
    rows = task.rows(2048)
    settings = {"model": task.model, "data": rows[EVALUATED:], "steps": 40}
    settings |= {"eval": {"data": {"test": rows[:EVALUATED]}, "samples": 0}}
    if task.reward:
        settings |= {"method": method, "rewards": task.reward, "max_new_tokens": task.tokens}
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stderr(io.StringIO()) as said:
        run = tunery.train(out=out, **settings | changes)
        events, rate = run.metrics, run.recipe["lr"]
    before, *_, after = (
        event["metrics"][f"test/{task.score}"] for event in events if event["event"] == "eval"
    )
    steps = [event for event in events if event["event"] == "train"]
    found = f"lr {rate:.2g}: {task.score} {before:.3f} to {after:.3f}"
    if task.reward:
        found += f", KL {statistics.median(step['kl'] for step in steps[-8:]):.2f}"
    warned = "; warned that it was not learning" if "not learning" in said.getvalue() else ""
    return f"{found}, {statistics.mean(step['seconds'] for step in steps):.1f} s a step{warned}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="*", help=f"of {', '.join(TASKS)}; default: those for tuning")
    parser.add_argument("--held-out", action="store_true", help="the other tasks")
    parser.add_argument("--methods", nargs="+", default=["grpo"], help="for the tasks with a reward")
    parser.add_argument("--settings", nargs="+", type=json.loads, default=[{}], help="recipe keys, as JSON")
    options = parser.parse_args()
    for name in options.tasks or [name for name, task in TASKS.items() if task.held_out == options.held_out]:
        task = TASKS[name]
        for method, changes in itertools.product(
            options.methods if task.reward else [None], options.settings
        ):
            print(name, method or "", json.dumps(changes), train(task, method, changes), flush=True)


if __name__ == "__main__":
    main()
