"""Whole runs on 1, 2 and 4 CPU processes with sharded weights: memory, and how long saving holds them up.

    python benchmarks/sharding.py [--layers 34] [--devices 1 2 4]

All weights of a random Llama train in float32: 503M of them, which takes 10 GB of memory and 20 GB of disk.
A run takes two steps, saves after each and publishes its model. Memory is each process's peak resident set
over all of that, less what it had after its imports. The stall is that of the first save, as nothing follows
the second. The targets are 0.65 and 0.4 of one process's memory, and a stall of under a fifth of the save.
"""

import argparse
import json
import os
import random
import tempfile
import time
from collections import defaultdict
from functools import partial
from unittest import mock

from scaling import peak
from sides import MODEL, hardware, measure, report

TARGETS = {2: 0.65, 4: 0.4}


def save_random(folder: str, layers: int) -> None:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    shape = {"hidden_size": 1024, "intermediate_size": 2976, "num_attention_heads": 16}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=layers, tie_word_embeddings=True, **shape
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    report(weights=model.num_parameters())


def train(settings: dict, team) -> dict:
    import torch.distributed.checkpoint
    import torch.distributed.fsdp  # noqa: F401

    from tunery.commands.train import train_with
    from tunery.loop.update import AdamW
    from tunery.run.folder.async_save import BackgroundSaves
    from tunery.run.trainer import Trainer
    from tunery.settings.loading import make_recipe

    spans = defaultdict(list)

    def timed(name, function):
        def call(*arguments):
            began = time.perf_counter()
            function(*arguments)
            spans[name].append((began, time.perf_counter()))

        return call

    def apply(update, *arguments, plain=AdamW._apply):
        if saved := update.executor.weights.saved:
            timed("optimizer", saved.wait)()
        plain(update, *arguments)

    idle = peak()
    with (
        mock.patch.object(Trainer, "_save", timed("call", Trainer._save)),
        mock.patch.object(BackgroundSaves, "_write", timed("thread", BackgroundSaves._write)),
        mock.patch.object(AdamW, "_apply", apply),
    ):
        run = train_with(make_recipe(settings), team)
    first = [found[0] for found in spans.values()]
    began, ended = min(start for start, _ in first), max(end for _, end in spans["thread"][:1] or first)
    held_up = [*spans["call"][:1], *spans["optimizer"][:1]]
    # A second save waits for the first, which also counts.
    stall = sum(end - start for start, end in held_up) + max(ended - spans["call"][1][0], 0)
    return {
        "memory": team.gather(peak() - idle),
        "stall": max(team.gather(stall)),
        "save": ended - began,
        "losses": [event["loss"] for event in run.metrics if event["event"] == "train"],
    }


def run_side(folder: str, layers: int = 0, devices: int = 0) -> None:
    from tunery.devices.distributed.launch import on_every_process

    if layers:
        return save_random(folder, layers)
    words = random.Random(0)
    rows = [{"prompt": "Count.", "completion": str(words.getrandbits(200))} for _ in range(16)]
    with tempfile.TemporaryDirectory() as out:
        settings = {"model": folder, "data": rows, "out": out, "batch_size": 8, "steps": 2, "lr": 1e-4}
        settings |= {"device": "cpu", "precision": "fp32", "devices": devices, "shard": devices > 1}
        settings |= {"save": {"every": 1, "keep": 1}, "eval": {"holdout": 0}}
        report(**on_every_process(partial(train, settings), "cpu", devices))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", type=int, default=34, help="each has 13M weights")
    parser.add_argument("--devices", type=int, nargs="+", default=[1, 2, 4], help="the first is the baseline")
    parser.add_argument("--side", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        run_side(**options.side)
        return
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        print(f"{hardware()}; {measure(__file__, folder=folder, layers=options.layers)['weights']:,} weights")
        alone = None
        for devices in options.devices:
            found = measure(__file__, folder=folder, devices=devices)
            alone = alone or found
            target = f" (at most {TARGETS[devices]})" if devices in TARGETS else ""
            gap = max(abs(a - b) for a, b in zip(found["losses"], alone["losses"], strict=True))
            print(
                f"{devices}: {', '.join(f'{used / 1e9:.2f}' for used in found['memory'])} GB, "
                f"{max(found['memory']) / max(alone['memory']):.2f} ×{target}; a save takes "
                f"{found['save']:.1f} s and stalls training for {found['stall']:.1f} s, "
                f"{found['stall'] / found['save']:.2f} of that; losses within {gap:.1e}",
                flush=True,
            )


if __name__ == "__main__":
    main()
