"""Weights that are spread over the processes with FSDP2: each holds some rows of every tensor."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from tunery.core.errors import SettingError
from tunery.models.networks.network import Network
from tunery.models.weights.masters import Weights, gathered, holding


class ShardedWeights(Weights):
    """`masters` and `parameters` are the same float32 DTensors, which FSDP casts as it gathers them.

    The network is not told of them, as only FSDP may add to a gradient.
    """

    def __init__(self, network: Network) -> None:
        self.module, self.device = network, network.device
        # T5's blocks pass their position bias on, and nothing writes to it.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .*T5.* returned a view")
        self.units = _shard(network)
        if network.vision:
            network.stock.get_input_embeddings().register_forward_hook(partial(_touch, network.senses))
        network(lambda *_: None, None)  # FSDP settles its tensors in the first pass
        self.reshard()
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
        dist.all_reduce(square)
        return square.sqrt()

    def whole(self, name: str, piece: torch.Tensor) -> torch.Tensor:
        return self._collect(self._spread(name, piece))

    def piece(self, name: str, whole: torch.Tensor) -> torch.Tensor:
        team = self.device.team
        rows = -(-len(whole) // team.size)
        return whole[team.rank * rows : (team.rank + 1) * rows].to(self.device.torch, copy=True)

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
        model: Any = self.module.model
        saved = [p for p in model.parameters() if not hasattr(model, "peft_config")]
        wanted = dict.fromkeys([*saved, *self.parameters.values()])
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


def _shard(network: Network) -> list[Any]:
    """Shard a block at a time, so that the device never holds the whole model. The root comes first."""
    device, kept = network.device, network.float32_layers
    mesh = DeviceMesh.from_group(dist.group.WORLD, device.kind)  # type: ignore[arg-type]
    exact = {p for name, p in network.named_parameters() if kept & set(name.split("."))}
    apart = [m for m in network.modules() if exact.intersection(m.parameters(recurse=False))]
    apart *= device.dtype != torch.float32
    _refuse_unshardable(network, apart)
    uses = Counter(p for _, p in network.named_parameters(remove_duplicate=False))
    # A weight that is tied to another block's has to stay with the root.
    blocks = [block for block in network.blocks if all(uses[p] == 1 for p in block.parameters())]
    del uses  # or the whole tensors would stay
    for unit in (*apart, *reversed(blocks), network):
        for parameter in unit.parameters():
            if not isinstance(parameter, DTensor):
                dtype = torch.float32 if parameter.requires_grad or parameter in exact else device.dtype
                parameter.data = parameter.data.to(device.torch, dtype).contiguous()
        policy = MixedPrecisionPolicy(
            torch.float32 if unit in apart else device.dtype, torch.float32, cast_forward_inputs=False
        )
        sharded: Any = fully_shard(unit, mesh=mesh, mp_policy=policy)
        # The loop has divided by the step's count, so gradients are summed and not averaged.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
    units: list[Any] = [network, *blocks, *apart]
    # Left alone, FSDP fetches ahead by the order of past calls, which sampling makes differ between ranks.
    before = dict(zip([*blocks[1:], network], blocks, strict=False))
    for unit in units:
        unit.set_modules_to_backward_prefetch([before.get(unit, unit)])
    return units


def _touch(layers: set[nn.Module], _: nn.Module, __: object, embeddings: torch.Tensor) -> torch.Tensor:
    """FSDP sums the gradients that a process has, so one whose rows hold no image needs zeros for these."""
    trained = [p for layer in layers for p in layer.parameters(recurse=False) if p.requires_grad]
    return embeddings + 0 * sum(parameter.flatten()[0] for parameter in trained)


def _refuse_unshardable(network: Network, in_float32: list[nn.Module]) -> None:
    obstacles = {
        "has weights that are single numbers": any(p.ndim == 0 for p in network.parameters()),
        "skips layers at random (--dropout 0 stops that)": any(
            getattr(module, "layerdrop", 0) for module in network.modules()
        ),
        "keeps parts of a layer in float32 (--precision fp32 allows that)": any(
            list(module.children()) for module in in_float32
        ),
    }
    for obstacle, found in obstacles.items():
        if found:
            raise SettingError(f"shard: this model {obstacle}, so it cannot be sharded. Give --no-shard.")


def _local(master: Any) -> torch.Tensor:
    return master.detach().to_local().detach()


def _own_count(unit: nn.Module, units: list[Any]) -> int:
    inner = sum(_own_count(child, units) for child in unit.children() if child not in units)
    return inner + sum(parameter.numel() for parameter in unit.parameters(recurse=False))
