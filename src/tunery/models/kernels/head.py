"""Log-probabilities straight from hidden states: chunks of tokens, each against the whole vocabulary.

A log-probability's gradient at its logits, its slope, needs only a factor from the backward pass. So it is
computed with the loss, in the logits' place, and the backward pass is matmuls alone. A frozen LM head keeps
nothing of that size: it projects the slope onto the hidden states at once.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tunery.models.batch import ROW_STEP, round_up
from tunery.models.kernels.compiling import compiled, of_any_size

KEPT_CHUNKS = 4
"""How many chunks' slopes a head that trains keeps for the backward pass. The rest are computed again."""
LIFT = 1024.0
"""Slopes are kept times this, as fp16 would lose the many tiny probabilities."""


@dataclass(frozen=True)
class Squash:
    """What a model does to its logits: scale them, then cap them softly."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return torch.tanh(logits / self.cap) * self.cap if self.cap else logits

    def slope(self, squashed: Tensor) -> Tensor | float:
        return self.scale * (1 - (squashed / self.cap).square()) if self.cap else self.scale

    def at(self, temperature: float) -> "Squash":
        return Squash(self.scale / temperature, self.cap and self.cap / temperature)


def log_softmax(logits: Tensor, temperature: float) -> Tensor:
    return (logits if temperature == 1 else logits.float() / temperature).log_softmax(-1, dtype=torch.float32)


def chunks_of(targets: int, vocabulary: int, chunk_logits: int) -> list[slice]:
    chunks = -(-targets * vocabulary // chunk_logits)
    rows = round_up(-(-targets // chunks), ROW_STEP)
    return [slice(start, start + rows) for start in range(0, targets, rows)]


@dataclass(frozen=True)
class ChunkedHead:
    chunk_logits: int
    compiled: bool

    def __call__(
        self, hidden: Tensor, weight: Tensor, labels: Tensor, squash: Squash, gradient: Tensor | None
    ) -> Tensor:
        """[targets]: the log-probability of each label under `squash(hidden @ weight.T)`."""
        spare = round_up(max(1, len(labels)), ROW_STEP) - len(labels)
        hidden, padded = functional.pad(hidden, (0, 0, 0, spare)), functional.pad(labels, (0, spare))

        def judge(rows: Tensor, weight: Tensor, targets: slice) -> tuple[Tensor, Tensor]:
            return self.judge(rows, weight, padded[targets], squash)

        chunks = chunks_of(len(hidden), len(weight), self.chunk_logits)
        return Judged.apply(hidden, weight, judge, chunks, torch.is_grad_enabled(), gradient)[: len(labels)]

    def judge(self, hidden: Tensor, weight: Tensor, labels: Tensor, squash: Squash) -> tuple[Tensor, Tensor]:
        """The log-probabilities, and their slopes [targets, vocabulary]."""
        logits = hidden @ weight.T
        if not self.compiled:
            return _judge_in_place(logits, labels, squash), logits
        return compiled(_judge)(of_any_size(logits, 0), of_any_size(labels.clone(), 0), squash)


def _judge(raw: Tensor, labels: Tensor, squash: Squash) -> tuple[Tensor, Tensor]:
    logits = squash(raw.float())
    top = logits.amax(1, keepdim=True)
    total = (logits - top).exp().sum(1, keepdim=True).log() + top
    wanted = torch.arange(raw.shape[1], device=raw.device) == labels[:, None]
    slopes = (wanted.float() - (logits - total).exp()) * (squash.slope(logits) * LIFT)
    return (logits.gather(1, labels[:, None]) - total)[:, 0], slopes.to(raw.dtype)


def _judge_in_place(raw: Tensor, labels: Tensor, squash: Squash) -> Tensor:
    """The same with one temporary, where no compiler fuses the steps. `raw` becomes the slopes."""
    logits = squash(raw.float()) if squash != Squash() else raw
    logprobs = logits.log_softmax(1, dtype=torch.float32)
    picked = logprobs.gather(1, labels[:, None])
    errors = logprobs.exp_().scatter_(1, labels[:, None], picked.expm1())
    torch.mul(errors, squash.slope(logits) * -LIFT, out=raw)
    return picked[:, 0]


def _multiplies_into_float32(device: torch.device) -> bool:
    nvidia = device.type == "cuda" and not torch.version.hip
    return nvidia and torch.__version__ >= "2.10" and torch.cuda.get_device_capability(device) >= (8, 0)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif _multiplies_into_float32(total.device):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total.add_(left @ right)


class Judged(torch.autograd.Function):
    """A number for each target. `judge` gives a chunk's numbers, and `LIFT` times their slopes."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        judge: Callable[[Tensor, Tensor, slice], tuple[Tensor, Tensor]],
        chunks: list[slice],
        grad: bool,
        gradient: Tensor | None,
    ) -> Tensor:
        trained = ctx.needs_input_grad[1]
        hidden, weight, ctx.gradient = hidden.detach(), weight.detach(), gradient
        values, directions, kept = [], [], []
        for number, chunk in enumerate(chunks):
            found, slopes = judge(hidden[chunk], weight, chunk)
            values.append(found)
            directions += [slopes @ weight] if grad else []
            kept.append(slopes if grad and trained and number < KEPT_CHUNKS else None)
            del slopes  # before the next chunk's are made
        if grad:
            ctx.save_for_backward(hidden, weight, torch.cat(directions), *kept)
            ctx.judge, ctx.chunks = judge, chunks
        return torch.cat(values)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, directions, *kept = ctx.saved_tensors
        grad_weight = None
        if ctx.needs_input_grad[1]:
            total = ctx.gradient
            if total is None:
                total = grad_weight = torch.zeros_like(weight)
            scaled = (hidden * (grad[:, None] / LIFT)).to(hidden.dtype)
            for chunk, slopes in zip(ctx.chunks, kept, strict=True):
                if slopes is None:
                    slopes = ctx.judge(hidden[chunk], weight, chunk)[1]
                _add_product(total, slopes.T, scaled[chunk])
        return (directions * (grad[:, None] / LIFT)).to(hidden.dtype), grad_weight, *[None] * 4
