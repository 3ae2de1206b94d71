"""Kill runs at random moments, go on each time, and compare their ends with unbroken runs'.

    python tests/soak.py [--kills 200] [--seed 0] [--only full lora ppo two sharded]

Each life is a fork of this process, which has imported everything, so that no kill is wasted on imports.
A life says which phase it enters, and each kill is aimed at a phase, at a random time into it.
"""

import argparse
import faulthandler
import multiprocessing
import os
import random
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from functools import wraps
from itertools import zip_longest
from operator import ne
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")  # threads do not survive a fork

import peft  # noqa: F401
from cases import CASES
from tiny_models import save_tiny
from tqdm import tqdm

import tunery
from tunery.commands import resume, train
from tunery.core.console import silence
from tunery.evaluation.evaluator import Evaluator
from tunery.run.folder import records
from tunery.run.folder.async_save import BackgroundSaves
from tunery.run.trainer import Trainer
from tunery.storage.folder import is_run

FORKS = multiprocessing.get_context("fork")
PHASES = {
    "start-up": [(train, "train_with"), (resume, "resume_with")],
    "making the folder": [(records, "create")],
    "a step": [(Trainer, "_learn")],
    "an evaluation": [(Evaluator, "run")],
    "a save": [(Trainer, "_write"), (Trainer, "_amend"), (BackgroundSaves, "wait")],
    "publishing": [(Trainer, "_publish")],
    "between these": [],
}
NAMES = list(PHASES)
STEPS = 8
KILLS_PER_RUN = 10


class Progress:
    """Shared with a life: its phase, how often it has entered each, and how long each took when last left."""

    def __init__(self):
        self.phase = FORKS.RawValue("i", -1)
        self.entered, self.seconds = (FORKS.RawArray(kind, len(NAMES)) for kind in "id")

    def watch(self):
        for number, places in enumerate(PHASES.values()):
            for owner, name in places:
                setattr(owner, name, self._marked(number, getattr(owner, name)))
        finish = Trainer.finish

        def started(*arguments):
            self.seconds[0], self.phase.value = time.monotonic() - self.began, len(NAMES) - 1
            finish(*arguments)

        Trainer.finish, self.began = started, time.monotonic()

    def _marked(self, number, function):
        @wraps(function)
        def marked(*arguments, **keywords):
            before, self.phase.value, began = self.phase.value, number, time.monotonic()
            self.entered[number] += 1
            found = function(*arguments, **keywords)
            if number:
                self.seconds[number], self.phase.value = time.monotonic() - began, before
            return found

        return marked


def live(settings, progress, rank, size, port, resuming):
    faulthandler.dump_traceback_later(120, exit=True)  # a life that hangs says where
    tqdm.set_lock(threading.RLock())  # forks share its own, which a killed life would never let go
    if size > 1:  # as under torchrun
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        os.environ.update({k: str(v) for k, v in place.items()}, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    if rank == 0:
        progress.watch()
    tunery.resume(settings["out"], shard=settings["shard"]) if resuming else tunery.train(**settings)


def start(settings, progress, size):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    progress.entered[:] = [0] * len(NAMES)
    shared = (size, port, is_run(settings["out"]))
    lives = [FORKS.Process(target=live, args=(settings, progress, rank, *shared)) for rank in range(size)]
    for life in lives:
        life.start()
    return lives


def finish(settings, progress, size):
    for life in start(settings, progress, size):
        life.join()
        if life.exitcode:
            sys.exit(f"{settings['out']} did not go on: exit code {life.exitcode}.")
    return tunery.Run(settings["out"])


def kill_once(settings, progress, size, aim, dice):
    """Return where the kill fell, or None if the run ended first."""
    lives, number = start(settings, progress, size), NAMES.index(aim)
    times = dice.randint(1, 2) if aim in ("a step", "a save") else 1
    while progress.entered[number] < times and lives[0].is_alive():
        time.sleep(0.0005)
    time.sleep(dice.uniform(0, progress.seconds[number]))
    for life in dice.sample(lives, size):
        with suppress(ProcessLookupError):
            life.kill()
    for life in lives:
        life.join()
    if any(life.exitcode not in (0, -signal.SIGKILL) for life in lives[:1]):
        sys.exit(f"{settings['out']} failed by itself, with exit code {lives[0].exitcode}.")
    return NAMES[progress.phase.value] if lives[0].exitcode and progress.phase.value >= 0 else None


def outcome(run):
    unsteady = ("seconds", "memory")
    return {
        "events": [{key: value for key, value in e.items() if key not in unsteady} for e in run.metrics],
        "last weights": [file.read_bytes() for file in sorted(run.checkpoint("last").rglob("*.safetensors"))],
        "model": (run.model / "model.safetensors").read_bytes(),
        "hidden files": sorted(path.name for path in run.path.rglob(".*") if path.name != ".lock"),
    }


def soak(settings, size, kills, dice, folder):
    progress, places = Progress(), Counter()
    expected = outcome(finish(settings | {"out": folder / "unbroken"}, progress, size))
    settings = settings | {"out": folder / "killed"}
    while (left := kills - places.total()) > 0:
        middle = dice.choices(
            ["start-up", "a step", "an evaluation", "a save", "a save"], k=KILLS_PER_RUN - 4
        )
        for aim in ["start-up", "making the folder", *middle, "publishing", "publishing"][-left:]:
            if place := kill_once(settings, progress, size, aim, dice):
                places[place] += 1
        found = outcome(finish(settings, progress, size))
        if differing := [what for what in expected if found[what] != expected[what]]:
            events = next(
                (pair for pair in zip_longest(found["events"], expected["events"]) if ne(*pair)), ""
            )
            sys.exit(f"The {differing[0]} differ from the unbroken run's. {events}")
        shutil.rmtree(settings["out"])
    return places


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", default=["full", "lora", "ppo", "two", "sharded"])
    options = parser.parse_args()
    silence(True)
    dice, everywhere = random.Random(options.seed), Counter()
    with tempfile.TemporaryDirectory() as name:
        os.environ["TUNERY_CACHE"] = str(Path(name, "cache"))
        model = save_tiny(Path(name, "model"), "gpt2")  # with dropout
        for kind in options.only:
            (folder := Path(name, kind)).mkdir()
            settings = CASES["ppo" if kind == "ppo" else "sft-llama"](lambda *_, **__: model, folder) | {
                "device": "cpu",
                "steps": STEPS,
                "batch_size": 4,
                "micro_batch_tokens": 200,
                "lr": 1e-3,
                "lora": {"rank": 2} if kind == "lora" else None,
                "shard": kind == "sharded",
                "save": {"every": 1, "keep": 1},
                "eval": {
                    "holdout": 0.2,
                    "every": 2,
                    "samples": 0,
                    "best": "reward" if kind == "ppo" else "loss",
                },
            }
            places = soak(
                settings,
                2 if kind in ("two", "sharded") else 1,
                options.kills // len(options.only),
                dice,
                folder,
            )
            print(f"{kind}: " + ", ".join(f"{n} in {place}" for place, n in places.most_common()), flush=True)
            everywhere += places
    if missed := [place for place in NAMES[:-1] if not everywhere[place]]:
        sys.exit(f"No kill fell in {missed[0]}. Give more --kills.")
    print(f"After {everywhere.total()} kills, all events and weights are the unbroken runs', bit for bit.")


if __name__ == "__main__":
    main()
