"""Group Relative Policy Optimization (Shao et al., 2024, arXiv:2402.03300), equations 3 and 4.

The loss is the mean over all the step's tokens, not a mean of each completion's mean, which would spare
long wrong answers. `advantage` can drop the division by the group's deviation, or leave each completion
out of its own baseline.

Try: tunery train examples/sentiment-grpo.yaml
"""

from dataclasses import replace

import torch

from tunery.core.types import Completion, Numbers
from tunery.methods.rl.advantages import group_advantages
from tunery.methods.rl.losses import Noted, TokenLosses, clipped_surrogate, kl_estimate
from tunery.methods.rl.method import rl_method
from tunery.methods.rl.policy import Algorithm, Policy
from tunery.models.batch import Batch
from tunery.models.networks.network import LanguageNetwork


def _is_fresh(policy: Policy) -> bool:
    """With one update on a rollout, the old policy is the present one, and needs no pass of its own."""
    return policy.schedule.steps == 1


def _measure(policy: Policy, network: LanguageNetwork, batch: Batch) -> dict[str, torch.Tensor]:
    return {} if _is_fresh(policy) else {"logprobs": network.predict(batch).logprobs(policy.temperature)}


def _credit(policy: Policy, completions: list[Completion], rewards: Numbers) -> list[Completion]:
    advantages = group_advantages(rewards.reshape(-1, policy.schedule.group), policy.settings.advantage)
    return [
        replace(completion, advantages=[advantage] * len(completion.logprobs))
        for completion, advantage in zip(completions, advantages.ravel().tolist(), strict=True)
    ]


def _losses(policy: Policy, network: LanguageNetwork, batch: Batch) -> TokenLosses:
    new, noted = network.predict(batch).logprobs(policy.temperature), Noted.of(batch)
    old = new.detach() if _is_fresh(policy) else noted.logprobs
    surrogate, clipped = clipped_surrogate(new, old, noted.advantages, policy.settings.ratio_clip)
    metrics = {"clip_fraction": clipped}
    if _is_fresh(policy):
        metrics["sampler_gap"] = (old - noted.logprobs).abs()
    if not policy.control.coefficient:
        return surrogate, metrics
    kl = kl_estimate(new, noted.reference)
    return surrogate + policy.control.coefficient * kl, {"kl": kl, **metrics}


GRPO = Algorithm(measure=_measure, credit=_credit, losses=_losses, group=8, compares_groups=True)
METHOD = rl_method(GRPO, "advantage", "ratio_clip")
