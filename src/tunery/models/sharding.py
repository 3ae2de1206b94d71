"""Weights that are spread over the processes with FSDP2: each holds some rows of every tensor."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from tunery.devices.device import Device
from tunery.models.networks.network import Network
from tunery.models.networks.units import shard
from tunery.models.weights.masters import Weights, gathered, holding


class ShardedWeights(Weights):
    """`masters` and `parameters` are the same float32 DTensors, which FSDP casts as it gathers them.

    The network is not told of them, as only FSDP may add to a gradient.
    """

    def __init__(self, network: Network) -> None:
        self.module, self.device = network, network.device
        assert network.shards
        self.shards, self.units = network.shards, shard(network)
        self.whole_bytes = sum(p.numel() * _width(p, self.device) for p in network.parameters())
        if network.vision:
            network.stock.get_input_embeddings().register_forward_hook(partial(_touch, network.senses))
        self.parameters = {name: p for name, p in network.named_parameters() if p.requires_grad}
        self.masters = dict(self.parameters)
        self.pieces = {name: _local(master) for name, master in self.masters.items()}
        self._collected = {}
        self._start_gradient()
        root, *blocks = (_own_count(unit, self.units) for unit in self.units)
        # The plan finds the root's own weights in use.
        self.gathered_bytes = self._in_transit(root, blocks) - root * self.device.dtype.itemsize

    def zero_gradient(self) -> None:
        self._attach_gradient()
        self.gradient.zero_()
        for name, piece in self.pieces.items():
            self.masters[name].grad = None if piece.grad is None else self._spread(name, piece.grad)

    def gradient_norm(self) -> torch.Tensor:
        square = super().gradient_norm().square()
        dist.all_reduce(square, group=self.shards.group)
        return square.sqrt()

    def for_saving(self, name: str, piece: torch.Tensor) -> torch.Tensor:
        return self._spread(name, piece)

    def whole(self, name: str, piece: torch.Tensor) -> torch.Tensor:
        return self._collect(self._spread(name, piece))

    def piece(self, name: str, whole: torch.Tensor) -> torch.Tensor:
        rows, place = -(-len(whole) // self.shards.count), self.shards.group.rank()
        return whole[place * rows : (place + 1) * rows].to(self.device.torch, copy=True)

    def reshard(self) -> None:
        """A forward pass leaves the root's weights gathered, for a backward pass that may not come."""
        for unit in self.units:
            unit.reshard()

    @contextmanager
    def as_in_a_pass(self) -> Iterator[None]:
        self.units[0].unshard()
        try:
            yield
        finally:
            self.reshard()

    @contextmanager
    def gathered(self) -> Iterator[None]:
        with self._on_demand() if self.by_blocks else self._all_at_once():
            yield

    @contextmanager
    def _on_demand(self) -> Iterator[None]:
        """A block is gathered whenever some process runs it. One that is done stays to send its shards."""
        with self.as_in_a_pass(), ExitStack() as hooks:
            for number, unit in enumerate(self.units[1:], 1):
                hooks.enter_context(unit.register_forward_pre_hook(partial(self._ask, number), prepend=True))
            yield
            while self._gather_for_all(None):
                pass

    def _ask(self, number: int, *_: object) -> None:
        self._gather_for_all(number)

    def _gather_for_all(self, own: int | None) -> bool:
        """Whether any process has asked for a unit."""
        asked = sorted(set(filter(None, self.device.team.gather(own))))
        for number in asked:
            self.units[number].unshard()
            if number != own:
                self.units[number].reshard()
        return bool(asked)

    @contextmanager
    def _all_at_once(self) -> Iterator[None]:
        for unit in self.units:
            unit.set_reshard_after_forward(False, recurse=False)
            unit.unshard()
        try:
            yield
        finally:
            for unit in self.units[1:]:
                unit.set_reshard_after_forward(True, recurse=False)
            self.reshard()

    @contextmanager
    def in_float32(self) -> Iterator[None]:
        """Only an adapter is gathered, with its frozen layers. A whole model is saved in parts."""
        from tunery.models.loading.lora import adapter_parameters  # peft takes a second to import

        model: Any = self.module.model
        wanted = dict.fromkeys(adapter_parameters(model).values())
        with holding(model, {parameter: self._collect(parameter) for parameter in wanted}):
            yield

    def release(self) -> None:
        for tensor in (*self.masters.values(), *self.pieces.values()):
            tensor.grad = None
        self.parameters, self.masters, self.pieces = {}, {}, {}
        self._start_gradient()

    def _spread(self, name: str, piece: torch.Tensor) -> DTensor:
        like: Any = self.masters[name]
        return DTensor.from_local(
            piece, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
        )

    def _collect(self, tensor: torch.Tensor) -> torch.Tensor:
        """The whole tensor in the first process's own memory. The others keep only its shape."""
        return gathered(tensor).to("cpu" if self.device.team.leads else "meta")


def _touch(layers: set[nn.Module], _: nn.Module, __: object, embeddings: torch.Tensor) -> torch.Tensor:
    """FSDP sums the gradients that a process has, so one whose rows hold no image needs zeros for these."""
    trained = [p for layer in layers for p in layer.parameters(recurse=False) if p.requires_grad]
    return embeddings + 0 * sum(parameter.flatten()[0] for parameter in trained)


def _width(parameter: nn.Parameter, device: Device) -> int:
    return device.dtype.itemsize if parameter.is_floating_point() else parameter.element_size()


def _local(master: Any) -> torch.Tensor:
    return master.detach().to_local().detach()


def _own_count(unit: nn.Module, units: list[Any]) -> int:
    inner = sum(_own_count(child, units) for child in unit.children() if child not in units)
    return inner + sum(parameter.numel() for parameter in unit.parameters(recurse=False))
