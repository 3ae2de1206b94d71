"""What the methods for pairs share. They differ in what scores an answer, and in the loss of two scores."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic

import torch
from torch.nn.functional import logsigmoid

from tunery.core.metric import ratio
from tunery.core.types import Example
from tunery.loop.objective import Loss, Mean
from tunery.models.batch import Batch
from tunery.models.networks.network import LanguageNetwork, N

PAIR_METRICS = {name: ratio(name) for name in ("loss", "accuracy", "margin")}


def bradley_terry(chosen: torch.Tensor, rejected: torch.Tensor) -> torch.Tensor:
    return -logsigmoid(chosen - rejected)


def mean_logprobs(network: LanguageNetwork, batch: Batch) -> torch.Tensor:
    """[parts]: each answer's log-probability per token."""
    lengths = batch.sum_by_part(batch.weights).clamp(min=1)
    return batch.sum_by_part(network.predict(batch).logprobs()) / lengths


@dataclass(frozen=True)
class Preference(Generic[N]):
    scores: Callable[[N, Batch], torch.Tensor]
    """[parts]: of each pair's chosen answer, then of its rejected one."""
    loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = bradley_terry

    def count(self, example: Example) -> float:
        return 1.0

    def __call__(self, network: N, batch: Batch) -> Loss:
        found = self._by_pair(network, batch)
        losses = found.pop("loss")
        return Loss(losses, {name: Mean(values.sum(), len(values)) for name, values in found.items()})

    def records(self, network: N, batch: Batch) -> list[dict[str, Any]]:
        found = self._by_pair(network, batch)
        return [dict(zip(found, row, strict=True)) for row in torch.stack([*found.values()], 1).tolist()]

    def _by_pair(self, network: N, batch: Batch) -> dict[str, torch.Tensor]:
        chosen, rejected = self.scores(network, batch).view(-1, 2).T
        margin = chosen - rejected
        # A tie, which every pair is before DPO's first update, is half right.
        return {"loss": self.loss(chosen, rejected), "accuracy": (margin.sign() + 1) / 2, "margin": margin}
