"""For the benchmarks against TRL. Each gives `recipe(job)` and `trl_trainer(job, model, arguments)`."""

import argparse
import tempfile

from sides import (
    MODEL,
    alternate,
    fastest,
    hardware,
    measure,
    report,
    run_tunery,
    step_timer,
    trainer_arguments,
)

LEARNING_RATE = 1e-6


def add_options(parser: argparse.ArgumentParser, batch_size: int, micro_batches: list[int]) -> None:
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=6, help="the first is not timed")
    parser.add_argument("--batch-size", type=int, default=batch_size)
    parser.add_argument("--micro-batches", type=int, nargs="+", default=micro_batches, help="for TRL to try")
    parser.add_argument("--attention", nargs="+", default=["sdpa", "eager"], help="for TRL to try")
    parser.add_argument("--trial-steps", type=int, default=3, help="for each setting that TRL tries")


def run_side(side: dict, recipe, trl_trainer, auto_class: str = "AutoModelForCausalLM") -> None:
    job = side["job"]
    if "attention" not in side:
        common = {key: job[key] for key in ("model", "steps", "batch_size")}
        return run_tunery(common | recipe(job) | {"lr": LEARNING_RATE})
    import torch
    import transformers

    from tunery.devices.accelerators import open_device

    device, timer = open_device(), step_timer()
    model = getattr(transformers, auto_class).from_pretrained(
        job["model"], dtype=torch.float32, attn_implementation=side["attention"]
    )
    with tempfile.TemporaryDirectory() as folder:
        sizes = job["steps"], job["batch_size"], side["micro_batch"]
        arguments = trainer_arguments(folder, *sizes, LEARNING_RATE, device.precision == "bf16")
        trainer = trl_trainer(job, model, arguments)
        # The reference is frozen, so it needs no float32 copy. tunery's has none either.
        if getattr(trainer, "ref_model", None) is not None:
            for parameter in trainer.ref_model.parameters():
                parameter.data = parameter.data.to(device.dtype)
        trainer.add_callback(timer)
        trainer.train()
    lengths = [log.get("completions/mean_length") for log in trainer.state.log_history if "loss" in log]
    report(loss=timer.losses, seconds=timer.seconds, length=lengths)


def compare(script: str, job: dict, unit: str) -> tuple[dict, dict]:
    """Find TRL's fastest setting, and then run it in turn with tunery. Returns both results."""

    def rate(result: dict) -> float:
        return job["batch_size"] * len(result["seconds"][1:]) / sum(result["seconds"][1:])

    def show(name: str, result: dict) -> float:
        label, key = ("mean lengths", "length") if result["length"][0] else ("losses", "loss")
        shown = " ".join(f"{value:.4g}" for value in result[key])
        print(
            f"{name:34}{rate(result):8.3f} {unit}/s {result['peak'] / 1e9:5.2f} GB  {label} {shown}",
            flush=True,
        )
        return rate(result)

    def trial(**setting: object) -> float:
        result = measure(script, job=job | {"steps": job["trial_steps"]}, **setting)
        return show("trying TRL, micro-batch {micro_batch}, {attention}".format(**setting), result)

    print(hardware())
    best = fastest(trial, micro_batch=job["micro_batches"], attention=job["attention"])
    ours, theirs = alternate(script, [{"job": job}, {"job": job, **best}])
    ratio = show("tunery", ours) / show("TRL, micro-batch {micro_batch}, {attention}".format(**best), theirs)
    print(f"tunery / TRL: {ratio:.2f} × the speed")
    return ours, theirs


def main(script: str, parser: argparse.ArgumentParser, unit: str, recipe, trl_trainer, prepare=dict) -> None:
    """`prepare` may change the job once, before both sides."""
    job = vars(parser.parse_args())
    if side := job.pop("side"):
        run_side(side, recipe, trl_trainer)
    else:
        compare(script, prepare(job), unit)
