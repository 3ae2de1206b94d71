"""The loss that spreads tokens over a model's experts (Fedus et al., 2021, arXiv:2101.03961, equation 4).

It is the number of experts times the sum, over experts, of the share of tokens sent to one times its mean
probability. As in `transformers`, all layers are pooled, and every token counts, trained or not.

Both means are over the whole step, not over a micro-batch. The shares have no gradient, so a first sweep
counts them, and the rest is a sum over tokens that can be split anywhere.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tunery.core.errors import SettingError
from tunery.core.types import Example, PreTrainedModel
from tunery.loop.objective import Loss, Mean, Objective
from tunery.models.batch import Batch
from tunery.models.networks.network import Network

NAME = "balancing_loss"


def find_routers(model: PreTrainedModel) -> dict[nn.Module, int]:
    """Each router, with the place of the logits in its output. It raises if the loss is not the model's."""
    routers: dict[nn.Module, int] = {}
    for part in model.modules():
        recorded = (getattr(part, "_can_record_outputs", None) or {}).get("router_logits")
        if recorded and hasattr(sys.modules[type(part).__module__], "load_balancing_loss_func"):
            for recorder in recorded if isinstance(recorded, list) else [recorded]:
                kind: Any = getattr(recorder, "target_class", recorder)
                found = (layer for layer in part.modules() if isinstance(layer, kind))
                routers |= dict.fromkeys(found, getattr(recorder, "index", 0))
    config = model.config.get_text_config()
    # Doge's function of that name is another loss, over pairs of keys.
    if not (routers and hasattr(config, "num_experts_per_tok")) or config.model_type == "doge":
        raise SettingError(
            f"{NAME}: this {model.config.model_type} model has no experts, or none that `transformers` "
            "balances with such a loss. Give --balancing-loss 0."
        )
    return routers


class Balancing:
    def __init__(self, network: Network, coefficient: float) -> None:
        self.coefficient, self._routers = coefficient, find_routers(network.stock)
        self._top = network.stock.config.get_text_config().num_experts_per_tok

    def added_to(
        self, objective: Objective, examples: Sequence[Example], sweep: Callable[..., list[list[int]]]
    ) -> Objective:
        """The objective for this one step. `sweep` is the executor's `map`."""
        counts = np.sum([*filter(None, sweep(self._count, examples))], 0)
        rows = counts.sum() / self._top
        shares = (len(counts) * counts / rows).astype(np.float32)
        # The loop divides by the step's count, and this loss is a mean over rows.
        return _Balanced(
            objective, self, shares, self.coefficient * sum(map(objective.count, examples)) / rows
        )

    def _count(self, network: Network, batch: Batch) -> list[list[int]]:
        """The tokens that each expert gets in this pass, all booked to its first example."""
        with self.listening(with_gradient=False) as heard:
            network.states(batch)
        uses = _uses(batch).repeat_interleave(self._top)
        counts = uses.new_zeros(heard[0].shape[-1])
        for logits in heard:
            counts.index_add_(0, logits.topk(self._top).indices.flatten(), uses)
        return [counts.tolist(), *([] for _ in batch.examples[1:])]

    @contextmanager
    def listening(self, with_gradient: bool) -> Iterator[list[Tensor]]:
        """Collect each router's logits. A reference model's pass differs in having no gradient."""
        heard: list[Tensor] = []

        def hear(place: int, router: nn.Module, inputs: object, output: Any) -> None:
            # No arithmetic here, as a checkpointed layer runs again without this hook.
            if torch.is_grad_enabled() == with_gradient:
                heard.append(output[place] if isinstance(output, tuple) else output)

        with ExitStack() as stack:
            for router, place in self._routers.items():
                stack.enter_context(router.register_forward_hook(partial(hear, place)))
            yield heard


@dataclass(frozen=True)
class _Balanced:
    objective: Objective
    balancing: Balancing
    shares: np.ndarray
    """[experts]: the step's share of tokens, times the number of experts."""
    weight: float

    def count(self, example: Example) -> float:
        return self.objective.count(example)

    def __call__(self, network: Network, batch: Batch) -> Loss:
        with self.balancing.listening(with_gradient=True) as heard:
            loss = self.objective(network, batch)
        uses, shares = _uses(batch).float(), batch.tensor(self.shares)
        layers = [
            uses @ (logits.flatten(0, -2).softmax(-1, dtype=torch.float32) @ shares) for logits in heard
        ]
        total = torch.stack(layers).sum()
        # Only its gradient is added, so that `loss` stays the method's own, as in evaluation.
        sums = loss.sums + (total - total.detach()) * (self.weight / len(loss.sums))
        return Loss(sums, {**loss.metrics, NAME: Mean(total, len(heard) * sum(map(len, batch.inputs)))})


def _uses(batch: Batch) -> Tensor:
    """For each token that a router sees, the sequences that it stands for: 0 if padding, more if shared."""
    if batch.layout is None:
        return batch.padded([np.ones_like(ids) for ids in batch.inputs]).flatten()
    places = np.concatenate([branch.places for branch in batch.branches])
    return batch.tensor(np.bincount(places, minlength=batch.layout.length))
