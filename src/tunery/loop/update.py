"""The usual update rule: AdamW on the clipped gradient, under a schedule."""

import math
from collections.abc import Sequence
from typing import Any, Protocol, cast

import torch

from tunery.core.errors import TrainingError
from tunery.core.imports import require
from tunery.core.types import Example, Stateful
from tunery.loop.executor import Executor
from tunery.loop.moments import FlatMoments, embedding_tables
from tunery.loop.objective import Mean, Objective
from tunery.models.weights.freezing import thaw
from tunery.settings.optimizing import Optimizing
from tunery.storage.parts import InParts

_SCALE_DOUBLES_EVERY = 500


class Update(Stateful, Protocol):
    def __call__(self, step: int, examples: Sequence[Example]) -> dict[str, float]:
        """Change the weights and return the step's metrics. If it raises, the weights are as they were."""
        ...


def warmup_steps(settings: Optimizing, steps: int) -> int:
    return math.ceil(settings.warmup * steps if settings.warmup < 1 else settings.warmup)


def learning_rate(settings: Optimizing, step: int, steps: int) -> float:
    """The rate of update `step` (from 1) of `steps`. It is never 0, so that no step's examples are wasted."""
    assert settings.lr is not None and settings.schedule
    warmup = warmup_steps(settings, steps)
    if step <= warmup:
        return settings.lr * step / warmup
    done = (step - 1 - warmup) / (steps - warmup)
    factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return settings.lr * factors[settings.schedule]


class AdamW:
    def __init__(self, executor: Executor, objective: Objective, settings: Optimizing, steps: int) -> None:
        self.executor, self.objective, self.settings, self.steps = executor, objective, settings, steps
        weights = executor.weights
        self.fused = weights.device.fused_optimizer and settings.optimizer == "adamw"
        # Weights that thaw later count their own steps, so they cannot share a tensor with the others.
        self.flat = (
            FlatMoments(weights)
            if self.fused and weights.flat is not None and not settings.unfreeze
            else None
        )
        pieces = weights.pieces.values()
        matrices = self.flat.matrices if self.flat else [piece for piece in pieces if piece.ndim > 1]
        vectors = self.flat.vectors if self.flat else [piece for piece in pieces if piece.ndim <= 1]
        groups = [
            {"params": matrices, "weight_decay": settings.weight_decay},
            {"params": vectors, "weight_decay": 0.0},
        ]
        options: dict[str, Any] = {"betas": settings.betas, "eps": settings.eps}
        self.optimizer: Any
        if settings.optimizer == "adamw8bit":
            self.optimizer = require("bitsandbytes", "bitsandbytes").optim.AdamW8bit(groups, **options)
            self._widen_embeddings()
        else:
            self.optimizer = torch.optim.AdamW(groups, fused=self.fused, **options)
        if self.flat:
            self.optimizer.state.update(self.flat.state)
        self.scaled = weights.device.precision == "fp16"
        self.scale = 2.0**14 if self.scaled else 1.0

    def __call__(self, step: int, examples: Sequence[Example]) -> dict[str, float]:
        rate = learning_rate(self.settings, step, self.steps)
        if not any(self.objective.count(example) for example in examples):
            return {"loss": 0.0, "grad_norm": 0.0, "lr": rate}
        thaw(self.executor.network.model, self.executor.weights.parameters.values(), self.settings, step)
        if self.fused and not self.optimizer.state:
            self._make_state()
        while True:
            means = self.executor.backward(self.objective, examples, self.scale)
            norm = self.executor.weights.gradient_norm() / self.scale
            self._apply(rate, norm, ~(norm + means["loss"].total).isfinite())
            means = self.executor.read(means | {"grad_norm": Mean(norm, 1)})
            metrics = {name: float(mean.total / mean.count) for name, mean in means.items() if mean.count}
            if math.isfinite(metrics["loss"] + metrics["grad_norm"]):
                break
            if self.scale <= 1 or not math.isfinite(metrics["loss"]):
                raise self._diverged(step, metrics["loss"])
            self.scale /= 2  # fp16 overflowed: repeat the step, where skipping it would change the run
        if self.scaled and step % _SCALE_DOUBLES_EVERY == 0:
            self.scale *= 2
        return {"loss": metrics.pop("loss"), "grad_norm": metrics.pop("grad_norm"), "lr": rate, **metrics}

    def _widen_embeddings(self) -> None:
        """bitsandbytes goes by the type of the state that it finds, so a checkpoint's 8 bits stay 8 bits.

        Its own overrides are global and go by `id`, so they would outlive this run.
        """
        weights = self.executor.weights
        tables = embedding_tables(weights.module)
        for name, piece in weights.pieces.items():
            if weights.parameters[name] in tables:
                moments = {key: torch.zeros_like(piece) for key in ("state1", "state2")}
                self.optimizer.state[piece] = {"step": 0, **moments}

    def _make_state(self) -> None:
        """A step that is skipped, so that the first real one already has the run's peak of memory."""
        self.executor.weights.zero_gradient()
        self.optimizer.found_inf = torch.ones((), device=self.executor.network.device.torch)
        self.optimizer.step()

    def _apply(self, rate: float, norm: torch.Tensor, broken: torch.Tensor) -> None:
        if saved := self.executor.weights.saved:
            saved.wait()
        divisor = self.scale * (norm / (self.settings.clip or math.inf)).clamp(min=1)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        if self.fused:  # its kernel divides and skips on the device
            self.optimizer.grad_scale, self.optimizer.found_inf = divisor, broken.float()
        elif broken:
            return
        else:
            self.executor.weights.divide_gradient(divisor)
        self.optimizer.step()
        self.executor.weights.refresh()

    def _diverged(self, step: int, loss: float) -> TrainingError:
        wider = {"fp16": ", or --precision bf16 or fp32", "bf16": ", or --precision fp32"}
        remedy = "a lower --lr" + wider.get(self.executor.network.device.precision, "")
        what = "gradient is not finite" if math.isfinite(loss) else f"loss is {loss}"
        return TrainingError(f"At step {step} the {what}, so that update was not made. Try {remedy}.")

    def state_dict(self) -> dict[str, Any]:
        """By name, so that any number of processes can resume from it."""
        weights = self.executor.weights
        if self.flat:
            return {"moments": self.flat.by_name(), "scale": self.scale}
        moments = {
            name: {
                key: weights.for_saving(name, value) if torch.is_tensor(value) and value.ndim else value
                for key, value in self.optimizer.state[piece].items()
            }
            for name, piece in weights.pieces.items()
            if piece in self.optimizer.state
        }
        return {"moments": moments, "scale": self.scale}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        weights = self.executor.weights

        def placed(name: str, value: object) -> Any:
            if not isinstance(value, torch.Tensor | InParts):
                return value
            if value.ndim:
                return weights.piece(name, cast(torch.Tensor, value))
            return value[...].to(weights.device.torch if self.fused else "cpu", copy=True)

        # Earlier releases gave SmolVLM's image layers moments, though they had no gradient.
        frozen = dict(self.executor.network.named_parameters()).keys() - weights.pieces.keys()
        for name, moments in state["moments"].items():
            if name in frozen:
                continue
            if self.flat:
                self.flat.load(name, moments)
            else:
                self.optimizer.state[weights.pieces[name]] = {k: placed(name, v) for k, v in moments.items()}
        if self.scaled and state["scale"] > 1:
            self.scale = state["scale"]
