"""The loop."""

import time
from collections.abc import Iterator

import numpy as np
import torch

from tunery.core.types import Feed, Step
from tunery.loop.update import Update


def seed_step(seed: int, step: int, rank: int = 0) -> None:
    """Random state comes from the seed and the step, so a resumed run has none to restore."""
    torch.manual_seed(int(np.random.SeedSequence([seed, step, rank]).generate_state(1)[0]))


def train_steps(
    feed: Feed, update: Update, *, seed: int, done: int, total: int, rank: int = 0
) -> Iterator[Step]:
    for number in range(done + 1, total + 1):
        began = time.perf_counter()
        seed_step(seed, number)
        examples = feed.examples(number)
        if rank:  # the examples are the same on every process; the dropout must not be
            seed_step(seed, number, rank)
        metrics = update(number, examples) | getattr(feed, "metrics", {})
        metrics["examples"] = len(examples)
        metrics["tokens"] = sum(example.tokens for example in examples)
        metrics["seconds"] = time.perf_counter() - began
        yield Step(number, total, number / feed.steps_per_epoch, metrics)
