"""A user's `loss`: a function from one example's log-probabilities to a loss for each token.

It never sees two examples at once, and the weighting, the sum and the division are ours, so the laws hold.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tunery.core.errors import SettingError, TrainingError
from tunery.core.imports import function_name, load_function
from tunery.core.types import Example
from tunery.data.schema.columns import listing
from tunery.data.schema.shapes import EVERY_COLUMN
from tunery.devices.device import is_out_of_memory
from tunery.settings.base import Function
from tunery.settings.loading import LIVE

REFERENCE = "reference_logprobs"
_TRIED = 32
"""The examples of each source that it is tried on, spread evenly."""
_SEARCHED = 10_000
"""Those that are searched for one with a gradient, as a column may switch most rows off."""


class UserLoss:
    def __init__(self, given: Function) -> None:
        if isinstance(given, str) and given.startswith(LIVE):
            raise SettingError(
                f"loss: the run was trained with {given}, which its folder cannot hold. "
                "Pass it to tunery.resume again, or name it with --loss file.py:name."
            )
        self.name, self._call = function_name(given), load_function(given, "loss")
        if inspect.isclass(self._call):
            raise SettingError(f"loss: {self.name} is a class. Give a function, or an instance of it.")
        parameters = _parameters(self._call)
        if not parameters or parameters[0].kind > inspect.Parameter.VAR_POSITIONAL:
            raise SettingError(f"loss: {self.name} must take the log-probabilities as its first argument.")
        first, *others = parameters
        named = {p.name: p for p in others if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        self.takes_reference = named.pop(REFERENCE, None) is not None
        self._reserved = first.name, REFERENCE
        self._required = [name for name, p in named.items() if p.default is p.empty]
        self.columns = [*named, *(EVERY_COLUMN for p in others if p.kind is p.VAR_KEYWORD)]

    def __call__(
        self, example: Example, logprobs: torch.Tensor, reference: torch.Tensor | None, where: str
    ) -> torch.Tensor:
        """[the example's targets], as `logprobs` and `reference` are. `where` names it in a message."""
        arguments = self._columns_of(example, where) | ({} if reference is None else {REFERENCE: reference})
        try:
            losses = self._call(logprobs.clone(), **arguments)  # a copy, which it may change in place
        except (Exception, SystemExit) as error:
            if isinstance(error, Exception) and is_out_of_memory(error):
                raise
            given = "".join(f", {k}={v!r:.40}" for k, v in arguments.items() if k != REFERENCE)
            remedy = f"It was given {len(logprobs)} log-probabilities{given:.400}. Fix it."
            if isinstance(error, TypeError) and any(isinstance(v, str) for v in arguments.values()):
                remedy += " A number that a file holds as text needs float()."
            raise self.failure(f"raised {type(error).__name__}: {error}", where, remedy) from error
        if not (isinstance(losses, torch.Tensor) and losses.is_floating_point()):
            remedy = "Return a float tensor, computed from the log-probabilities with torch."
            raise self.failure(f"returned {losses!r:.60}", where, remedy)
        if losses.shape != logprobs.shape:
            remedy = "Return a loss for each token, with no sum or mean: tunery weights, sums and divides."
            what = f"returned the shape {list(losses.shape)} for {len(logprobs)} tokens"
            raise self.failure(what, where, remedy)
        return losses.to(logprobs)

    def check_finite(self, what: str, values: torch.Tensor, logprobs: torch.Tensor, where: str) -> None:
        """Where the model's own numbers are not finite, the function is not to blame."""
        broken = ~values.isfinite()
        if broken.any() and logprobs.isfinite().all():
            value, at = (tensor.detach()[broken][0].item() for tensor in (values, logprobs))
            remedy = "Keep it finite, for instance with clamp before a log, a root or a division."
            raise self.failure(f"{what} {value} at a log-probability of {at:.3g}", where, remedy)

    def failure(self, what: str, where: str, remedy: str) -> TrainingError:
        return TrainingError(f"The loss {self.name} {what}, on {where}. {remedy}")

    def rehearse(self, sources: Mapping[str, Sequence[Example]]) -> None:
        """Check every row for the columns, and try the function with made-up log-probabilities."""
        learns = False
        for name, examples in sources.items():
            stride = -(-len(examples) // _TRIED)
            for index, example in enumerate(examples):
                where = f"example {index + 1} of {name}"
                if index % stride == 0 or (not learns and index < _SEARCHED):
                    learns |= self._has_gradient(example, where)
                else:
                    self._columns_of(example, where)
        if not learns:
            remedy = "Compute it from them with torch, and without detach, item, numpy or no_grad."
            raise self.failure("has no gradient for the log-probabilities", "any example tried", remedy)

    def _has_gradient(self, example: Example, where: str) -> bool:
        count = sum(int((part.weights != 0).sum()) for part in example.parts)
        logprobs = -torch.logspace(1, -2, count)
        reference = logprobs.flip(0) / 2 if self.takes_reference else None
        losses = self(example, logprobs.requires_grad_(), reference, where)
        self.check_finite("returned", losses, logprobs, where)
        if not losses.requires_grad:
            return False
        try:
            (gradient,) = torch.autograd.grad(losses.sum(), logprobs, materialize_grads=True)
        except RuntimeError as error:
            remedy = "Avoid changing tensors in place."
            raise self.failure(f"cannot be differentiated ({error})", where, remedy) from error
        self.check_finite("has the gradient", gradient, logprobs, where)
        return bool(gradient.any())

    def _columns_of(self, example: Example, where: str) -> dict[str, Any]:
        row = {k: v for k, v in (example.info.columns or {}).items() if k not in self._reserved}
        for name in self._required:
            if row.get(name) is None:
                has = [REFERENCE, *(column for column, value in row.items() if value is not None)]
                raise SettingError(
                    f"loss: {self.name} takes '{name}', and {where} has no such column, or no value in it. "
                    f"It can take {listing(has)}. Fix the name or the row, or give the argument a default."
                )
        if EVERY_COLUMN in self.columns:
            return {k: v for k, v in row.items() if v is not None or k not in self.columns}
        return {name: row[name] for name in self.columns if row.get(name) is not None}


def _parameters(call: Callable[..., Any]) -> list[inspect.Parameter]:
    if inspect.isbuiltin(call):  # such as torch.neg, which has no signature
        return [inspect.Parameter("logprobs", inspect.Parameter.POSITIONAL_ONLY)]
    return [
        *inspect.signature(call.forward if isinstance(call, torch.nn.Module) else call).parameters.values()
    ]
