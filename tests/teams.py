"""Many pieces of work in one launch of a team, as starting a process takes longer than any of them."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from harness import DEVICE, EXACT, flat

from tunery.commands.resume import resume_with
from tunery.commands.train import train_with
from tunery.core.errors import TuneryError
from tunery.devices.accelerators import find_device_type, open_device
from tunery.devices.distributed.launch import on_every_process
from tunery.run.assembly import assemble
from tunery.run.job import new_job
from tunery.run.resume.overrides import change
from tunery.settings.loading import make_recipe
from tunery.storage.folder import Run


def launch(size, works):
    """Each `work(team)`'s results by rank, under its key. An error that all processes share is a result."""
    if find_device_type(DEVICE).count() < size:
        pytest.skip(f"needs {size} {DEVICE} devices")
    return on_every_process(partial(_each, works), DEVICE, size)


def _each(works, team):
    results = {}
    for key, work in works.items():
        try:
            found = work(team)
        except (TuneryError, SystemExit) as error:
            if not team.agree_on(error):
                raise
            found = error
        results[key] = team.gather(found)
    return results


def train(team, **settings):
    return train_with(make_recipe(EXACT | settings), team)


def resume(team, folder, **changes):
    return resume_with(Run(folder), change(Run(folder), changes).recipe, team)


class Step:
    """A job's first step on a team, with every weight moved off its start so that no gradient is 0."""

    def __init__(self, team, settings):
        self.job = new_job(make_recipe({**EXACT, "dropout": 0.0, "batch_size": 6, **settings}))
        learner = assemble(self.job, open_device(DEVICE, self.job.recipe.precision, team))
        self.executor, self.objective = learner.executor, learner.objective
        self.weights = self.executor.weights
        self.examples = self.job.feed.start(self.objective, self.executor, self.job.steps)[0].examples(1)
        generator = torch.Generator().manual_seed(0)
        for name, piece in self.weights.pieces.items():
            noise = torch.randn(self.weights.masters[name].shape, generator=generator) / 50
            piece.data.add_(self.weights.piece(name, noise))
        self.weights.refresh()

    def gradient(self, examples, **plan):
        """The loss, and on the first process the unclipped gradient."""
        self.executor.plan = replace(self.executor.plan, **plan)
        loss = self.executor.backward(self.objective, examples)["loss"]
        whole = [self.weights.whole(name, piece.grad) for name, piece in self.weights.pieces.items()]
        return float(loss.total / loss.count), flat(whole) if self.executor.team.leads else None
