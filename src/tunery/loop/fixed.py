"""Executing a step in micro-batches of one shape, so that the device compiles the model once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch

from tunery.core.console import warn
from tunery.core.types import Example, T, Tokens, U
from tunery.loop.executor import Executor
from tunery.loop.objective import Loss, Mean, Objective
from tunery.loop.plan import Plan
from tunery.models.batch import ROW_STEP, Batch, FixedBatch, round_up
from tunery.models.networks.network import Network
from tunery.models.weights.masters import Weights, holding


class FixedExecutor(Executor):
    """A short micro-batch is filled up with copies of its first example, whose loss counts for nothing.

    The shape starts as that of `longest`, and grows if an example ever needs more.
    """

    def __init__(self, network: Network, weights: Weights, plan: Plan, longest: Example, most: int) -> None:
        """`most` is the number of examples in a step."""
        super().__init__(network, weights, plan)
        self.most, self.width, self.parts, self._warned = most, 0, 0, False
        self._make_room([longest])

    def batches(self, examples: Sequence[Example]) -> Iterator[tuple[list[int], Batch]]:
        self._make_room(examples)
        passes = -(-self.most // max(1, self.plan.micro_batch_tokens // (self.parts * self.width)))
        rows = -(-self.most // passes)
        for start in range(0, len(examples), rows):
            chosen = examples[start : start + rows]
            batch = self._lay_out([*chosen, *[chosen[0]] * (rows - len(chosen))], len(chosen))
            self._largest = batch.size if rows > 1 else 0
            self.network.checkpoint_layers(self.plan.checkpointed(batch.size))
            yield list(range(start, start + len(chosen))), batch

    def lay_out_ahead(self, examples: Sequence[Example]) -> None:
        """Here it would join the graph of the step before."""

    def backward_pass(self, objective: Objective, batch: Batch, factor: float) -> Loss:
        assert isinstance(batch, FixedBatch)
        rows = len(batch.examples)
        factors = batch.tensor(np.where(np.arange(rows) < batch.real, factor, 0).astype(np.float32))
        loss = self.network(objective, batch)
        (loss.sums * factors).sum().backward()
        self.weights.collect_gradient()
        self.network.device.flush()
        # Read at once, as adding them up on the device would make a new graph for each number of examples.
        metrics = {name: m.map(torch.Tensor.item) for name, m in loss.metrics.items()}
        if metrics and 0 < batch.real < rows:  # they cover the copies too, so take those out
            copies = self.backward_pass(objective, self._lay_out([batch.examples[0]] * rows, 0), 0).metrics
            share = batch.real / rows - 1
            metrics = {k: metrics[k] + Mean(m.total * share, m.count * share) for k, m in copies.items()}
        return Loss(loss.sums.detach().cpu()[: batch.real], metrics)

    def map(self, function: Callable[..., Sequence[T]], examples: Sequence[Example]) -> list[T]:
        def real(network: Network, batch: FixedBatch) -> Sequence[T]:
            results = function(network, batch)[: batch.real]
            network.device.flush()
            return results

        return super().map(real, examples)

    def spread(self, function: Callable[[Sequence[U]], Sequence[T]], items: Sequence[U]) -> list[T]:
        if not self._warned:
            self._warned = True
            warn(
                f"On {self.network.device.name()}, generating compiles the model again for each token. "
                "Give --eval.samples 0, and run metrics that generate on another device with `tunery eval`."
            )
        return super().spread(function, items)

    def _make_room(self, examples: Sequence[Example]) -> None:
        parts = [part for example in examples for part in example.parts]
        sides = [side for part in parts for side in (part.ids, part.context) if side is not None]
        if (longest := max(map(len, sides), default=0)) >= self.width:
            # Some padding in every batch, as `transformers` takes a short cut where there is none.
            limit = getattr(self.network.stock.config.get_text_config(), "max_position_embeddings", None)
            width = round_up(longest + 1, ROW_STEP)
            self.width = max(longest, width if not limit or width + 2 <= limit else 0, self.width)
        self.parts = max([self.parts, *(len(example.parts) for example in examples)])

    def _lay_out(self, examples: Sequence[Example], real: int) -> Batch:
        def filled(example: Example) -> Example:
            first = example.parts[0]
            blank = Tokens(first.ids[:1], first.weights[:1] * 0, first.context)
            return replace(example, parts=(*example.parts, *[blank] * (self.parts - len(example.parts))))

        return FixedBatch(self.network.lay_out([filled(example) for example in examples]), self.width, real)


class RecordedWeights(Weights):
    """Each gradient stands alone: under XLA, writing to a view copies all that it is a view of."""

    def zero_gradient(self) -> None:
        for name, master in self.masters.items():
            self.parameters[name].grad = None
            master.grad = torch.zeros_like(master) if self.parameters[name].requires_grad else None
        self.device.flush()

    def add_gradients(self, gradients: Mapping[str, torch.Tensor]) -> None:
        for name, gradient in gradients.items():
            self.masters[name].grad.add_(gradient)  # type: ignore[union-attr]

    def gradient_norm(self) -> torch.Tensor:
        norm = torch.stack([gradient.norm() for gradient in self._gradients()]).norm()
        self.device.flush()
        return norm

    def divide_gradient(self, divisor: torch.Tensor) -> None:
        for gradient in self._gradients():
            gradient.div_(divisor)

    def refresh(self) -> None:
        super().refresh()
        self.device.flush()

    @contextmanager
    def in_float32(self) -> Iterator[None]:
        with holding(
            self.module, {p: self.master_of.get(p, p).detach().cpu() for p in self.module.parameters()}
        ):
            yield

    def _gradients(self) -> list[torch.Tensor]:
        return [master.grad for master in self.masters.values() if master.grad is not None]
