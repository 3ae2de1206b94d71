"""The loss: the forward KL on a row's own tokens, and the reverse KL on those that the student sampled."""

from typing import Any

import numpy as np

from tunery.core.metric import ratio
from tunery.core.types import Completion, Example
from tunery.loop.objective import Loss, Mean
from tunery.models.batch import Batch
from tunery.models.networks.causal import CausalNetwork
from tunery.models.networks.teacher import Teacher

METRICS = {name: ratio(name, "count") for name in ("loss", "forward_kl", "reverse_kl", "agreement")}


def _is_sampled(example: Example) -> bool:
    return isinstance(example.info, Completion)


class Divergence:
    def __init__(self, teacher: Teacher, temperature: float) -> None:
        self.teacher, self._temperature = teacher, temperature

    def count(self, example: Example) -> float:
        return example.weight

    def __call__(self, network: CausalNetwork, batch: Batch) -> Loss:
        sampled = [np.full(len(part.ids), _is_sampled(e)) for e in batch.examples for part in e.parts]
        reverse = batch.at_targets(sampled)
        losses = self.teacher.divergence(network, batch, reverse, self._temperature) * batch.weights
        means = {
            name: Mean((losses * own).sum(), (batch.weights * own).sum())
            for name, own in {"forward_kl": ~reverse, "reverse_kl": reverse}.items()
        }
        return Loss(batch.sum_by_example(losses), means)

    def records(self, network: CausalNetwork, batch: Batch) -> list[dict[str, Any]]:
        """At temperature 1 whatever the run's, so that any two students can be compared."""
        judged = self.teacher.closeness(network, batch) * batch.weights[:, None]
        columns = (batch.sum_by_example(column).tolist() for column in judged.T)
        return [
            {"loss": reverse if _is_sampled(example) else forward, "count": example.weight}
            | {"forward_kl": forward, "reverse_kl": reverse, "agreement": same}
            for example, forward, reverse, same in zip(batch.examples, *columns, strict=True)
        ]
