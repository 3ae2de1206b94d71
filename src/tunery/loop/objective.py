"""What a method minimizes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar, runtime_checkable

import torch

from tunery.core.types import Example
from tunery.models.batch import Batch
from tunery.models.networks.network import Network

M = TypeVar("M", bound=Network, contravariant=True)
Sweep = Callable[[Callable[..., Sequence[Any]], Sequence[Example]], list[Any]]
"""The executor's `map`: a result for each example, without a gradient, and the same on every process."""


@dataclass(frozen=True)
class Mean:
    """A metric as a total and a count, which add up over micro-batches and processes before they divide."""

    total: torch.Tensor | float
    count: torch.Tensor | float

    def map(self, function: Callable[[torch.Tensor], torch.Tensor | float]) -> "Mean":
        return Mean(*(function(x) if isinstance(x, torch.Tensor) else x for x in (self.total, self.count)))

    def __add__(self, other: "Mean") -> "Mean":
        return Mean(self.total + other.total, self.count + other.count)


@dataclass(frozen=True)
class Loss:
    sums: torch.Tensor
    """[examples]: each example's summed loss. The loop divides by the step's count."""
    metrics: Mapping[str, Mean] = field(default_factory=dict)


class Objective(Protocol[M]):
    def count(self, example: Example) -> float:
        """The example's share of the divisor, known before the forward pass."""
        ...

    def __call__(self, network: M, batch: Batch) -> Loss: ...


@runtime_checkable
class StepWide(Protocol):
    """An objective with a term that depends on the whole step, and has no gradient."""

    def for_step(self, examples: Sequence[Example], sweep: Sweep) -> Objective:
        """The objective for this one step, in which each example's loss stands alone."""
        ...
