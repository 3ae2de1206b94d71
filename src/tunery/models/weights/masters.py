"""The trained weights: float32 masters and summed gradients, whatever the model computes in."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from threading import Event
from typing import Any

import torch
from torch import nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from tunery.devices.device import Device
from tunery.models.batch import round_up

_ROW = 4096
_ALIGNMENT = 64
"""Each tensor starts at a multiple of this in a flat buffer, as fast kernels need."""
_SMALL = 2**20
_MOST_COLLECTED = 2**26
"""Gradients of up to `_SMALL` numbers, up to this many in all, reach their masters together."""


class Weights:
    """Moves `module` to the device. The optimizer updates `masters`, and `refresh` passes that on."""

    gathered_bytes = 0.0
    """What a micro-batch takes beyond its activations, for weights that other processes hold."""
    whole_bytes = 0.0
    """What `gathered` takes, unless it goes `by_blocks`."""
    by_blocks = False

    flat: torch.Tensor | None = None
    """All masters in one buffer, laid out as `gradient` is, where the device's optimizer gains by it."""
    _working: torch.Tensor | None = None
    saved: Event | None = None
    """A save in the background sets it once it has read the masters and their moments."""

    def __init__(self, module: nn.Module, device: Device, keep_float32: frozenset[str] = frozenset()) -> None:
        self.module, self.device = module, device
        device.admit(module)
        self.parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self.masters: dict[str, torch.Tensor] = dict(self.parameters)
        self.pieces = self.masters
        """What this process holds of each master, and its optimizer updates: here, all of it."""
        self._start_gradient()
        if device.fused_optimizer and self.parameters:
            self.flat = torch.zeros(self.length, device=device.torch)
            self._working = None if device.dtype == torch.float32 else self.flat.to(device.dtype)
        for name, parameter in module.named_parameters():
            if parameter.is_floating_point():  # else quantized
                self._place(
                    name, parameter, torch.float32 if keep_float32 & set(name.split(".")) else device.dtype
                )
        module.to(device.torch)
        self.master_of = {self.parameters[name]: master for name, master in self.masters.items()}
        """A kernel may add straight into these masters' `grad`, and their gradients may be sparse."""
        self._hooks, self._collected, room = [], {}, _MOST_COLLECTED
        for name, master in self.masters.items():
            parameter = self.parameters[name]
            if master is parameter:
                continue
            if master.numel() <= min(_SMALL, room):
                self._collected[name], room = parameter, room - master.numel()
            else:
                self._hooks.append(parameter.register_post_accumulate_grad_hook(partial(_hand_over, master)))

    def _place(self, name: str, parameter: nn.Parameter, dtype: torch.dtype) -> None:
        def copy(buffer: torch.Tensor | None, source: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
            if buffer is None:
                return source.to(self.device.torch, dtype)
            # A storage of its own over the same memory: savers and the compiler take shared ones for ties.
            return torch.from_dlpack(self.view(buffer, name)).copy_(source)

        if not parameter.requires_grad:
            parameter.data = copy(None, parameter.data, dtype)
        elif dtype == torch.float32:
            parameter.data = copy(self.flat, parameter.data, dtype)
        else:
            self.masters[name] = copy(self.flat, parameter.data, torch.float32)
            parameter.data = copy(self._working, self.masters[name], dtype)

    def _start_gradient(self) -> None:
        self.count = sum(master.numel() for master in self.masters.values())
        self.held = sum(piece.numel() for piece in self.pieces.values())
        names = sorted(self.pieces, key=lambda name: self.pieces[name].ndim > 1)
        starts = [0, *accumulate(round_up(self.pieces[name].numel(), _ALIGNMENT) for name in names)]
        self.starts, self.length = dict(zip(names, starts, strict=False)), round_up(starts[-1], _ROW)
        self.first_matrix = starts[sum(piece.ndim <= 1 for piece in self.pieces.values())]
        """In a flat buffer, the vectors come first and then the matrices, which decay."""
        self.gradient = torch.empty(0, _ROW, device=self.device.torch)
        """All gradients in one buffer, so that clearing, summing over processes and the norm are one call."""
        self._attached: list[bool] | None = None

    def _in_transit(self, root: int, blocks: list[int]) -> float:
        """If sharded, the most that a backward pass has gathered: at a block, or at its end, for the root."""
        trained = self.count / sum(p.numel() for p in self.module.parameters())
        width, block = self.device.dtype.itemsize, max(blocks, default=0)
        # A block and the next, which passes through a buffer; its gradient; two float32 ones being summed.
        at_a_block = root * width * (1 + trained) + block * (3 * width + trained * (width + 8))
        return max(at_a_block, root * (2 * width + trained * 4) + block * trained * 4)

    def view(self, buffer: torch.Tensor, name: str) -> torch.Tensor:
        """A piece's part of a flat buffer."""
        start, piece = self.starts[name], self.pieces[name]
        return buffer.view(-1)[start : start + piece.numel()].view(piece.shape)

    def zero_gradient(self) -> None:
        if self._attached != [parameter.requires_grad for parameter in self.parameters.values()]:
            self._attach_gradient()
        for parameter in self._collected.values():  # a pass that failed may have left some
            parameter.grad = None
        self.gradient.zero_()

    def _attach_gradient(self) -> None:
        if not len(self.gradient):
            self.gradient = self.gradient.new_empty(self.length // _ROW, _ROW)
        self._attached = [parameter.requires_grad for parameter in self.parameters.values()]
        for (name, piece), trains in zip(self.pieces.items(), self._attached, strict=True):
            self.parameters[name].grad = None
            piece.grad = self.view(self.gradient, name) if trains else None

    def collect_gradient(self) -> None:
        """End a backward pass: the small gradients still lie with their parameters."""
        found = {name: p.grad for name, p in self._collected.items() if p.grad is not None}
        self.add_gradients(found)
        for name in found:
            self._collected[name].grad = None

    def add_gradients(self, gradients: Mapping[str, torch.Tensor]) -> None:
        totals: list[Any] = []
        small = []
        for name, gradient in gradients.items():
            if name in self._collected and not gradient.is_sparse:
                totals.append(self.masters[name].grad)
                small.append(gradient)
            else:
                _add(self.masters[name], gradient)
        if small:  # a list of tensors is added in a few kernels only if the types are the same
            wide = _unflatten_dense_tensors(_flatten_dense_tensors(small).float(), small)
            torch._foreach_add_(totals, wide)

    def gradient_norm(self) -> torch.Tensor:
        return self.gradient.norm(dim=1).norm()  # in two stages: one long float32 sum loses digits

    def divide_gradient(self, divisor: torch.Tensor) -> None:
        self.gradient.div_(divisor)

    def for_saving(self, name: str, piece: torch.Tensor) -> torch.Tensor:
        """This process's part of something shaped like a master, with its place in the whole."""
        return piece

    def whole(self, name: str, piece: torch.Tensor) -> torch.Tensor:
        """From each process's part of something shaped like a master, to all of it."""
        return piece

    def piece(self, name: str, whole: torch.Tensor) -> torch.Tensor:
        """The reverse of `whole`."""
        return whole.to(self.device.torch)

    @torch.no_grad()
    def refresh(self) -> None:
        if self.flat is not None:
            if self._working is not None:
                self._working.copy_(self.flat)
            return
        for name, master in self.masters.items():
            if master is not self.parameters[name]:
                self.parameters[name].copy_(master)

    @contextmanager
    def as_in_a_pass(self) -> Iterator[None]:
        """Inside, the weights outside the model's blocks can be read."""
        yield

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Inside, this process has all the weights, and can run the model without the others."""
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
        self.master_of.clear()
        self.flat, self._working, self._collected = None, None, {}
        self.parameters, self.masters, self.pieces = {}, {}, {}
        self._start_gradient()


@contextmanager
def holding(
    module: nn.Module, values: Mapping[nn.Parameter, torch.Tensor]
) -> Iterator[dict[nn.Parameter, nn.Parameter]]:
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
        yield others
    finally:
        for layer, name, old in places:
            setattr(layer, name, old)


def empty(module: nn.Module) -> None:
    """Free a module's weights, whoever still refers to it."""
    for layer in module.modules():
        layer._parameters = dict.fromkeys(layer._parameters)


def _add(master: torch.Tensor, gradient: torch.Tensor) -> None:
    assert master.grad is not None
    master.grad.add_(gradient.float() if gradient.is_sparse else gradient)


def _hand_over(master: torch.Tensor, parameter: torch.Tensor) -> None:
    if parameter.grad is not None:  # else a kernel has added straight into the master's
        _add(master, parameter.grad)
        parameter.grad = None


def gathered(master: torch.Tensor) -> torch.Tensor:
    """A master's values, gathered if it is sharded."""
    return (master.full_tensor() if hasattr(master, "full_tensor") else master).detach()
