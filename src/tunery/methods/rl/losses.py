"""The losses of policy gradient methods. Every tensor is [targets]: one number for each sampled token."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tunery.core.types import Example
from tunery.loop.objective import Loss, Mean
from tunery.models.batch import Batch

TokenLosses = tuple[torch.Tensor, dict[str, torch.Tensor]]
"""The loss, and metrics by name."""
_LARGEST_LOG_RATIO = 20.0


@dataclass(frozen=True)
class PerToken:
    """An objective that is the mean over all the step's sampled tokens."""

    losses: Callable[[Any, Batch], TokenLosses]

    def count(self, example: Example) -> float:
        return example.weight

    def __call__(self, network: Any, batch: Batch) -> Loss:
        losses, metrics = self.losses(network, batch)
        means = {name: Mean(values.sum(), len(values)) for name, values in metrics.items()}
        return Loss(batch.sum_by_example(losses), means)


def recorded(batch: Batch, name: str) -> torch.Tensor:
    """What the rollout noted for each token."""
    return batch.tensor(np.concatenate([example.info[name] for example in batch.examples], dtype=np.float32))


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
