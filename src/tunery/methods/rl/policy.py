"""The policy's objective. An RL method is an `Algorithm`: what it notes, its credit and its loss."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, cast

import numpy as np
import torch

from tunery.core.types import Completion, Example, Numbers, Stateful
from tunery.loop.executor import Executor
from tunery.methods.method import Resolved
from tunery.methods.rl.losses import KlControl, PerToken, TokenLosses, kl_estimate
from tunery.methods.rl.schedule import Schedule
from tunery.models.batch import Batch
from tunery.models.networks.critic import SavedHead
from tunery.models.networks.frozen import Reference, Snapshot
from tunery.models.networks.network import LanguageNetwork, Network
from tunery.models.networks.predictions import Predictions
from tunery.models.weights.masters import Weights
from tunery.sampling.generator import Guide
from tunery.settings.rl import RewardSettings

KL_SAMPLE = 8
"""Without a KL penalty, the reference reads one completion in this many."""


class Mask(Stateful, Protocol):
    """Limits the tokens that the policy may choose."""

    guide: Guide

    def begin_rollout(self, executor: Executor, number: int) -> None:
        """A resume may call this again for the same rollout."""

    def logprobs(self, network: Network, batch: Batch, predictions: Predictions) -> torch.Tensor: ...


@dataclass(frozen=True, kw_only=True)
class Algorithm:
    measure: Callable[["Policy", LanguageNetwork, Batch], dict[str, torch.Tensor]]
    """Fields of `Completion` to note before the first update. `logprobs` here replace the sampler's."""
    credit: Callable[["Policy", list[Completion], Numbers], list[Completion]]
    """From the rewards, of which a missing one is NaN, to the completions with their `advantages`."""
    losses: Callable[["Policy", LanguageNetwork, Batch], TokenLosses]
    group: int = 1
    """The default of `rollout.group`, as `passes` is of `rollout.passes`."""
    passes: int = 1
    compares_groups: bool = False
    critic: bool = False
    mask: Callable[[RewardSettings, LanguageNetwork], Mask] | None = None
    snapshot: bool = False
    """Whether it needs a second copy of the policy."""


class Policy(PerToken):
    def __init__(self, algorithm: Algorithm, job: Resolved, network: LanguageNetwork) -> None:
        super().__init__(partial(algorithm.losses, self))
        self.algorithm, self.control = algorithm, KlControl(job.recipe.kl)
        self.settings: RewardSettings = job.recipe
        self.schedule, self.temperature = (
            Schedule(job.recipe.rollout, job.recipe),
            job.recipe.rollout.temperature,
        )
        # Evaluation needs no reference, whose model may be out of reach by then.
        self._reference = Reference(network, job.base, job.tokenizer) if network.training else None
        self.mask = algorithm.mask(self.settings, network) if algorithm.mask else None
        self.snapshot = Snapshot(network) if algorithm.snapshot else None

    def learn_from(
        self, executor: Executor, examples: list[Example], rewards: Numbers
    ) -> tuple[list[Example], dict[str, float]]:
        """The completions with all that the loss reads, and the rollout's metrics."""
        drawn = [example.read(Completion) for example in examples]
        measured = _by_example(executor, partial(self.algorithm.measure, self), examples)
        # With no penalty the KL is only logged, and a sample of the rollout is enough for that.
        count = len(examples) if self.control.coefficient else -(-len(examples) // KL_SAMPLE)
        for notes, more in zip(measured, _by_example(executor, self._refer, examples[:count]), strict=False):
            notes |= more
        completions = [replace(found, **notes) for found, notes in zip(drawn, measured, strict=True)]
        policy = _joined(c.logprobs for c in completions[:count])
        reference = _joined(c.reference for c in completions[:count])
        kl = float(kl_estimate(torch.from_numpy(policy), torch.from_numpy(reference)).mean())
        self.control.observe(kl)  # first, so that credit, loss and log all have one coefficient
        metrics = {"kl": kl}
        if "logprobs" in measured[0]:  # else the loss measures the gap, at no cost
            gaps = _joined(c.masked or c.logprobs for c in completions) - _joined(c.logprobs for c in drawn)
            metrics["sampler_gap"] = float(np.abs(gaps).mean())
        metrics |= {"kl_coefficient": self.control.coefficient} if self.settings.kl.target else {}
        credited = self.algorithm.credit(self, completions, rewards)
        return [replace(e, info=info) for e, info in zip(examples, credited, strict=True)], metrics

    def _refer(self, network: LanguageNetwork, batch: Batch) -> dict[str, torch.Tensor]:
        assert self._reference
        return {"reference": self._reference.logprobs(network, batch, self.temperature)}

    def state(self, weights: Weights) -> dict[str, Stateful]:
        parts = {
            "kl": self.control,
            "value_head": self.algorithm.critic and SavedHead(weights),
            "mask_policy": self.mask,
        }
        return {name: cast(Stateful, part) for name, part in parts.items() if part}


def _by_example(
    executor: Executor,
    measure: Callable[[LanguageNetwork, Batch], dict[str, torch.Tensor]],
    examples: Sequence[Example],
) -> list[dict[str, Any]]:
    """What `measure` finds for each sampled token, as fields of each example's `Completion`."""

    def split(network: LanguageNetwork, batch: Batch) -> list[dict[str, Any]]:
        lengths = [round(example.weight) for example in batch.examples]
        found = {name: values.cpu().split(lengths) for name, values in measure(network, batch).items()}
        return [{name: parts[at].tolist() for name, parts in found.items()} for at in range(len(lengths))]

    return executor.map(split, examples)


def _joined(sequences: Iterable[Sequence[float]]) -> Numbers:
    return np.concatenate([*sequences], dtype=np.float64)
