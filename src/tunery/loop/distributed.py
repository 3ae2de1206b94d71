"""Executing a step on several processes. Each is given all of it, does a share, and gets the whole result."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from typing import Any

import numpy as np

from tunery.core.errors import TrainingError
from tunery.core.types import Example, T, U
from tunery.core.users_code import Interrupted, running
from tunery.devices.device import is_out_of_memory
from tunery.loop.executor import Executor, add_metrics
from tunery.loop.objective import Mean, Objective
from tunery.loop.splitting import example_tokens, micro_batches
from tunery.models.batch import Batch, distinct_tokens, shared_length, sort_key
from tunery.models.networks.network import Network
from tunery.models.weights.buckets import Buckets


def share_out(network: Network, examples: Sequence[Example], count: int) -> list[list[int]]:
    """The indices of each process's examples, such that the busiest has the fewest tokens to compute."""
    sizes = [example_tokens(network, example) for example in examples]
    if not network.sharing or not examples:
        return _dealt(sizes, count)
    order = sorted(range(len(examples)), key=lambda index: sort_key(examples[index].parts[0].ids))
    firsts = [examples[index].parts[0].ids for index in order]
    shared = [0, *map(shared_length, firsts, firsts[1:])]
    common = min(shared[1:], default=0)  # every process computes this much once, however they are shared
    added = np.array([sizes[index] for index in order]) - np.maximum(shared, common)
    # Runs of the sorted examples keep their prefixes together; dealing them out gives more even shares.
    owners = (added.cumsum() - added / 2) * count // (added.sum() + 1)
    runs = [sorted(np.array(order)[owners == rank].tolist()) for rank in range(count)]

    def busiest(shares: list[list[int]]) -> int:
        return max(
            distinct_tokens([p.ids for index in share for p in examples[index].parts]) for share in shares
        )

    return min(runs, _dealt([size - common for size in sizes], count), key=busiest)


def _dealt(sizes: list[int], count: int) -> list[list[int]]:
    """The largest first, each to the process that has the least."""
    shares: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, rank) for rank in range(count)]
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        load, rank = loads[0]
        shares[rank].append(index)
        heapq.heapreplace(loads, (load + sizes[index], rank))
    return [sorted(share) for share in shares]


class _Spoiled(Exception):
    """Memory ran out after part of the gradient had been sent."""


class ReplicatedExecutor(Executor):
    """A process does its share without the others, so it can run out of memory and try again alone."""

    def backward(
        self, objective: Objective, examples: Sequence[Example], scale: float = 1.0
    ) -> dict[str, Mean]:
        objective = self.for_step(objective, examples)
        factor = scale / sum(objective.count(example) for example in examples)
        metrics: dict[str, Mean] = {}
        for theirs in self._summed(objective, examples, factor):
            add_metrics(metrics, theirs.items())
        return metrics

    @cached_property
    def _buckets(self) -> Buckets:
        return Buckets(self.weights)

    def _summed(
        self, objective: Objective, examples: Sequence[Example], factor: float
    ) -> list[dict[str, Mean]]:
        """Leave the sum of all processes' gradients in the weights, and return each one's metrics."""
        own = self.own(examples)
        self.team.gather(None)  # none may send buckets to one that has failed since the last exchange
        while True:
            found = None
            with self._buckets.summing(), suppress(_Spoiled):
                found = self.accumulate(objective, own, factor)
            shares = self.team.gather(found and self.read(found))
            self._buckets.wait()
            if None not in shares:
                return [share for share in shares if share]
            self.network.device.release_memory()

    def _last_pass(self) -> AbstractContextManager[None]:
        # A CUDA graph adds to the gradient without telling the hooks.
        return nullcontext() if self.network.graphs else self._buckets.sending_early()

    def _economize(self) -> None:
        super()._economize()
        if self._buckets.begun:
            raise _Spoiled

    def own(self, examples: Sequence[Example]) -> Sequence[Example]:
        return [
            examples[index] for index in share_out(self.network, examples, self.team.size)[self.team.rank]
        ]

    def map(self, function: Callable[..., Sequence[T]], examples: Sequence[Example]) -> list[T]:
        alone = super().map
        with (
            self.network.without_dropout(),
            self._share(examples, lambda batch: alone(function, batch.examples)) as own,
        ):
            found = dict(zip(own, alone(function, [examples[index] for index in own]), strict=True))
        results = {index: result for theirs in self.team.gather(found) for index, result in theirs.items()}
        return [results[index] for index in range(len(examples))]

    def spread(self, function: Callable[[Sequence[U]], Sequence[T]], items: Sequence[U]) -> list[T]:
        # In runs, as a prompt's completions lie side by side.
        places = np.array_split(np.arange(len(items)), self.team.size)[self.team.rank]
        own = [items[place] for place in places.tolist()]
        with self.weights.gathered():
            found = super().spread(function, own) if own else []
        return [result for theirs in self.team.gather(found) for result in theirs]

    @contextmanager
    def _share(self, examples: Sequence[Example], idle: Callable[[Batch], Any]) -> Iterator[list[int]]:
        """Inside, this process works on these of the examples. `idle` is a pass that changes nothing."""
        yield share_out(self.network, examples, self.team.size)[self.team.rank]


class ShardedExecutor(ReplicatedExecutor):
    """Every forward pass gathers weights from all processes, so all run the same number of micro-batches."""

    weights: Any

    def spread(self, function: Callable[[Sequence[U]], Sequence[T]], items: Sequence[U]) -> list[T]:
        self._before_pass()
        return super().spread(function, items)

    def _summed(
        self, objective: Objective, examples: Sequence[Example], factor: float
    ) -> list[dict[str, Mean]]:
        """FSDP sums the gradient, in each backward pass."""

        def idle(batch: Batch) -> None:
            self._before_pass()
            self.backward_pass(objective, batch, 0.0)

        with self._share(examples, idle) as own:
            found = self.accumulate(objective, [examples[index] for index in own], factor)
        return self.team.gather(self.read(found))

    def _last_pass(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _before_pass(self) -> None:
        """All give up at the same micro-batch, or the others would wait for this one's weights."""
        if running.overdue and (number := max(self.team.gather(running.overdue()))):
            self.team.agreed = Interrupted(number)
            raise self.team.agreed

    def fitting(self, attempt: Callable[[], T]) -> T:
        """No second try: the others are part-way through the pass, and cannot be called back."""
        try:
            return attempt()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise TrainingError(
                f"Out of memory with sharded weights and {self.plan.describe()}. "
                "Resume with a smaller --micro-batch-tokens, a lower --memory or more --devices."
            ) from error

    @contextmanager
    def _share(self, examples: Sequence[Example], idle: Callable[[Batch], Any]) -> Iterator[list[int]]:
        own = share_out(self.network, examples, self.team.size)[self.team.rank]
        passes = len(micro_batches(self.network, [examples[i] for i in own], self.plan.micro_batch_tokens))
        missing = max(self.team.gather(passes)) - passes
        try:
            yield own
            for _ in range(missing):
                ((_, batch),) = self.batches([min(examples, key=lambda example: example.tokens)])
                self.fitting(partial(idle, batch))
        finally:
            self.weights.reshard()
