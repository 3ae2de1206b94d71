"""The output head, run only at targets and a chunk at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

CHUNK_LOGITS = 2**25
"""Logits in one chunk. The last chunk keeps them for the backward pass; the others compute them again."""
_CACHED_LOGITS = 2**20


@dataclass(frozen=True)
class Predictions:
    """What the model says at each target of a batch."""

    hidden: torch.Tensor
    """[targets, hidden]: the input of the output head."""
    labels: torch.Tensor
    logits: Callable[[slice], torch.Tensor]
    """The logits of some of the targets."""
    vocabulary: int

    def map(self, function: Callable[[torch.Tensor, slice], torch.Tensor]) -> torch.Tensor:
        """Join `function(logits, targets)` over chunks of the targets."""

        def run(targets: slice) -> torch.Tensor:
            return function(self.logits(targets), targets)

        count, rows = len(self.labels), max(1, CHUNK_LOGITS // self.vocabulary)
        *early, last = [slice(max(0, end - rows), end) for end in range(count, 0, -rows)][::-1] or [
            slice(0, 0)
        ]
        if torch.is_grad_enabled():
            return torch.cat([*(checkpoint(run, chunk, use_reentrant=False) for chunk in early), run(last)])
        return torch.cat([run(chunk) for chunk in (*early, last)])

    def logprobs(self, temperature: float = 1.0) -> torch.Tensor:
        """[targets]: the log-probability of each label, in float32."""
        return self.map(lambda logits, targets: label_logprobs(logits, self.labels[targets], temperature))


def label_logprobs(logits: torch.Tensor, labels: torch.Tensor, temperature: float = 1.0) -> torch.Tensor:
    return _LabelLogprobs.apply(logits, labels, temperature)


class _LabelLogprobs(torch.autograd.Function):
    """Works in float32 on a few rows at a time, and keeps one tensor in the logits' own type."""

    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, labels: torch.Tensor, temperature: float) -> torch.Tensor:
        picked = logits.new_empty(len(logits), 1, dtype=torch.float32)
        slope = torch.empty_like(logits) if ctx.needs_input_grad[0] else None
        step = max(1, (_CACHED_LOGITS if logits.is_cpu else CHUNK_LOGITS) // logits.shape[1])
        for start in range(0, len(logits), step):
            rows = slice(start, start + step)
            scaled = logits[rows] if temperature == 1 else logits[rows].float() / temperature
            logprobs = scaled.log_softmax(-1, dtype=torch.float32)
            picked[rows] = logprobs.gather(1, labels[rows, None])
            if slope is not None:
                slope[rows] = logprobs.exp_().scatter_(1, labels[rows, None], picked[rows].expm1())
        ctx.save_for_backward(slope)
        ctx.temperature = temperature
        return picked[:, 0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        (slope,) = ctx.saved_tensors
        return slope.data.mul_((grad / -ctx.temperature)[:, None].to(slope.dtype)), None, None
