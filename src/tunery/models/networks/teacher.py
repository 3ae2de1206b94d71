"""A frozen model with the student's tokens, whose whole distribution the student is compared with."""

import torch
from torch import Tensor

from tunery.models.batch import Batch
from tunery.models.kernels.divergence import DivergenceHead, compare
from tunery.models.networks.causal import CausalNetwork
from tunery.models.networks.predictions import Predictions


class Teacher:
    def __init__(self, network: CausalNetwork) -> None:
        self.network, self.head = network, DivergenceHead(network.device)

    @property
    def token_bytes(self) -> float:
        """What a token takes while one layer works on it. Without a gradient, no layer keeps anything."""
        config = self.network.stock.config.get_text_config()
        vocabulary, hidden = self.network.stock.get_input_embeddings().weight.shape
        inner = getattr(config, "intermediate_size", None)
        backend = self.network.backend
        logits = 0 if backend.packed or backend.fused_head else 2 * vocabulary
        numbers = 3 * (inner if isinstance(inner, int) else 4 * hidden) + 6 * hidden + logits
        return numbers * self.network.device.dtype.itemsize

    @torch.no_grad()
    def _predict(self, batch: Batch) -> Predictions:
        """In a layout of its own, as its backend may be another. The targets come in the same order."""
        return self.network.predict(self.network.lay_out(batch.examples))

    def divergence(self, student: CausalNetwork, batch: Batch, reverse: Tensor, temperature: float) -> Tensor:
        """[targets]: KL(teacher, student), or KL(student, teacher) where `reverse` says so."""
        # The teacher goes first, so that its activations are gone before the student's are kept.
        theirs, own = self._predict(batch), student.predict(batch)
        if own.fused:
            weight = student.stock.get_output_embeddings().weight
            gradient = student.master_of[weight].grad if weight in student.master_of else None
            return self.head(
                own.hidden, weight, student.squash, gradient, theirs.logits, reverse, temperature
            )

        def judge(logits: Tensor, targets: slice) -> Tensor:  # a head with a bias or an adapter
            found = compare(logits, theirs.logits(targets), temperature)
            return torch.where(reverse[targets], found.reverse[:, 0], found.forward[:, 0])

        return own.map(judge)

    def closeness(self, student: CausalNetwork, batch: Batch) -> Tensor:
        """[targets, 3]: the forward KL, the reverse KL, and whether both find the same token likeliest."""
        theirs = self._predict(batch)

        def judge(logits: Tensor, targets: slice) -> Tensor:
            pieces = (each.split(self.head.rows(logits)) for each in (logits, theirs.logits(targets)))
            return torch.cat([*map(_closeness, *pieces)])

        return student.predict(batch).map(judge)


def _closeness(student: Tensor, teacher: Tensor) -> Tensor:
    found = compare(student, teacher)
    same = found.student.argmax(1, keepdim=True) == found.teacher.argmax(1, keepdim=True)
    return torch.cat([found.forward, found.reverse, same], 1)
