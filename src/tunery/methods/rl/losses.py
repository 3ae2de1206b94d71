"""The losses of policy gradient methods. Every tensor is [targets]: one number for each sampled token."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from tunery.core.types import Completion
from tunery.loop.objective import Loss, Mean
from tunery.methods.supervised.sft import CrossEntropy
from tunery.models.batch import Batch
from tunery.models.networks.network import LanguageNetwork
from tunery.settings.rl import Kl

TokenLosses = tuple[torch.Tensor, dict[str, torch.Tensor]]
"""The loss, and metrics by name."""
_LARGEST_LOG_RATIO = 20.0
_GAIN, _LARGEST_ERROR = 0.1, 0.2


@dataclass(eq=False)
class PerToken(CrossEntropy):
    """The mean over all the step's sampled tokens. Evaluation scores the rows' own answers."""

    losses: Callable[[LanguageNetwork, Batch], TokenLosses]

    def __call__(self, network: LanguageNetwork, batch: Batch) -> Loss:
        losses, metrics = self.losses(network, batch)
        means = {name: Mean(values.sum(), len(values)) for name, values in metrics.items()}
        return Loss(batch.sum_by_example(losses), means)


class Noted(NamedTuple):
    """What the rollout noted of a batch's completions, with NaN for what this method does not note."""

    logprobs: torch.Tensor
    reference: torch.Tensor
    masked: torch.Tensor
    values: torch.Tensor
    advantages: torch.Tensor
    returns: torch.Tensor

    @classmethod
    def of(cls, batch: Batch) -> "Noted":
        columns = [
            [getattr(found, name) or [np.nan] * len(found.logprobs) for name in cls._fields]
            for found in (example.read(Completion) for example in batch.examples)
        ]
        return cls(*batch.tensor(np.concatenate(columns, axis=1, dtype=np.float32)))


def clipped_surrogate(
    logprobs: torch.Tensor, old: torch.Tensor, advantages: torch.Tensor, clip: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """PPO's policy loss, and where the clip took its gradient away."""
    ratio = (logprobs - old).clamp(max=_LARGEST_LOG_RATIO).exp()
    free, held = -advantages * ratio, -advantages * ratio.clamp(1 - clip, 1 + clip)
    return torch.where(held > free, held, free), held > free


def clipped_value_loss(
    values: torch.Tensor, old: torch.Tensor, returns: torch.Tensor, clip: float
) -> torch.Tensor:
    held = values.clamp(old - clip, old + clip)
    return torch.maximum((values - returns).square(), (held - returns).square()) / 2


def kl_estimate(logprobs: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    """Of KL(policy, reference) from the policy's own samples: r - 1 - log r, which is never negative."""
    log_ratio = (reference - logprobs).clamp(max=_LARGEST_LOG_RATIO)
    return log_ratio.expm1() - log_ratio


class KlControl:
    """The coefficient of the KL penalty (Ziegler et al., 2019, arXiv:1909.08593, section 2.2)."""

    def __init__(self, settings: Kl) -> None:
        self.coefficient, self._target = settings.coefficient or 0.0, settings.target

    def observe(self, kl: float) -> None:
        """After a rollout with this KL per token, move towards the target, if there is one."""
        if self._target:
            self.coefficient *= 1 + _GAIN * min(max(kl / self._target - 1, -_LARGEST_ERROR), _LARGEST_ERROR)

    def state_dict(self) -> dict[str, Any]:
        return {"coefficient": self.coefficient}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.coefficient = state["coefficient"]
