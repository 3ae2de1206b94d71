"""Summing the gradient over processes a bucket at a time, while the last backward pass still runs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from tunery.models.weights.masters import Weights

_BUCKET = 2**23
"""The fewest numbers in a bucket: enough to use a link's bandwidth."""


class Buckets:
    """Stretches of the gradient's buffer, from its end, as a backward pass finishes them.

    Every process must send every bucket, in this order, whatever became of its own micro-batches.
    """

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._buckets: list[tuple[slice, list[str]]] = []
        self._sent: list[Any] = []
        self._open = False
        end, names = weights.length, []
        for name, start in reversed(weights.starts.items()):
            names.append(name)
            if not start or (end - start >= _BUCKET and start >= weights.first_matrix):
                self._buckets.append((slice(start, end), names))
                end, names = start, []

    @property
    def begun(self) -> bool:
        """Whether a gradient that is still being computed has been sent in part."""
        return self._open and bool(self._sent)

    @contextmanager
    def summing(self) -> Iterator[None]:
        """What has not been sent by the end is sent then. `wait` for the sums."""
        self._sent, self._open = [], True
        try:
            yield
        finally:
            self._open = False
            while len(self._sent) < len(self._buckets):
                self._send()

    @contextmanager
    def sending_early(self) -> Iterator[None]:
        """Around the last micro-batch. An unused parameter holds back its bucket and the later ones."""
        parameters = self._weights.parameters
        awaited = [{name for name in names if parameters[name].requires_grad} for _, names in self._buckets]

        def finished(bucket: set[str], name: str, _: torch.Tensor) -> None:
            bucket.remove(name)
            while len(self._sent) < len(awaited) and not awaited[len(self._sent)]:
                self._weights.collect_gradient()
                self._send()

        with ExitStack() as hooks:
            for bucket in awaited:
                for name in bucket:
                    hook = partial(finished, bucket, name)
                    hooks.enter_context(parameters[name].register_post_accumulate_grad_hook(hook))
            yield

    def _send(self) -> None:
        span, _ = self._buckets[len(self._sent)]
        self._sent.append(dist.all_reduce(self._weights.gradient.view(-1)[span], async_op=True))

    def wait(self) -> None:
        for work in self._sent:
            work.wait()
