"""The settings of an RL run that its recipe leaves open. docs/defaults.md has the runs that chose them."""

import math

from tunery.methods.method import Resolved
from tunery.methods.rewards.rewards import is_model
from tunery.methods.supervised.sft import hidden_size


def with_rl_defaults(job: Resolved) -> Resolved:
    recipe, kl = job.recipe, job.recipe.kl
    if kl.coefficient is None:
        # A policy that strays far enough finds a model's blind spots. A rule is what it was asked to meet.
        penalized = kl.target or any(is_model(reward.path) for reward in recipe.rewards)
        job = job.with_settings(kl=kl.changed(coefficient=0.04 if penalized else 0.0))
    # The policy makes its own data, so the last rollouts have as much to teach as the first.
    return job.with_defaults(schedule="constant", lr=float(f"{_learning_rate(job):.2g}"))


def _learning_rate(job: Resolved) -> float:
    # From what learns on the smallest models to the 1e-6 or so that is usual at 7B parameters.
    rate = min(5e-5, 32 / hidden_size(job.config) ** 2)
    if job.recipe.lora:
        rate = max(4 * rate, 2e-5)
    return rate * math.sqrt(min(job.recipe.batch_size, 64) / 16)
