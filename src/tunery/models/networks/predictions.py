"""The LM head, run only at targets and a chunk at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.utils.checkpoint import checkpoint

from tunery.models.kernels.head import log_softmax

CHUNK_LOGITS = 2**24
"""Logits in one chunk. The last chunk keeps them for the backward pass; the others compute them again."""


@dataclass(frozen=True)
class Predictions:
    """What the model says at each target of a batch."""

    hidden: torch.Tensor
    """[targets, hidden]: the input of the LM head."""
    labels: torch.Tensor
    logits: Callable[[slice], torch.Tensor]
    """The logits of some of the targets."""
    vocabulary: int
    fused: Callable[[float], torch.Tensor] | None = None
    """A faster way to `logprobs`, where the head allows one."""

    def map(self, function: Callable[[torch.Tensor, slice], torch.Tensor]) -> torch.Tensor:
        """Join `function(logits, targets)` over chunks of the targets."""

        def run(targets: slice) -> torch.Tensor:
            return function(self.logits(targets), targets)

        count, rows = len(self.labels), max(1, CHUNK_LOGITS // self.vocabulary)
        chunks = [slice(max(0, end - rows), end) for end in range(count, 0, -rows)]
        *early, last = chunks[::-1] or [slice(0, 0)]
        if torch.is_grad_enabled():
            return torch.cat([*(checkpoint(run, chunk, use_reentrant=False) for chunk in early), run(last)])
        return torch.cat([run(chunk) for chunk in (*early, last)])

    def logprobs(self, temperature: float = 1.0) -> torch.Tensor:
        """[targets]: the log-probability of each label, in float32."""
        if self.fused:
            return self.fused(temperature)
        return self.map(lambda logits, targets: label_logprobs(logits, self.labels[targets], temperature))


def label_logprobs(logits: torch.Tensor, labels: torch.Tensor, temperature: float = 1.0) -> torch.Tensor:
    return log_softmax(logits, temperature).gather(1, labels[:, None])[:, 0]
