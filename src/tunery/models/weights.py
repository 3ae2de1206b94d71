"""The trained weights: float32 masters and summed gradients, whatever the model computes in."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

from tunery.devices.brands import Device

_ROW = 4096


class Weights:
    """Moves `module` to the device and its type. The optimizer updates `masters`; `refresh` passes that on.

    Each trained parameter gets the attribute `master`. A kernel may add straight into `master.grad`, and
    a sparse gradient may be given, only for a parameter that has it.
    """

    gathered_bytes = 0.0
    """What a pass takes beyond its activations, for weights that other processes hold."""

    def __init__(self, module: nn.Module, device: Device, keep_float32: frozenset[str] = frozenset()) -> None:
        self.module, self.device = module, device
        device.admit(module)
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
        self.pieces = self.masters
        """What this process holds of each master, and its optimizer updates: here, all of it."""
        self._start_gradient()

    def _start_gradient(self) -> None:
        self.count = sum(master.numel() for master in self.masters.values())
        self.held = sum(piece.numel() for piece in self.pieces.values())
        self.gradient = torch.empty(0, _ROW, device=self.device.torch)
        """All gradients in one buffer, so that clearing, summing over processes and the norm are one call."""

    def zero_gradient(self) -> None:
        if not len(self.gradient):
            self.gradient = self.gradient.new_empty(-(-self.held // _ROW), _ROW)
        self.gradient.zero_()
        views = self.gradient.view(-1)[: self.held].split([piece.numel() for piece in self.pieces.values()])
        for (name, piece), view in zip(self.pieces.items(), views, strict=True):
            self.parameters[name].grad = None
            piece.grad = view.view_as(piece) if self.parameters[name].requires_grad else None

    def sum_gradient(self) -> None:
        """Over the processes."""
        dist.all_reduce(self.gradient)

    def gradient_norm(self) -> torch.Tensor:
        return self.gradient.norm(dim=1).norm()  # in two stages: one long float32 sum loses digits

    def divide_gradient(self, divisor: torch.Tensor) -> None:
        self.gradient.div_(divisor)

    def whole(self, name: str, piece: torch.Tensor) -> torch.Tensor:
        """For saving: from each process's part of something shaped like a master, to all of it."""
        return piece

    def piece(self, name: str, whole: torch.Tensor) -> torch.Tensor:
        """The reverse of `whole`."""
        return whole.to(self.device.torch)

    @torch.no_grad()
    def refresh(self) -> None:
        for name, master in self.masters.items():
            if master is not self.parameters[name]:
                self.parameters[name].copy_(master)

    @contextmanager
    def as_in_a_pass(self) -> Iterator[None]:
        """Inside, the weights outside the model's blocks can be read."""
        yield

    @contextmanager
    def in_float32(self) -> Iterator[None]:
        """Inside, the first process's model holds the masters, as it should when it is saved."""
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
        self.parameters, self.masters, self.pieces = {}, {}, {}
        self._start_gradient()


@contextmanager
def holding(module: nn.Module, values: Mapping[nn.Parameter, torch.Tensor]) -> Iterator[None]:
    """Inside, `module` has other tensors in place of these parameters, tied as those are."""
    others = {old: nn.Parameter(value, old.requires_grad) for old, value in values.items()}
    places = [
        (layer, name, old)
        for layer in module.modules()
        for name, old in layer.named_parameters(recurse=False, remove_duplicate=False)
        if old in others
    ]
    try:
        for layer, name, old in places:
            setattr(layer, name, others[old])
        yield
    finally:
        for layer, name, old in places:
            setattr(layer, name, old)


def empty(module: nn.Module) -> None:
    """Free a module's weights, whoever still refers to it."""
    for layer in module.modules():
        layer._parameters = dict.fromkeys(layer._parameters)


def _hand_over(master: torch.Tensor, parameter: torch.Tensor) -> None:
    if parameter.grad is None:  # a kernel has added straight into the master's
        return
    assert master.grad is not None
    master.grad.add_(parameter.grad.float() if parameter.grad.is_sparse else parameter.grad)
    parameter.grad = None
