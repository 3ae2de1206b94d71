"""Runs an objective over a step's examples: count first, then micro-batches, then divide once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import torch

from tunery.core.console import warn
from tunery.core.errors import TrainingError
from tunery.core.types import Example
from tunery.devices.brands import is_out_of_memory
from tunery.loop.objective import Loss, Mean, Objective
from tunery.loop.plan import Plan
from tunery.loop.splitting import micro_batches
from tunery.models.batch import Batch
from tunery.models.network import Network
from tunery.models.weights import Weights

T = TypeVar("T")
U = TypeVar("U")


class Executor:
    def __init__(self, network: Network, weights: Weights, plan: Plan) -> None:
        self.network = network
        self.weights = weights
        self.plan = plan
        self.team = network.device.team
        self._largest = 0

    def batches(self, examples: Sequence[Example]) -> Iterator[tuple[list[int], Batch]]:
        """Each micro-batch, with the indices of its examples."""
        for indices in micro_batches(self.network, examples, self.plan.micro_batch_tokens):
            batch = self.network.lay_out([examples[index] for index in indices])
            self._largest = max(self._largest, batch.size if len(indices) > 1 else 0)
            self.network.checkpoint_layers(self.plan.checkpointed(batch.size))
            yield indices, batch

    def backward(
        self, objective: Objective, examples: Sequence[Example], scale: float = 1.0
    ) -> dict[str, Mean]:
        """Leave `scale` times the gradient of the step's mean loss in the weights, and return the metrics."""
        return self.accumulate(objective, examples, scale / sum(map(objective.count, examples)))

    def accumulate(self, objective: Objective, examples: Sequence[Example], factor: float) -> dict[str, Mean]:
        """Leave `factor` times the gradient of these examples' summed loss in the weights."""

        def attempt() -> dict[str, Mean]:
            self.weights.zero_gradient()
            metrics: dict[str, Mean] = {}
            for indices, batch in self.batches(examples):
                loss = self.backward_pass(objective, batch, factor)
                found = [(name, Mean(_detach(m.total), _detach(m.count))) for name, m in loss.metrics.items()]
                for index, total in zip(indices, loss.sums.detach(), strict=True):
                    example = examples[index]
                    share = Mean(total, objective.count(example))
                    found += [
                        ("loss", share),
                        *([(f"loss/{example.source}", share)] if example.source else []),
                    ]
                add_metrics(metrics, found)
            return metrics

        return self.fitting(attempt)

    def backward_pass(self, objective: Objective, batch: Batch, factor: float) -> Loss:
        def run(network: Network, batch: Batch) -> tuple[torch.Tensor, Loss]:
            loss = objective(network, batch)
            return loss.sums.sum() * factor, loss  # a bare tensor, where FSDP looks for the output

        total, loss = self.network(run, batch)
        total.backward()
        return loss

    @torch.no_grad()
    def map(self, function: Callable[..., Sequence[T]], examples: Sequence[Example]) -> list[T]:
        """`function(network, batch)` gives a result per example. Collect them in order, with dropout off."""

        def attempt() -> list[T]:
            results: dict[int, T] = {}
            for indices, batch in self.batches(examples):
                results.update(zip(indices, self.network(function, batch), strict=True))
            return [results[index] for index in range(len(examples))]

        with self.network.without_dropout():
            return self.fitting(attempt)

    @torch.no_grad()
    def spread(self, function: Callable[[Sequence[U]], Sequence[T]], items: Sequence[U]) -> list[T]:
        """`function` gives a result per item, and may call the network many times, as a sampler does."""
        with self.network.without_dropout():
            return list(function(items))

    def fitting(self, attempt: Callable[[], T]) -> T:
        """Call `attempt`, and again with a leaner plan for as long as the device runs out of memory."""
        while True:
            self._largest = 0
            try:
                return attempt()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            # Outside the handler, whose traceback holds the tensors.
            self.network.device.release_memory()
            self._economize()

    def _economize(self) -> None:
        if self._largest > 1:
            self.plan = replace(self.plan, micro_batch_tokens=self._largest // 2)
        elif self.plan.room >= 0:
            self.plan = replace(self.plan, room=-1)
        else:
            raise TrainingError(
                "Out of memory on a single example, with every layer checkpointed. "
                "Try a shorter --max-length, --lora.rank 16, or --quantize 4bit with it."
            )
        warn(f"Out of memory. Trying again with {self.plan.describe()}.")


def add_metrics(metrics: dict[str, Mean], more: Iterable[tuple[str, Mean]]) -> None:
    for name, mean in more:
        metrics[name] = metrics[name] + mean if name in metrics else mean


def _detach(value: torch.Tensor | float) -> torch.Tensor | float:
    return value.detach() if isinstance(value, torch.Tensor) else value
