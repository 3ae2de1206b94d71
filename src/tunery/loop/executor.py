"""Runs an objective over a step's examples: count first, then micro-batches, then divide once."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import torch

from tunery.core.console import warn
from tunery.core.errors import TrainingError
from tunery.core.types import Example, T, U
from tunery.core.users_code import give_way
from tunery.devices.device import is_out_of_memory
from tunery.loop.balancing import Balancing
from tunery.loop.objective import Loss, Mean, Objective, StepWide
from tunery.loop.plan import Plan
from tunery.loop.splitting import micro_batches
from tunery.models.batch import Batch
from tunery.models.networks.network import Network
from tunery.models.weights.masters import Weights


class Executor:
    def __init__(self, network: Network, weights: Weights, plan: Plan) -> None:
        self.network = network
        self.weights = weights
        self.plan = plan
        self.team = network.device.team
        self.meanwhile: Callable[[], None] | None = None
        """Work for the host, to be done once before it next waits for the device."""
        self.balancing: Balancing | None = None
        self._largest = 0
        self._ahead: tuple[object, list[tuple[list[int], Batch]]] | None = None

    def own(self, examples: Sequence[Example]) -> Sequence[Example]:
        """This process's share of a step."""
        return examples

    def lay_out_ahead(self, examples: Sequence[Example]) -> None:
        own = self.own(examples)
        self._ahead = self._circumstances(own), list(self._laid_out(own))

    def _circumstances(self, examples: Sequence[Example]) -> object:
        """All that a layout depends on."""
        network = self.network
        return [*examples], self.plan, network.backend, network.training, torch.is_grad_enabled()

    def _laid_out(self, examples: Sequence[Example]) -> Iterator[tuple[list[int], Batch]]:
        for indices in micro_batches(self.network, examples, self.plan.micro_batch_tokens):
            yield indices, self.network.lay_out([examples[index] for index in indices])

    def batches(self, examples: Sequence[Example]) -> Iterator[tuple[list[int], Batch]]:
        """Each micro-batch, with the indices of its examples."""
        ready = self._ahead[1] if self._ahead and self._ahead[0] == self._circumstances(examples) else None
        for indices, batch in ready or self._laid_out(examples):
            self._largest = max(self._largest, batch.size if len(indices) > 1 else 0)
            self.network.checkpoint_layers(self.plan.checkpointed(batch.size), self.plan.offloads(batch.size))
            yield indices, batch

    def backward(
        self, objective: Objective, examples: Sequence[Example], scale: float = 1.0
    ) -> dict[str, Mean]:
        """Leave `scale` times the gradient of the step's mean loss in the weights, and return the metrics."""
        objective = self.for_step(objective, examples)
        return self.accumulate(objective, examples, scale / sum(map(objective.count, examples)))

    def for_step(self, objective: Objective, examples: Sequence[Example]) -> Objective:
        """Settle what depends on the whole step, before it is split over processes and micro-batches."""
        if isinstance(objective, StepWide):
            objective = objective.for_step(examples, self.map)
        return self.balancing.added_to(objective, examples, self.map) if self.balancing else objective

    def accumulate(self, objective: Objective, examples: Sequence[Example], factor: float) -> dict[str, Mean]:
        """Leave `factor` times the gradient of these examples' summed loss in the weights."""

        def attempt() -> dict[str, Mean]:
            self.weights.zero_gradient()
            metrics: dict[str, Mean] = {}
            left = len(examples)
            for indices, batch in self.batches(examples):
                self._before_pass()
                left -= len(indices)
                with nullcontext() if left else self._last_pass():
                    loss = self.backward_pass(objective, batch, factor)
                add_metrics(
                    metrics,
                    [*loss.metrics.items(), *_losses(objective, batch.examples[: len(indices)], loss)],
                )
            return metrics

        return self.fitting(attempt)

    def _before_pass(self) -> None:
        give_way()

    def _last_pass(self) -> AbstractContextManager[None]:
        return nullcontext()

    def backward_pass(self, objective: Objective, batch: Batch, factor: float) -> Loss:
        def run(network: Network, batch: Batch) -> tuple[torch.Tensor, Loss]:
            loss = objective(network, batch)
            return loss.sums.sum() * factor, loss  # a bare tensor, where FSDP looks for the output

        total, loss = self.network(run, batch)
        total.backward()
        self.weights.collect_gradient()
        return Loss(loss.sums.detach(), {k: m.map(torch.detach) for k, m in loss.metrics.items()})

    def read(self, means: Mapping[str, Mean]) -> dict[str, Mean]:
        """As plain numbers, with one wait for the device."""
        values = [value for mean in means.values() for value in (mean.total, mean.count)]
        away = {at: x.float() for at, x in enumerate(values) if isinstance(x, torch.Tensor) and not x.is_cpu}
        stacked = torch.stack([*away.values()]) if away else torch.empty(0)
        work, self.meanwhile = self.meanwhile, None
        if work:
            work()
        found = dict(zip(away, stacked.tolist(), strict=True))
        numbers = iter([float(found.get(at, value)) for at, value in enumerate(values)])
        return {name: Mean(next(numbers), next(numbers)) for name in means}

    @torch.no_grad()
    def map(self, function: Callable[..., Sequence[T]], examples: Sequence[Example]) -> list[T]:
        """`function(network, batch)` gives a result per example. Collect them in order, with dropout off."""

        def attempt() -> list[T]:
            results: dict[int, T] = {}
            for indices, batch in self.batches(examples):
                self._before_pass()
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
            self._economize()
            self.network.device.release_memory()

    def _economize(self) -> None:
        if self.network.graphs:  # their memory is of no use to any other work
            self.network.drop_graphs()
            warn("Out of memory. Trying again without CUDA graphs.")
            return
        if self._largest > 1:
            self.plan = replace(self.plan, micro_batch_tokens=self._largest // 2)
        elif self.plan.room >= 0:
            self.plan = replace(self.plan, room=-1)
        else:
            raise TrainingError(
                "Out of memory on a single example, with gradient checkpointing on every layer. "
                "Try a shorter --max-length, --lora.rank 16, or --quantize 4bit with it."
            )
        warn(f"Out of memory. Trying again with {self.plan.describe()}.")


def _losses(objective: Objective, examples: Sequence[Example], loss: Loss) -> Iterator[tuple[str, Mean]]:
    """Of all these examples, and of each source's."""
    whole = Mean(loss.sums.sum(), sum(map(objective.count, examples)))
    yield "loss", whole
    for source in filter(None, dict.fromkeys(example.source for example in examples)):
        own = [at for at, example in enumerate(examples) if example.source == source]
        if len(own) == len(examples):
            yield f"loss/{source}", whole
        else:
            total = torch.stack([loss.sums[at] for at in own]).sum()
            yield f"loss/{source}", Mean(total, sum(objective.count(examples[at]) for at in own))


def add_metrics(metrics: dict[str, Mean], more: Iterable[tuple[str, Mean]]) -> None:
    for name, mean in more:
        metrics[name] = metrics[name] + mean if name in metrics else mean
