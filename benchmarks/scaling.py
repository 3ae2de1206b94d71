"""One process against several, replicated and sharded: speed, and each process's peak memory.

    python benchmarks/scaling.py [--devices 2] [--steps 7]

Full fine-tuning on GSM8K, 16 examples a step. On a CPU each process has one thread. Each layout takes its
steps in turn with a single process. The first two are not timed, as they touch fresh memory. Memory is the
device's, or on a CPU the resident set, which counts the mapped pages of the model's file in every process.
"""

import json
import os
import sys
from functools import partial

from sft import recipe
from sides import MODEL, alternate, command_line, hardware, pause, peak, report

WARM_UP, BATCH = 2, 16
LAYOUTS = {"replicated": {"shard": False}, "sharded": {"shard": True}}


def train(settings: dict, team) -> dict:
    """The loop alone, as a checkpoint would add nothing but time."""
    from tunery.devices.accelerators import open_device
    from tunery.loop.steps import train_steps
    from tunery.run.assembly import assemble
    from tunery.run.job import new_job
    from tunery.settings.loading import make_recipe

    job = new_job(make_recipe(settings))
    imported = peak()
    learner = assemble(job, open_device(job.recipe.device, job.recipe.precision, team))
    loaded, executor = peak(), learner.executor
    update = job.method.update(job, learner.objective, executor, job.steps)
    steps = []
    for step in train_steps(job.data, update, seed=0, done=0, total=job.steps, rank=team.rank):
        steps.append(step)
        team.gather(None)  # no rank may compute during the other side's turn
        team.lead(pause)
    timed = [step.metrics for step in steps[WARM_UP:]]
    return {
        "rate": sum(step["tokens"] for step in timed) / sum(step["seconds"] for step in timed),
        "losses": [step.metrics["loss"] for step in steps],
        "memory": team.gather({"before loading": imported, "at the start": loaded, "peak": peak()}),
        "estimate": executor.plan.peak,
    }


def run_side(model: str, steps: int, settings: dict) -> None:
    from tunery.devices.distributed.launch import on_every_process

    settings = recipe(model, "gsm8k", steps, BATCH) | settings
    report(**on_every_process(partial(train, settings), settings.get("device", "auto"), settings["devices"]))


def show(name: str, found: dict, alone: dict) -> None:
    gap = max(abs(a - b) for a, b in zip(found["losses"], alone["losses"], strict=True))
    print(
        f"{name:14}{found['rate']:7,.0f} tokens/s, {found['rate'] / alone['rate']:.2f} ×; "
        f"losses within {gap:.4f}; {found['estimate'] / 1e9:.2f} GB planned"
    )
    for rank, memory in enumerate(found["memory"]):
        print(f"  rank {rank}: " + ", ".join(f"{n / 1e9:.2f} GB {when}" for when, n in memory.items()))
    sys.stdout.flush()


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--steps", type=int, default=WARM_UP + 5)
    parser.add_argument("--layouts", nargs="+", default=list(LAYOUTS), choices=list(LAYOUTS))
    parser.add_argument("--settings", type=json.loads, default={}, help="more of the recipe, as JSON")
    options = parser.parse_args()
    if options.side:
        run_side(**options.side)
        return
    if options.steps <= WARM_UP:
        parser.error(f"--steps must be more than {WARM_UP}")
    os.environ["OMP_NUM_THREADS"] = "1"
    print(hardware())
    for name in options.layouts:
        sides = [
            {"model": options.model, "steps": options.steps, "settings": options.settings | layout}
            for layout in ({"devices": 1}, {"devices": options.devices} | LAYOUTS[name])
        ]
        alone, together = alternate(__file__, sides)
        show("one process", alone, alone)
        show(f"{options.devices} {name}", together, alone)


if __name__ == "__main__":
    main()
