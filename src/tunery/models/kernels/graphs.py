"""The forward and backward pass of a model's body as CUDA graphs, one pair for each rounded shape.

The head and the objective stay outside: they are a few large kernels, which the host issues while the
body's graph runs. So any objective works, whatever it does on the host.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tunery.core.console import notice
from tunery.core.errors import in_brief
from tunery.devices.device import Capture, is_out_of_memory
from tunery.models.kernels.varlen import Shape, VarlenLayout
from tunery.models.weights.masters import Weights, holding

MOST_SHAPES = 32
"""Micro-batches of any further shape are launched kernel by kernel."""

Body = Callable[[Tensor, Tensor, VarlenLayout], Tensor]
"""From ids, depths and their layout to hidden states."""


@dataclass(frozen=True)
class _Pass:
    inputs: list[Tensor]
    output: Tensor
    grad: Tensor
    forward: Callable[[], None]
    backward: Callable[[], None]


def _tensors(ids: Tensor, depths: Tensor, layout: VarlenLayout) -> list[Tensor]:
    return [ids, depths, layout.query_ends, layout.key_ends, layout.gather]


class PassGraphs:
    """All graphs share their memory, so a pass must go backward before the next goes forward."""

    def __init__(self, weights: Weights) -> None:
        self._weights, self._rehearsed = weights, set[bool]()
        self.latest: object = None
        self.checked = False
        """Until the guard has passed them, a failure is for the guard to report."""
        self._most = MOST_SHAPES
        self.clear()

    def clear(self) -> None:
        self.passes: dict[tuple[Shape, bool], _Pass] = {}
        self._capture: Capture = self._weights.device.capture()

    def run(self, body: Body, ids: Tensor, depths: Tensor, layout: VarlenLayout) -> Tensor:
        recorded = self.record(body, ids, depths, layout)
        if recorded is None:
            return body(ids, depths, layout)
        for fixed, tensor in zip(recorded.inputs, _tensors(ids, depths, layout), strict=True):
            fixed.copy_(tensor)
        return _Replay.apply(torch.empty(0, requires_grad=True), recorded, self)

    def record(self, body: Body, ids: Tensor, depths: Tensor, layout: VarlenLayout) -> _Pass | None:
        key = layout.shape, self._weights.module.training
        if key not in self.passes and len(self.passes) < self._most:
            try:
                self.passes[key] = self._record(
                    body, [x.clone() for x in _tensors(ids, depths, layout)], layout
                )
            except Exception as error:
                if not self.checked or is_out_of_memory(error):
                    raise
                self._most = 0
                notice(f"Continuing without more CUDA graphs, which costs speed: {in_brief(error)}.")
        return self.passes.get(key)

    def _record(self, body: Body, inputs: list[Tensor], layout: VarlenLayout) -> _Pass:
        weights, capture = self._weights, self._capture
        layout = replace(layout, query_ends=inputs[2], key_ends=inputs[3], gather=inputs[4])
        trained = {name: p for name, p in weights.parameters.items() if p.requires_grad}
        # Leaves of their own: autograd ties the usual ones to a stream that cannot be captured.
        with holding(weights.module, {p: p.detach() for p in trained.values()}) as twins:

            def forward() -> Tensor:
                return body(inputs[0], inputs[1], layout)

            def gradients(output: Tensor, grad: Tensor) -> dict[str, Tensor]:
                if not output.requires_grad:  # only a head trains
                    return {}
                found = torch.autograd.grad(output, list(twins.values()), grad, allow_unused=True)
                return {name: g for name, g in zip(trained, found, strict=True) if g is not None}

            if weights.module.training not in self._rehearsed:
                capture.rehearse(lambda: gradients(output := forward(), torch.zeros_like(output)))
                self._rehearsed.add(weights.module.training)
            output, replay_forward = capture.record(forward)
            grad = torch.zeros_like(output)
            _, replay_backward = capture.record(lambda: weights.add_gradients(gradients(output, grad)))
        return _Pass(inputs, output.detach(), grad, replay_forward, replay_backward)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, recorded: _Pass, graphs: PassGraphs) -> Tensor:
        recorded.forward()
        ctx.recorded, ctx.graphs = recorded, graphs
        ctx.turn = graphs.latest = object()
        return recorded.output.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        if ctx.graphs.latest is not ctx.turn:
            raise RuntimeError(
                "A CUDA graph's activations are gone: call backward once, before the next forward."
            )
        ctx.graphs.latest = None
        ctx.recorded.grad.copy_(grad)
        ctx.recorded.backward()
        return None, None, None
