"""Trust Region Policy Optimization (Schulman et al., 2015, arXiv:1502.05477), section 6 and appendix C.

Conjugate gradient finds the natural gradient, and a line search takes the longest step along it that
improves the surrogate within the KL bound. The Fisher matrix comes from a part of the batch, as in the paper;
the bound is exact, over all of the batch and the vocabulary. Advantages are PPO's. The critic trains apart,
with Adam at `lr`, and sends no gradient into the policy, which would escape the bound.

Try: tunery train examples/sentiment-grpo.yaml --method trpo --rollout.group 1
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tunery.core.errors import TrainingError
from tunery.core.types import Example
from tunery.loop.executor import Executor
from tunery.loop.update import learning_rate
from tunery.methods.method import Resolved
from tunery.methods.rl import critic
from tunery.methods.rl.losses import Noted, PerToken, TokenLosses
from tunery.methods.rl.method import rl_method
from tunery.methods.rl.policy import Algorithm, Policy
from tunery.models.backends import PADDED
from tunery.models.batch import Batch
from tunery.models.networks.critic import HEAD
from tunery.models.networks.network import LanguageNetwork
from tunery.models.networks.predictions import Predictions
from tunery.models.weights.freezing import thaw
from tunery.settings.optimizing import Optimizing

_SHRINK = 0.7
_TRIES = 12
_CHUNK = 2**20


def _dot(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """In chunks: one float32 sum over a whole model loses digits, and `a * b` would be another copy of it."""
    return torch.stack([x @ y for x, y in zip(a.split(_CHUNK), b.split(_CHUNK), strict=True)]).sum()


def conjugate_gradient(
    product: Callable[[torch.Tensor], torch.Tensor], target: torch.Tensor, iterations: int
) -> torch.Tensor:
    """Approximately, the x for which `product(x)` is `target`."""
    solution, residual, direction = torch.zeros_like(target), target.clone(), target.clone()
    first = size = float(_dot(residual, residual))
    for _ in range(iterations):
        if size <= 1e-10 * first:
            break
        bent = product(direction)
        curvature = float(_dot(direction, bent))
        if not curvature > 0:  # only rounding can do that
            break
        solution.add_(direction, alpha=size / curvature)
        residual.sub_(bent, alpha=size / curvature)
        del bent  # before the next product makes another
        before, size = size, float(_dot(residual, residual))
        torch.add(residual, direction, alpha=size / before, out=direction)
    return solution


def _surrogate(policy: Policy, noted: Noted, predictions: Predictions) -> torch.Tensor:
    return -noted.advantages * (predictions.logprobs(policy.temperature) - noted.logprobs).exp()


def _divergence(policy: Policy, old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """KL(old, new) for each row of logits."""
    old, new = ((logits.float() / policy.temperature).log_softmax(1) for logits in (old, new))
    return (old.exp() * (old - new)).sum(1)


def _losses(policy: Policy, network: LanguageNetwork, batch: Batch) -> TokenLosses:
    predictions, noted = network.predict(batch), Noted.of(batch)
    value = (critic.values(network, predictions.hidden.detach()) - noted.returns).square() / 2
    return _surrogate(policy, noted, predictions) + policy.settings.critic.weight * value, {
        "value_loss": value
    }


class TrustRegion:
    """The update. A vector is the policy's trained weights, end to end."""

    def __init__(self, job: Resolved, policy: Policy, executor: Executor, steps: int) -> None:
        assert policy.snapshot
        self.policy, self.before, self.trpo = policy, policy.snapshot, job.recipe.trpo
        self.settings: Optimizing = job.recipe
        self.executor, self.weights, self.steps = executor, executor.weights, steps
        self.head = {name: m for name, m in self.weights.masters.items() if name.startswith(HEAD)}
        self.critic = torch.optim.Adam(self.head.values(), betas=self.settings.betas, eps=self.settings.eps)

    @property
    def names(self) -> list[str]:
        return [
            name for name, p in self.weights.parameters.items() if p.requires_grad and name not in self.head
        ]

    def __call__(self, step: int, examples: Sequence[Example]) -> dict[str, float]:
        settings, weights = self.settings, self.weights
        thaw(self.executor.network.model, weights.parameters.values(), settings, step)
        means = self.executor.backward(self.policy, examples)
        metrics = {name: float(mean.total / mean.count) for name, mean in means.items()}
        descent, norm = self._gradient().neg_(), float(weights.gradient_norm())
        if not math.isfinite(metrics["loss"] + norm):
            raise TrainingError(f"At step {step} the gradient is not finite. Try --precision bf16 or fp32.")
        critic_gradients = [master.grad.clone() for master in self.head.values()]  # type: ignore[union-attr]

        count = math.ceil(self.trpo.fisher_share * len(examples))
        sample = [examples[at * len(examples) // count] for at in range(count)]
        direction = conjugate_gradient(partial(self.fisher, sample), descent, self.trpo.iterations)
        # Conjugate gradient leaves x·Fx equal to x·g, which spares one more product.
        curvature, moved = float(_dot(direction, descent)), 0.0
        del descent
        if curvature > 0:
            surrogate = metrics["loss"] - self.policy.settings.critic.weight * metrics["value_loss"]
            direction *= math.sqrt(2 * self.trpo.max_kl / curvature)
            moved = self._search(examples, direction, surrogate)

        for master, gradient in zip(self.head.values(), critic_gradients, strict=True):
            master.grad.copy_(gradient)  # type: ignore[union-attr]
        rate = self.critic.param_groups[0]["lr"] = learning_rate(settings, step, self.steps)
        self.critic.step()
        weights.refresh()
        return {"loss": metrics.pop("loss"), "grad_norm": norm, "lr": rate, **metrics, "step_kl": moved}

    def fisher(self, examples: Sequence[Example], vector: torch.Tensor) -> torch.Tensor:
        """The damped Fisher matrix times `vector`: the gradient of the KL's slope along that vector."""
        parameters = [self.weights.parameters[name] for name in self.names]
        parts = vector.split([parameter.numel() for parameter in parameters])

        def slope(network: LanguageNetwork, batch: Batch) -> TokenLosses:
            logits = network.predict(batch).logits(slice(None))
            kl = _divergence(self.policy, logits.detach(), logits)
            slopes = torch.autograd.grad(kl.sum(), parameters, create_graph=True, materialize_grads=True)
            total = torch.stack([(s.flatten() * v).sum() for s, v in zip(slopes, parts, strict=True)]).sum()
            return (total / len(kl)).expand_as(kl), {}

        # Only the stock model's unfused attention has a second derivative.
        with self.executor.network.taking(PADDED), sdpa_kernel(SDPBackend.MATH):
            self.executor.backward(PerToken(slope), examples)
        return self._gradient().add_(vector, alpha=self.trpo.damping)

    def _search(self, examples: Sequence[Example], step: torch.Tensor, loss_before: float) -> float:
        """Move by as much of `step` as is acceptable, and return the KL per token that it cost."""
        self.before.take(self.weights)
        start = torch.cat([self.weights.masters[name].detach().flatten() for name in self.names])
        length, accepted, bound = 1.0, False, self.trpo.max_kl
        try:
            for _ in range(_TRIES):
                self._move_to(start.add(step, alpha=length))
                loss, kl = self._judge(examples)
                if accepted := loss < loss_before and kl <= bound:
                    return kl
                # A sample's Fisher matrix understates the KL, which grows a little faster than length².
                length *= min(_SHRINK, 0.9 * (bound / kl) ** 0.4) if bound < kl < math.inf else _SHRINK
            return 0.0
        finally:
            if not accepted:
                self._move_to(start)

    def _judge(self, examples: Sequence[Example]) -> tuple[float, float]:
        """The surrogate loss, and the KL from the policy before this update, both per token."""

        def sums(network: LanguageNetwork, batch: Batch) -> list[list[float]]:
            old, new = self.before.predict(network, batch), network.predict(batch)
            kl = new.map(lambda logits, targets: _divergence(self.policy, old.logits(targets), logits))
            return torch.stack(
                [batch.sum_by_example(x) for x in (_surrogate(self.policy, Noted.of(batch), new), kl)], 1
            ).tolist()

        tokens = sum(example.weight for example in examples)
        loss, kl = map(math.fsum, zip(*self.executor.map(sums, examples), strict=True))
        return loss / tokens, kl / tokens

    def _gradient(self) -> torch.Tensor:
        return torch.cat([self.weights.masters[name].grad.flatten() for name in self.names])  # type: ignore[union-attr]

    @torch.no_grad()
    def _move_to(self, vector: torch.Tensor) -> None:
        masters = [self.weights.masters[name] for name in self.names]
        for master, values in zip(masters, vector.split([master.numel() for master in masters]), strict=True):
            master.copy_(values.view_as(master))
        self.weights.refresh()

    def state_dict(self) -> dict[str, Any]:
        return {"moments": list(self.critic.state_dict()["state"].values())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.critic.load_state_dict(self.critic.state_dict() | {"state": dict(enumerate(state["moments"]))})


TRPO = Algorithm(measure=critic.measure, credit=critic.credit, losses=_losses, critic=True, snapshot=True)
# FSDP has no double backward.
METHOD = replace(rl_method(TRPO, "critic", "trpo"), update=TrustRegion, shardable=False)
