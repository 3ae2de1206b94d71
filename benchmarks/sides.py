"""What the benchmarks share: each tool has a fresh process, computes alone, and reports as JSON."""

import argparse
import json
import os
import platform
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import cache
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MARK, _PAUSE = "RESULT ", "PAUSE"


def command_line(description: str) -> argparse.ArgumentParser:
    """A parser with the `--side` that `alternate` gives to a script's own processes."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--side", type=json.loads, help=argparse.SUPPRESS)
    return parser


def save_hybrid(folder: str) -> str:
    """Qwen3.5-0.8B at half its width and two thirds of its depth, with `MODEL`'s tokenizer."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    config = transformers.Qwen3_5TextConfig(
        vocab_size=len(tokenizer),
        hidden_size=512,
        intermediate_size=1792,
        num_hidden_layers=16,  # every fourth attends, and the others are gated DeltaNet
        num_attention_heads=4,
        num_key_value_heads=1,
        head_dim=256,
        linear_num_key_heads=8,
        linear_num_value_heads=8,
        tie_word_embeddings=True,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def measure(script: str, **options: object) -> dict:
    """Run `script --side JSON`, which calls `report`, and return what it reported."""
    return alternate(script, [options])[0]


def alternate(script: str, sides: list[dict]) -> list[dict]:
    """The sides take turns, from one `pause` to the next, so that a machine's drift meets them all alike."""
    environment, results = {**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1"}, {}
    with ExitStack() as stack:

        def turns(options: dict):
            errors = stack.enter_context(tempfile.TemporaryFile("w+"))
            command = [sys.executable, script, "--side", json.dumps(options)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
            process, printed = (
                stack.enter_context(subprocess.Popen(command, text=True, env=environment, **pipes)),
                "",
            )
            for line in process.stdout:
                printed += line
                if line.strip() == _PAUSE:
                    yield None
                    print(file=process.stdin, flush=True)
            errors.seek(0)
            yield result_of(printed) or sys.exit(f"{options} failed:\n{errors.read()[-3000:]}")

        running = dict(enumerate(map(turns, sides)))
        while len(results) < len(sides):
            for number in sorted(running.keys() - results.keys()):
                if found := next(running[number]):
                    results[number] = found
    return [results[number] for number in running]


def pause(*_: object) -> None:
    """After a step: wait until the other sides have made theirs."""
    print(f"\n{_PAUSE}", flush=True)
    sys.stdin.readline()


def result_of(printed: str) -> dict | None:
    found = [line for line in printed.splitlines() if line.startswith(_MARK)]
    return json.loads(found[-1].removeprefix(_MARK)) if found else None


def fastest(speed, **choices: list) -> dict:
    """A peer's settings of the highest `speed(**settings)`, found by varying one setting at a time."""
    best, speed = {name: values[0] for name, values in choices.items()}, cache(speed)
    for name, values in choices.items():
        if len(values) > 1:
            best = max((best | {name: value} for value in values), key=lambda settings: speed(**settings))
    return best


def peak() -> int:
    """In bytes: the GPU's peak memory, or else the process's."""
    import torch

    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return torch.cuda.max_memory_reserved() if torch.cuda.is_initialized() else resident


def report(**result: object) -> None:
    """Hand a side's result to `alternate`."""
    print("\n" + _MARK + json.dumps({"peak": peak(), **result}), flush=True)


def run_tunery(recipe: dict) -> None:
    """tunery's side: it trains on the rows in their order, at a constant learning rate."""
    import tunery

    with tempfile.TemporaryDirectory() as folder:
        recipe = {"shuffle": False, "schedule": "constant", **recipe}
        run = tunery.train(**recipe, out=Path(folder) / "run", callbacks=[pause])
        events = [event for event in run.metrics if event["event"] == "train"]
        columns = {key: [e.get(key) for e in events] for key in ("loss", "seconds", "tokens", "length")}
        report(**columns, estimate=json.loads((run.path / "run.json").read_bytes())["estimated_memory"])


def trainer_arguments(folder: str, steps: int, batch: int, micro_batch: int, lr: float, bf16: bool) -> dict:
    """For a Trainer that does the same work as `run_tunery`, at its fastest."""
    import torch

    return {
        "output_dir": folder,
        "max_steps": steps,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": batch // micro_batch,
        "learning_rate": lr,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "bf16": bf16,
        "use_cpu": not torch.cuda.is_available(),
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }


def matmul_rate() -> float:
    """FLOP/s of one large matmul of random numbers, in the type that training computes in."""
    import torch

    from tunery.devices.accelerators import open_device

    device, times = open_device(), []
    side = 2048 if device.kind == "cpu" else 8192
    square = torch.randn(side, side, device=device.torch).to(device.dtype)
    for _ in range(40):
        device.synchronize()
        began = time.perf_counter()
        square @ square
        device.synchronize()
        times.append(time.perf_counter() - began)
    return 2 * side**3 / sorted(times)[len(times) // 2]


def step_timer():
    """A Trainer callback that collects each step's wall time in `seconds`, and its loss in `losses`."""
    from transformers import TrainerCallback

    class StepTimer(TrainerCallback):
        def __init__(self):
            self.seconds, self.losses = [], []

        def on_train_begin(self, *_, **__):
            self.last = time.perf_counter()

        def on_log(self, *_, logs, **__):
            if "loss" in logs:  # logging reads the loss, so a GPU has finished the step by now
                self.losses.append(logs["loss"])
                self.seconds.append(time.perf_counter() - self.last)
                pause()
                self.last = time.perf_counter()

    return StepTimer()


def hardware() -> str:
    import torch

    from tunery.devices.accelerators import open_device

    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    chip = next(
        (line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.processor()
    )
    return f"{chip}; {open_device()}; torch {torch.__version__}"
