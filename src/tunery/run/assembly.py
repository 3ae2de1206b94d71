"""From a `Job` to a `Learner`: place the weights, choose the backend, plan the memory."""

from pathlib import Path

import torch

from tunery.core.console import notice, size
from tunery.core.errors import SettingError
from tunery.core.types import Example
from tunery.devices.device import Device
from tunery.loop.balancing import Balancing, find_routers
from tunery.loop.distributed import ReplicatedExecutor, ShardedExecutor
from tunery.loop.executor import Executor
from tunery.loop.fixed import FixedExecutor, RecordedWeights
from tunery.loop.plan import Plan, ceiling, weight_bytes
from tunery.loop.steps import seed_step
from tunery.methods.method import Learner
from tunery.models.causality import refuse_unless_causal
from tunery.models.networks.causal import CausalNetwork
from tunery.models.networks.network import Network
from tunery.models.weights.freezing import freeze
from tunery.models.weights.masters import Weights
from tunery.run.job import Job
from tunery.run.models import model_to_score, trainable_model
from tunery.run.planning import capture_ahead, plan_and_climb, wants_compiling
from tunery.run.seeing import show_images, sight
from tunery.run.stages import Stages
from tunery.run.teaching import with_teacher

_MOST_FOR_WEIGHTS = 0.8
"""Weights that take more of a device than this leave too little for activations, and are sharded."""


def assemble(job: Job, device: Device, checkpoint: Path | None = None) -> Learner:
    recipe, team = job.recipe, device.team
    if device.fixed_shapes and recipe.rewards:
        raise SettingError(
            f"device: {recipe.method} generates at every step, and {device.kind} would compile the model "
            "again for each token. Choose another --device."
        )
    if job.balanced:
        _check_balancing(job, device)
    job = with_teacher(job, device)  # first, so that all that follows counts its memory
    sharded = team.size > 1 and wants_sharding(job, device)
    seed_step(recipe.seed, 0)
    model = trainable_model(job, device, checkpoint, sharded)
    network = job.network(model, device).train()
    network.share_prefixes = recipe.share_prefixes
    if job.balanced and isinstance(network, CausalNetwork):
        network.trim = False  # the last tokens are routed too
    freeze(model, recipe, sight(job))
    show_images(job, network)
    sample = job.data.examples(1)
    weights: Weights
    if device.fixed_shapes:
        fixed = _with_fixed_shapes(job, network, job.feed.largest(job.longest))
        notice(
            f"Training {fixed.weights.count:,} weights on {device} for {job.steps:,} steps.\n"
            f"Plan: rows padded to {fixed.width:,} tokens, {fixed.plan.describe()}."
        )
        return Learner(fixed, job.method.objective(job, network))
    heads = sum(p.numel() for name, p in network.named_parameters() if not name.startswith("model."))
    parameters, compiling = network.stock.num_parameters() + heads, wants_compiling(job, network)
    if sharded:
        from tunery.models.sharding import ShardedWeights  # FSDP takes a second to import

        objective = job.method.objective(job, network)  # first, as it may copy the network
        weights = ShardedWeights(network)
    else:
        weights = network.place()
    refuse_unless_causal(network, sample)
    # Shards would give each process its own verdict. The gradient at the tokens is the same on all.
    stages = Stages(network, Weights(torch.nn.Module(), device) if sharded else weights, sample, compiling)
    stages.choose_backend(recipe.packing, recipe.dropout, recipe.max_length)
    if not sharded:
        objective = job.method.objective(job, network)
    plan = plan_and_climb(job, stages, weights)
    kind = ShardedExecutor if sharded else ReplicatedExecutor if team.size > 1 else Executor
    executor = kind(network, weights, plan)
    if job.balanced:
        executor.balancing = Balancing(network, recipe.balancing_loss)
    if network.graphs:
        capture_ahead(job, executor)
    where = str(device)
    if team.size > 1:
        where = f"{team.size} × {device}, {'sharded' if sharded else 'replicated'},"
    notice(
        f"Training {weights.count:,} of {parameters:,} weights on {where} for {job.steps:,} steps.\n"
        f"Plan: {_layout(network)}, {plan.describe()}, about {size(plan.peak)} at the peak."
    )
    return Learner(executor, objective)


def _check_balancing(job: Job, device: Device) -> None:
    find_routers(job.outline)
    if device.fixed_shapes:
        raise SettingError(f"balancing_loss does not run on {device.kind}. Give --balancing-loss 0.")
    if job.recipe.compile:
        raise SettingError(
            "balancing_loss reads the routers' logits, which a compiled block keeps to itself. "
            "Leave out one of --balancing-loss and --compile."
        )


def _with_fixed_shapes(job: Job, network: Network, longest: Example) -> FixedExecutor:
    """On padded rows, and without a memory plan: a pass that is too big fails as it is compiled."""
    device, recipe = network.device, job.recipe
    weights = network.place(RecordedWeights)
    plan = Plan(recipe.micro_batch_tokens or device.micro_batch_tokens, len(network.blocks))
    return FixedExecutor(network, weights, plan, longest, recipe.batch_size)


def _layout(network: Network) -> str:
    backend = network.backend
    if not backend.packed:
        return "padded"
    used = {"shared prefixes": network.sharing, "compiled": backend.compiled, "CUDA graphs": backend.captured}
    return ", ".join([f"no padding, {backend.name} attention", *filter(used.get, used)])


def wants_sharding(job: Job, device: Device) -> bool:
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


def assemble_for_scoring(job: Job, device: Device, checkpoint: Path | None) -> Learner:
    """Only to evaluate. Without a `checkpoint`, it is the model that the job starts from."""
    job, recipe = with_teacher(job, device), job.recipe
    seed_step(recipe.seed, 0)  # a new head starts as it did in training
    network = job.network(model_to_score(job, device, checkpoint).requires_grad_(False), device).eval()
    network.share_prefixes = recipe.share_prefixes
    show_images(job, network)
    firsts = [examples[0] for examples in job.sets["eval"].values()]
    if device.fixed_shapes:
        return Learner(_with_fixed_shapes(job, network, firsts[0]), job.method.objective(job, network))
    weights = network.place()
    refuse_unless_causal(network, firsts)
    stages = Stages(network, weights, firsts, compiling=False)
    stages.choose_backend(recipe.packing, recipe.dropout, recipe.max_length)
    stages.decoding(compiled=False, captured=recipe.compile is not False)
    plan = Plan(recipe.micro_batch_tokens or device.micro_batch_tokens)
    kind = ReplicatedExecutor if device.team.size > 1 else Executor
    return Learner(kind(network, weights, plan), job.method.objective(job, network))
