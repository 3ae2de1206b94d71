"""What the methods with a critic note of a rollout, and the credit that they assign."""

from dataclasses import replace

import numpy as np
import torch

from tunery.core.types import Completion, Numbers
from tunery.methods.rl.advantages import gae, whiten
from tunery.methods.rl.policy import Policy
from tunery.models.batch import Batch
from tunery.models.networks.critic import CriticNetwork
from tunery.models.networks.network import LanguageNetwork


def values(network: LanguageNetwork, hidden: torch.Tensor) -> torch.Tensor:
    assert isinstance(network, CriticNetwork)
    return network.values(hidden)


def measure(policy: Policy, network: LanguageNetwork, batch: Batch) -> dict[str, torch.Tensor]:
    predictions = network.predict(batch)
    masked = {"masked": policy.mask.logprobs(network, batch, predictions)} if policy.mask else {}
    return {
        "logprobs": predictions.logprobs(policy.temperature),
        "values": values(network, predictions.hidden),
        **masked,
    }


def credit(policy: Policy, completions: list[Completion], rewards: Numbers) -> list[Completion]:
    """Each token pays its KL penalty, the last one earns the reward, and GAE passes both back."""
    critic, known = policy.settings.critic, np.flatnonzero(~np.isnan(rewards))
    # A completion without a reward teaches neither the policy nor the critic anything.
    credited = [replace(c, advantages=[0.0] * len(c.values), returns=c.values) for c in completions]
    # Centred, so that the critic is right on average from the start, whatever the reward's offset.
    centred, estimates = rewards - (rewards[known].mean() if len(known) else 0), []
    for place in known:
        found = completions[place]
        earned = policy.control.coefficient * np.subtract(found.reference or found.logprobs, found.logprobs)
        earned[-1] += centred[place]
        estimates.append(gae(earned, np.array(found.values), critic.gamma, critic.lam))
    for place, estimate, advantages in zip(known, estimates, whiten(estimates), strict=True):
        returns = estimate + completions[place].values
        credited[place] = replace(
            completions[place], advantages=advantages.tolist(), returns=returns.tolist()
        )
    return credited
