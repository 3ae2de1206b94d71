"""The GPU table: tunery beside Unsloth and the Trainer with Liger's kernels, in one run.

    python benchmarks/gpu.py
    python benchmarks/gpu.py lora-0.6b decode --unsloth-python ~/unsloth/bin/python

The models have published shapes and random weights, and are written to --models (32 GB in all). Every tool
gets the same tokens in the same order. Each peer runs with several settings, and its fastest counts. A
side that fails, for want of memory or of its package, is reported and left out.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from corpora import gsm8k
from gpu_jobs import JOBS, make
from sides import MODEL, hardware, result_of

SIDES = str(Path(__file__).with_name("gpu_sides.py"))
PEERS = {"liger": "Trainer with Liger", "unsloth": "Unsloth"}
STARTED_AHEAD = 2
"""So many sides import their libraries while they wait for their turn, and touch nothing else."""


def planned(names: list[str], options: argparse.Namespace) -> Iterator[tuple[str, dict]]:
    for name in names:
        if name == "decode":
            yield name, {"side": "decode"}
        elif name in JOBS:
            yield name, {"side": "tunery", "settings": JOBS[name].settings | options.settings}
            for peer in options.peers:
                yield from (
                    (name, {"side": peer, "settings": settings}) for settings in JOBS[name].peers[peer]
                )


def run_sides(sides: list[tuple[str, dict]], options: argparse.Namespace) -> Iterator[tuple[str, dict]]:
    def start(name: str, side: dict) -> subprocess.Popen:
        python = options.unsloth_python if side["side"] == "unsloth" else sys.executable
        command = [python, SIDES, json.dumps({"job": name, "models": str(options.models), **side})]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(command, text=True, cwd=options.models, **pipes)

    started = [start(*side) for side in sides[:STARTED_AHEAD]]
    for number, (name, side) in enumerate(sides):
        started += [start(*later) for later in sides[number + STARTED_AHEAD :][:1]]
        printed, errors = started[number].communicate("\n")
        if found := result_of(printed):
            print(name, json.dumps(side), json.dumps(found), flush=True)
            yield name, side | found
        else:
            print(name, json.dumps(side), "failed:", errors[-800:].strip(), flush=True)


def first_steps(name: str, models: Path) -> list[float]:
    """Seconds from the command to its first finished step: with empty caches, and again."""
    job, seconds = JOBS[name], []
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "gsm8k.jsonl")
        data.write_text("".join(json.dumps(row) + "\n" for row in gsm8k()), encoding="utf-8")
        caches = {
            key: f"{folder}/{key}" for key in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TUNERY_CACHE")
        }
        for out in (Path(folder, "first"), Path(folder, "second")):
            flags = {"model": models / job.model, "data": data, "out": out}
            flags |= {"lora.rank": job.rank, "batch-size": job.batch_size, "compile": "true"}
            command = [sys.executable, "-m", "tunery", "train", *(f"--{k}={v}" for k, v in flags.items())]
            began, metrics = time.perf_counter(), out / "metrics.jsonl"
            with subprocess.Popen(command, env=os.environ | caches, stdin=subprocess.DEVNULL) as process:
                while not (metrics.exists() and metrics.stat().st_size):
                    if process.poll() is not None:
                        sys.exit(f"{' '.join(command)} failed")
                    time.sleep(0.05)
                seconds.append(time.perf_counter() - began)
                process.kill()
    return seconds


def row(name: str, results: list[dict]) -> str:
    ours = next((found for found in results if found["side"] in ("tunery", "decode")), None)
    if not ours:
        return f"| `{name}` | failed | | | | |"
    if name == "decode":
        best = max(ours["generate"], key=ours["generate"].get)
        theirs, lora = ours["generate"][best], f"{ours['lora']:,.0f} with LoRA"
        return (
            f"| Decoding | {ours['rate']:,.0f} ({lora}) | `generate`, {best} cache: {theirs:,.0f} "
            f"| {ours['rate'] / theirs:.2f} × | | 5 × |"
        )
    start = f"| `{name}` | {ours['rate']:,.0f} ({ours['share']:.0%} of the matmul rate)"
    peers = [
        max(own, key=lambda f: f["rate"])
        for peer in PEERS
        if (own := [f for f in results if f["side"] == peer])
    ]
    if not peers:
        return f"{start} | none ran | | {ours['peak'] / 1e9:.1f} | {JOBS[name].target} |"
    best = max(peers, key=lambda found: found["rate"])
    rates = "; ".join(f"{PEERS[found['side']]}: {found['rate']:,.0f}" for found in peers)
    memory = f"{ours['peak'] / 1e9:.1f}, {best['peak'] / 1e9:.1f}"
    return f"{start} | {rates} | {ours['rate'] / best['rate']:.2f} × | {memory} | {JOBS[name].target} |"


def main() -> None:
    everything = [*(name for name in JOBS if "tiny" not in name), "decode", "start"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "jobs",
        nargs="*",
        default=everything,
        help=" ".join(everything) + "; on a CPU: tiny tiny-hybrid tiny-moe",
    )
    parser.add_argument("--models", type=Path, default=Path(tempfile.gettempdir(), "tunery-benchmark"))
    parser.add_argument("--tokenizer", default=MODEL)
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=list(PEERS))
    parser.add_argument("--unsloth-python", default=sys.executable, help="as Unsloth pins older libraries")
    parser.add_argument("--start-job", default="lora-8b", choices=[name for name in JOBS if JOBS[name].rank])
    parser.add_argument("--settings", type=json.loads, default={}, help="more of tunery's recipe, as JSON")
    options = parser.parse_args()
    if unknown := set(options.jobs) - {*JOBS, *everything}:
        parser.error(f"no such job: {', '.join(unknown)}")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["UNSLOTH_DISABLE_STATISTICS"] = "1"
    options.models = options.models.resolve()
    print(hardware(), flush=True)
    borrowed = {"decode": "lora-0.6b", "start": options.start_job}
    make({borrowed.get(name, name) for name in options.jobs}, options.models, options.tokenizer)

    results: dict[str, list[dict]] = {name: [] for name in options.jobs if name != "start"}
    for name, found in run_sides(list(planned(options.jobs, options)), options):
        results[name].append(found)
    rows = [row(name, found) for name, found in results.items()]
    if "start" in options.jobs:
        first, second = first_steps(options.start_job, options.models)
        rows.append(f"| To the first step | {first:.0f} s, then {second:.0f} s | | | | 60 s, then 20 s |")
    print(
        "\n| Job | tunery, tokens/s | Peers, tokens/s | Against the faster | Peak GB, ours and its | Target |"
    )
    print("|---|---|---|---:|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
