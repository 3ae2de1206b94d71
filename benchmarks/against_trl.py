"""What the benchmarks against TRL share. Each gives `recipe(job)` and `trl_trainer(job, model, args)`."""

import argparse
import json
import tempfile
from pathlib import Path

from sides import MODEL, fastest, hardware, measure, report, step_timer


def run_tunery(recipe: dict, job: dict) -> None:
    import tunery

    common = {"model": job["model"], "steps": job["steps"], "batch_size": job["batch_size"], "shuffle": False}
    with tempfile.TemporaryDirectory() as folder:
        run = tunery.train(**common, **recipe, lr=1e-6, schedule="constant", out=Path(folder) / "run")
        events = [event for event in run.metrics if event["event"] == "train"]
    report(**{key: [event.get(key) for event in events] for key in ("loss", "seconds", "length")})


def run_trl(
    trl_trainer, job: dict, micro_batch: int, attention: str, auto_class="AutoModelForCausalLM"
) -> None:
    import torch
    import transformers

    from tunery.devices.accelerators import open_device

    device, timer = open_device(), step_timer()
    model = getattr(transformers, auto_class).from_pretrained(
        job["model"], dtype=torch.float32, attn_implementation=attention
    )
    with tempfile.TemporaryDirectory() as folder:
        arguments = {
            "output_dir": folder,
            "max_steps": job["steps"],
            "per_device_train_batch_size": micro_batch,
            "gradient_accumulation_steps": job["batch_size"] // micro_batch,
            "learning_rate": 1e-6,
            "lr_scheduler_type": "constant",
            "optim": "adamw_torch_fused",
            "bf16": device.precision == "bf16",
            "use_cpu": not torch.cuda.is_available(),
            "gradient_checkpointing": False,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
        }
        trainer = trl_trainer(job, model, arguments)
        if (
            getattr(trainer, "ref_model", None) is not None
        ):  # frozen, so it needs no float32 copy; tunery's has none either
            for parameter in trainer.ref_model.parameters():
                parameter.data = parameter.data.to(device.dtype)
        trainer.add_callback(timer)
        trainer.train()
    lengths = [log.get("completions/mean_length") for log in trainer.state.log_history if "loss" in log]
    report(loss=timer.losses, seconds=timer.seconds, length=lengths)


def main(script: str, parser: argparse.ArgumentParser, unit: str, recipe, trl_trainer, prepare=dict) -> None:
    """`parser` has the job's own options, `--batch-size` and `--micro-batches` among them.

    `prepare` may change the job once, before both sides.
    """
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=parser.get_default("steps") or 4)
    parser.add_argument("--attention", nargs="+", default=["sdpa", "eager"], help="for TRL to try")
    parser.add_argument("--side", type=json.loads, help=argparse.SUPPRESS)
    job = vars(parser.parse_args())
    if side := job.pop("side"):
        job = side.pop("job")
        return run_trl(trl_trainer, job, **side) if side else run_tunery(recipe(job), job)

    def speed(name: str, **side: object) -> float:
        result = measure(script, **side)
        rate = job["batch_size"] * len(result["seconds"][1:]) / sum(result["seconds"][1:])
        label, key = ("mean lengths", "length") if result["length"][0] else ("losses", "loss")
        shown = " ".join(f"{value:.4g}" for value in result[key])
        print(f"{name:34}{rate:8.2f} {unit}/s {result['peak'] / 1e9:5.2f} GB  {label} {shown}", flush=True)
        return rate

    def trl(micro_batch: int, attention: str) -> float:
        name = f"TRL: micro-batch {micro_batch}, {attention}"
        return speed(name, job=job, micro_batch=micro_batch, attention=attention)

    job = prepare(job)
    print(hardware())
    ours = speed("tunery", job=job)
    print(
        f"tunery / TRL: {ours / fastest(trl, float, job['micro_batches'], job['attention']):.2f} × the speed"
    )
