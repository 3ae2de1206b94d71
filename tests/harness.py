"""A job's parts, assembled as a run would, for tests that look at gradients."""

import os
import signal
from dataclasses import replace

import torch

from tunery.devices.accelerators import open_device
from tunery.loop import steps as loop
from tunery.models.networks.network import Network
from tunery.run.assembly import assemble
from tunery.run.job import new_job
from tunery.run.trainer import Trainer
from tunery.sampling import waves
from tunery.settings.loading import make_recipe

DEVICE = os.environ.get("TUNERY_TEST_DEVICE", "cpu")
EXACT = {"device": DEVICE, "precision": "fp32"}


class Rig:
    """Holds the first step's examples. LoRA's zero matrices are filled, or half its gradient would be 0."""

    def __init__(self, **settings):
        self.job = new_job(make_recipe({**EXACT, "dropout": 0.0, "batch_size": 6, **settings}))
        self.learner = learner = assemble(
            self.job, open_device(self.job.recipe.device, self.job.recipe.precision)
        )
        self.executor, self.objective = learner.executor, learner.objective
        self.network, self.weights = self.executor.network, self.executor.weights
        self.feed, _ = self.job.feed.start(self.objective, self.executor, self.job.steps)
        self.update = self.job.method.update(self.job, self.objective, self.executor, self.job.steps)
        self.examples = self.feed.examples(1)
        generator = torch.Generator().manual_seed(0)
        for name, master in self.weights.masters.items():
            if "lora_B" in name:
                master.data.copy_(torch.randn(master.shape, generator=generator) / 10)
        self.weights.refresh()

    def gradient(self, **plan):
        """The step's loss and its unclipped gradient, with any part of the plan replaced."""
        self.executor.plan = replace(self.executor.plan, **plan)
        loss = self.executor.backward(self.objective, self.examples)["loss"]
        return float(loss.total / loss.count), flat(m.grad for m in self.weights.masters.values())


def flat(tensors):
    return torch.cat([tensor.detach().flatten().cpu() for tensor in tensors])


def assert_agree(found, expected, tolerance=1e-5):
    """Compare two (loss, gradient) pairs."""
    assert abs(found[0] - expected[0]) <= tolerance * max(1, abs(expected[0]))
    assert expected[1].norm() > 0
    assert (found[1] - expected[1]).norm() <= tolerance * expected[1].norm()


def losses(run):
    return [event["loss"] for event in run.metrics if event["event"] == "train"]


def terminate_in(number, monkeypatch):
    """SIGTERM arrives during that step's update, and so before its evaluation."""
    learn = Trainer._learn

    def signalled(self, step, examples):
        if step == number:
            os.kill(os.getpid(), signal.SIGTERM)
        return learn(self, step, examples)

    monkeypatch.setattr(Trainer, "_learn", signalled)


def signal_in_pass(step, number, patch, team=None):
    """SIGTERM comes to the last process as that pass of that step begins, and is old at once.

    The sampler's tokens count as passes. The list that is returned gets an entry for each of the step's.
    """
    passes, steps, seed_step = [], [], loop.seed_step

    def counted(function):
        def count(*arguments):
            if steps[-1:] == [step]:
                passes.append(None)
                if len(passes) == number and (team is None or team.rank == team.size - 1):
                    os.kill(os.getpid(), signal.SIGTERM)
            return function(*arguments)

        return count

    patch.setattr("tunery.run.signals._GRACE", 0)
    patch.setattr(loop, "seed_step", lambda *keys: steps.append(keys[1]) or seed_step(*keys))
    patch.setattr(Network, "forward", counted(Network.forward))
    patch.setattr(waves, "draw", counted(waves.draw))
    return passes


def stop_at(number):
    return lambda step: "stop" if step.number == number else None
