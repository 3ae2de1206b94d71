"""The trained weights: float32 masters and summed gradients, whatever the model computes in."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn

from tunery.devices.brands import Device

_ROW = 4096


class Weights:
    """Moves `module` to the device and its type. The optimizer updates `masters`; `refresh` passes that on.

    Each trained parameter gets the attribute `master`. A kernel may add straight into `master.grad`, and
    a sparse gradient may be given, only for a parameter that has it.
    """

    def __init__(self, module: nn.Module, device: Device, keep_float32: frozenset[str] = frozenset()) -> None:
        self.parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self.masters: dict[str, torch.Tensor] = {}
        self._hooks = []
        for name, parameter in module.named_parameters():
            if not parameter.is_floating_point():  # quantized
                continue
            dtype = torch.float32 if keep_float32 & set(name.split(".")) else device.dtype
            if parameter.requires_grad and dtype == torch.float32:
                self.masters[name] = parameter
            elif parameter.requires_grad:
                master = self.masters[name] = parameter.detach().to(device.torch, torch.float32)
                self._hooks.append(parameter.register_post_accumulate_grad_hook(partial(_hand_over, master)))
            parameter.data = parameter.data.to(device.torch, dtype)
        module.to(device.torch)
        for name, master in self.masters.items():
            self.parameters[name].master = master  # type: ignore[attr-defined]
        self.count = sum(master.numel() for master in self.masters.values())
        self.gradient = torch.empty(0, _ROW, device=device.torch)
        """All gradients in one buffer, so that clearing, summing over processes and the norm are one call."""

    def zero_gradient(self) -> None:
        if not len(self.gradient):
            self.gradient = self.gradient.new_empty(-(-self.count // _ROW), _ROW)
        self.gradient.zero_()
        views = self.gradient.view(-1)[: self.count].split([m.numel() for m in self.masters.values()])
        for (name, master), view in zip(self.masters.items(), views, strict=True):
            self.parameters[name].grad = None
            master.grad = view.view_as(master) if self.parameters[name].requires_grad else None

    def gradient_norm(self) -> torch.Tensor:
        return self.gradient.norm(dim=1).norm()  # in two stages: one long float32 sum loses digits

    @torch.no_grad()
    def refresh(self) -> None:
        for name, master in self.masters.items():
            if master is not self.parameters[name]:
                self.parameters[name].copy_(master)

    @contextmanager
    def in_float32(self) -> Iterator[None]:
        """Inside, the model holds the masters, as it should when it is saved."""
        working = {name: parameter.data for name, parameter in self.parameters.items()}
        try:
            for name, parameter in self.parameters.items():
                parameter.data = self.masters[name].data
            yield
        finally:
            for name, parameter in self.parameters.items():
                parameter.data = working[name]

    def release(self) -> None:
        """Free what training needed, and leave the masters in the model."""
        for hook in self._hooks:
            hook.remove()
        for name, master in self.masters.items():
            master.grad = None
            self.parameters[name].data = master.data
            vars(self.parameters[name]).pop("master", None)
        self.gradient = self.gradient.new_empty(0, _ROW)


def _hand_over(master: torch.Tensor, parameter: torch.Tensor) -> None:
    assert master.grad is not None and parameter.grad is not None
    master.grad.add_(parameter.grad.float() if parameter.grad.is_sparse else parameter.grad)
    parameter.grad = None
