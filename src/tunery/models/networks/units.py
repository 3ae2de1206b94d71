"""Handing a network to FSDP2, in units that are gathered one at a time."""

import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from tunery.core.errors import SettingError
from tunery.models.loading.shards import Shards
from tunery.models.networks.network import Network


def shard(network: Network) -> list[Any]:
    """A block at a time, so that no more is ever whole. The root comes first of the units."""
    shards, device, kept = network.shards, network.device, network.float32_layers
    assert shards
    # T5's blocks pass their position bias on, and nothing writes to it.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .*T5.* returned a view")
    if getattr(network.stock, "is_loaded_in_4bit", False):
        from tunery.models.loading.packed import make_shardable  # bitsandbytes is optional

        make_shardable(network)
    exact = {p for name, p in network.named_parameters() if kept & set(name.split("."))}
    apart = [m for m in network.modules() if exact.intersection(m.parameters(recurse=False))]
    apart *= device.dtype != torch.float32
    _refuse_unshardable(network, apart)
    uses = Counter(p for _, p in network.named_parameters(remove_duplicate=False))
    # A weight that is tied to another block's has to stay with the root.
    blocks = [block for block in network.blocks if all(uses[p] == 1 for p in block.parameters())]
    del uses, exact  # or the whole tensors would stay
    with shards.scattering.paused():
        for unit in (*apart, *reversed(blocks), network):
            _shard_unit(unit, shards, device.torch, torch.float32 if unit in apart else device.dtype)
        units: list[Any] = [network, *blocks, *apart]
        # Left alone, FSDP fetches ahead by the order of past calls, which sampling makes differ by rank.
        before = dict(zip([*blocks[1:], network], blocks, strict=False))
        for unit in units:
            unit.set_modules_to_backward_prefetch([before.get(unit, unit)])
        network(lambda *_: None, None)  # FSDP settles its tensors in the first pass
        units[0].reshard()
    device.release_memory()
    return units


def _shard_unit(unit: nn.Module, shards: Shards, device: torch.device, dtype: torch.dtype) -> None:
    """It computes in `dtype`. What trains is kept in float32."""
    for buffer in unit.buffers():
        shards.scattering.take(buffer)
    for parameter in unit.parameters():
        if not isinstance(parameter, DTensor):
            kept = dtype if parameter.is_floating_point() else parameter.dtype
            whole = shards.scattering.take(parameter.data)
            parameter.data = whole.to(device, torch.float32 if parameter.requires_grad else kept).contiguous()
    policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    sharded: Any = fully_shard(unit, mesh=shards.mesh, mp_policy=policy)
    # The loop has divided by the step's count, so gradients are summed and not averaged.
    sharded.set_gradient_divide_factor(1.0)
    sharded.set_force_sum_reduction_for_comms(True)
    if device.type == "cpu":
        sharded.set_custom_all_gather(_GatherInPlace())
        sharded.set_custom_reduce_scatter(_SumInPlace())


class _InPlace:
    """gloo's own exchanges work on a second copy of their buffer."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class _GatherInPlace(_InPlace):
    def __call__(self, output_tensor: Tensor, group: dist.ProcessGroup, **_: object) -> None:
        """FSDP has put this process's shards in their place."""
        for rank, place in enumerate(output_tensor.chunk(group.size())):
            dist.broadcast(place, group=group, group_src=rank)


class _SumInPlace(_InPlace):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **_: object
    ) -> None:
        dist.all_reduce(input_tensor, group=group)
        output_tensor.copy_(input_tensor.chunk(group.size())[group.rank()])


def _refuse_unshardable(network: Network, in_float32: list[nn.Module]) -> None:
    obstacles = {
        "has scalar parameters": any(p.ndim == 0 for p in network.parameters()),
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
