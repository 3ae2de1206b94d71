"""From a job to an executor: place the weights, choose the path, plan the memory."""

from dataclasses import replace
from pathlib import Path

import torch

from tunery.core.console import notice, size
from tunery.core.errors import SettingError
from tunery.core.types import Example
from tunery.devices.brands import Device
from tunery.loop.executor import Executor
from tunery.loop.fixed import FixedExecutor
from tunery.loop.plan import Plan, ceiling, make_plan, weight_bytes
from tunery.loop.steps import seed_step
from tunery.loop.teamwork import ReplicatedExecutor, ShardedExecutor
from tunery.models.fixed import RecordedWeights
from tunery.models.freezing import freeze
from tunery.models.guard import choose_path
from tunery.models.network import Network
from tunery.models.weights import Weights
from tunery.run.job import Job
from tunery.run.trainable import trainable_model

_MOST_FOR_WEIGHTS = 0.8
"""Weights that take more of a device than this leave too little for activations, and are sharded."""


def assemble(job: Job, device: Device, checkpoint: Path | None = None) -> Executor:
    recipe, team = job.recipe, device.team
    if device.fixed_shapes and recipe.rewards:
        raise SettingError(
            f"device: {recipe.method} generates at every step, and {device.kind} would compile the model "
            "again for each token. Choose another --device."
        )
    sharded = team.size > 1 and _wants_sharding(job, device)
    seed_step(recipe.seed, 0)
    model = trainable_model(job, device, checkpoint, sharded)
    network = job.method.network(model, device).train()
    network.share_prefixes = recipe.share_prefixes
    freeze(model, recipe)
    job.method.base, sample = job.base, job.data.examples(1)
    weights: Weights
    if device.fixed_shapes:
        executor = with_fixed_shapes(job, network, job.method.largest(job.longest))
        notice(
            f"Training {executor.weights.count:,} weights on {device} for {job.steps:,} steps.\n"
            f"Plan: rows padded to {executor.width:,} tokens, {executor.plan.describe()}."
        )
        return executor
    if sharded:
        from tunery.models.sharding import ShardedWeights  # FSDP takes a second to import

        job.method.equip(network)  # first, as it may copy the network
        weights = ShardedWeights(network)
        # Shards would give each process its own verdict. The gradient at the tokens is the same on all.
        _choose_path(job, network, Weights(torch.nn.Module(), device))
    else:
        weights = Weights(network, device, network.float32_layers)
        _choose_path(job, network, weights)
        job.method.equip(network)
    grown = [job.method.largest(example) for example in sample]
    with weights.as_in_a_pass():
        plan = make_plan(network, weights, recipe, grown, job.method.largest(job.longest))
    plan = replace(plan, micro_batch_tokens=min(team.gather(plan.micro_batch_tokens)))
    parameters = network.stock.num_parameters()
    layout = "padded" if network.path == "plain" else "no padding" + ", shared prefixes" * network.sharing
    where = str(device)
    if team.size > 1:
        where = f"{team.size} × {device}, {'sharded' if sharded else 'replicated'},"
    notice(
        f"Training {weights.count:,} of {parameters:,} weights on {where} for {job.steps:,} steps.\n"
        f"Plan: {layout}, {plan.describe()}, about {size(plan.peak)} at the peak."
    )
    work = 6.0 * parameters * job.steps * network.lay_out(sample).size / team.size
    worthwhile = work > device.compile_repaid_at and device.can_compile() and not recipe.quantize
    if network.path != "plain" and (worthwhile if recipe.compile is None else recipe.compile):
        network.compile_blocks()
    kind = ShardedExecutor if sharded else ReplicatedExecutor if team.size > 1 else Executor
    return kind(network, weights, plan)


def with_fixed_shapes(job: Job, network: Network, longest: Example) -> FixedExecutor:
    """On the plain path, and without a memory plan: a pass that is too big fails as it is compiled."""
    device, recipe = network.device, job.recipe
    weights = RecordedWeights(network, device, network.float32_layers)
    job.method.equip(network)
    plan = Plan(recipe.micro_batch_tokens or device.micro_batch_tokens, len(network.blocks))
    return FixedExecutor(network, weights, plan, longest, recipe.batch_size)


def _choose_path(job: Job, network: Network, weights: Weights) -> None:
    if reason := choose_path(network, weights, job.data.examples(1)):
        notice(f"This model takes the plain path, on padded batches: {reason}.")
    if not job.recipe.packing:
        network.take("plain")


def _wants_sharding(job: Job, device: Device) -> bool:
    recipe = job.recipe
    obstacles = {
        f"--method {recipe.method}": not job.method.shardable,
        "--quantize": recipe.quantize,
        "--optimizer adamw8bit": recipe.optimizer == "adamw8bit",
    }
    obstacle = next((name for name, found in obstacles.items() if found), None)
    if recipe.shard and obstacle:
        raise SettingError(
            f"shard: {obstacle} needs whole weights on every device. Leave out one of the two."
        )
    if recipe.shard is not None or obstacle:
        return bool(recipe.shard)
    room = ceiling(recipe, device) - device.used_memory()
    needed = weight_bytes(job.outline.num_parameters(), recipe, device)
    return any(device.team.gather(needed > _MOST_FOR_WEIGHTS * room))
