"""Whether a run's weights are sharded, and over how many processes."""

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from tunery.core.errors import SettingError
from tunery.core.types import PreTrainedModel
from tunery.devices.device import Device
from tunery.loop.plan import ceiling, weight_bytes
from tunery.methods.method import Companion
from tunery.models.loading.pretrained import load_config
from tunery.models.loading.quantized import is_stored_in_4_bits, stays_in_4_bits
from tunery.run.job import Job

_MOST_FOR_WEIGHTS = 0.8
"""Weights that take more of a device than this leave too little for activations, and are sharded."""
_MOST_FOR_SHARDS = 0.5
"""If a node's shards take no more of each device, weights need not cross the network."""
_FOUR_BITS = 0.5 + 4 / 64
"""With a float32 scale for each 64 weights."""


def shard_count(job: Job, device: Device) -> int:
    """The processes that hold one copy between them: each alone, those of a node, or all."""
    recipe, team = job.recipe, device.team
    if team.size == 1 or recipe.shard is False:
        return 1
    if obstacle := _obstacle(job):
        if recipe.shard:
            raise SettingError(f"shard: {obstacle} cannot be sharded. Leave out one of the two.")
        return 1
    needed = weight_bytes(job.outline.num_parameters(), recipe, device)
    needed += sum(companion_bytes(job, one, device) for one in job.companions if not one.whole)
    room = min(team.gather(ceiling(recipe, device) - device.used_memory()))
    if not recipe.shard and needed <= _MOST_FOR_WEIGHTS * room:
        return 1
    node, *others = set(team.gather(team.neighbours))
    consecutive = all(host == team.hosts[rank - rank % node] for rank, host in enumerate(team.hosts))
    alike = node > 1 and not others and team.size % node == 0 and consecutive
    return node if alike and needed / node <= _MOST_FOR_SHARDS * room else team.size


def companion_bytes(job: Job, companion: Companion, device: Device) -> float:
    ref, width = companion.ref, device.dtype.itemsize
    if ref is None:
        return 0 if job.recipe.lora else width * job.outline.num_parameters()
    model = (companion.network or job.network).outline(load_config(ref), ref.trust_remote_code)
    return frozen_bytes(model, {*model.parameters()}, width, is_stored_in_4_bits(ref))


def frozen_bytes(model: PreTrainedModel, weights: set[nn.Parameter], width: int, four_bit: bool) -> float:
    """Of some of a model's `weights`. Embeddings, the LM head and fused experts are never quantized."""
    head = {*(model.get_output_embeddings() or nn.Identity()).parameters()}
    linear = {layer.weight for layer in model.modules() if four_bit and type(layer) in (nn.Linear, Conv1D)}
    small = linear - head
    return sum(weight.numel() * (_FOUR_BITS if weight in small else width) for weight in weights)


def _obstacle(job: Job) -> str | None:
    recipe = job.recipe
    four_bit = recipe.quantize or (recipe.lora and job.base and stays_in_4_bits(job.base.frozen))
    obstacles = {
        f"--method {recipe.method}": not job.method.shardable,
        "QLoRA before torch 2.13": four_bit and torch.__version__ < "2.13",
        "--optimizer adamw8bit": recipe.optimizer == "adamw8bit",
    }
    return next((name for name, found in obstacles.items() if found), None)


def describe_sharding(count: int, processes: int) -> str:
    if count == 1:
        return "replicated"
    return "sharded" if count == processes else f"sharded within each of {processes // count} nodes"
