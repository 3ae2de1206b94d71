"""The KL divergence between two models' next tokens, a chunk of targets at a time.

As in `head.py`, the slope at the student's logits is found with the loss, and takes their place.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tunery.devices.device import Device
from tunery.models.batch import ROW_STEP, round_up
from tunery.models.kernels.head import KEPT_CHUNKS, LIFT, Judged, Squash, chunks_of, log_softmax

_CPU_CHUNK, _CPU_PIECE = 2**23, 2**17
"""On a CPU, logits come from a matmul in chunks, and are compared in pieces that fit its cache."""
_TEMPORARIES = 8
"""How many float32 tensors as big as a piece are alive at a time."""


class Compared(NamedTuple):
    forward: Tensor
    """[targets, 1]: KL(teacher, student)."""
    reverse: Tensor
    """[targets, 1]: KL(student, teacher)."""
    student: Tensor
    """[targets, shared]: its probabilities."""
    teacher: Tensor
    log_ratio: Tensor


def compare(student: Tensor, teacher: Tensor, temperature: float = 1.0) -> Compared:
    """From logits. Rows that only one head has are padding, and are left out of both distributions."""
    shared = min(student.shape[1], teacher.shape[1])
    own, theirs = (log_softmax(logits[:, :shared], temperature) for logits in (student, teacher))
    log_ratio, own, theirs = own - theirs, own.exp(), theirs.exp()
    forward, reverse = (torch.linalg.vecdot(chances, log_ratio)[:, None] for chances in (theirs, own))
    return Compared(-forward, reverse, own, theirs, log_ratio)


def _judge(
    raw: Tensor, teacher: Tensor, reverse: Tensor, squash: Squash, temperature: float
) -> tuple[Tensor, Tensor]:
    logits = squash(raw.float())
    found = compare(logits, teacher, temperature)
    slopes = torch.where(
        reverse, found.student * (found.log_ratio - found.reverse), found.student - found.teacher
    )
    if spare := raw.shape[1] - slopes.shape[1]:
        slopes = functional.pad(slopes, (0, spare))
    slopes *= squash.slope(logits) * (LIFT / temperature)
    return torch.where(reverse, found.reverse, found.forward)[:, 0], slopes.to(raw.dtype)


class DivergenceHead:
    def __init__(self, device: Device) -> None:
        cpu = device.kind == "cpu"
        self._width = device.dtype.itemsize
        self._chunk = _CPU_CHUNK if cpu else device.chunk_logits() // 2  # two models' logits
        self._piece = _CPU_PIECE if cpu else self._chunk // _TEMPORARIES

    def __call__(
        self,
        hidden: Tensor,
        weight: Tensor,
        squash: Squash,
        gradient: Tensor | None,
        teacher: Callable[[slice], Tensor],
        reverse: Tensor,
        temperature: float,
    ) -> Tensor:
        """[targets]: the forward KL, or where `reverse` says so the reverse KL, from `teacher`'s logits.

        The student's are `squash(hidden @ weight.T)`. The weight's gradient is added into any `gradient`.
        """

        def judge(rows: Tensor, weight: Tensor, targets: slice) -> tuple[Tensor, Tensor]:
            raw, theirs = rows @ weight.T, teacher(targets)
            real = len(theirs)
            found = self._in_place(raw[:real], theirs, reverse[targets, None], squash, temperature)
            return functional.pad(found, (0, len(raw) - real)), raw

        count = len(hidden)
        # The filler rows are zeros and get no gradient, so whatever stands for their slopes is never used.
        hidden = functional.pad(hidden, (0, 0, 0, round_up(max(1, count), ROW_STEP) - count))
        chunks = chunks_of(len(hidden), len(weight), self._chunk)
        return Judged.apply(hidden, weight, judge, chunks, torch.is_grad_enabled(), gradient)[:count]

    def _in_place(
        self, raw: Tensor, teacher: Tensor, reverse: Tensor, squash: Squash, temperature: float
    ) -> Tensor:
        """`raw` becomes the slopes."""
        found, rows = raw.new_empty(len(raw), dtype=torch.float32), self.rows(raw)
        for start in range(0, len(raw), rows):
            piece = slice(start, start + rows)
            found[piece], raw[piece] = _judge(raw[piece], teacher[piece], reverse[piece], squash, temperature)
        return found

    def rows(self, logits: Tensor) -> int:
        """How many targets to compare at a time."""
        return max(1, self._piece // logits.shape[1])

    def most_bytes(self, logits: int, trained: bool) -> float:
        """The most that it holds for a micro-batch in which the student has this many logits."""
        chunk = min(logits, self._chunk)
        kept = trained * min(logits, KEPT_CHUNKS * chunk)
        return (3 * chunk + kept) * self._width + 4 * _TEMPORARIES * min(logits, self._piece)
