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
from tunery.loop.plan import Plan
from tunery.loop.steps import seed_step
from tunery.methods.method import Learner
from tunery.models.causality import refuse_unless_causal
from tunery.models.loading.shards import Shards, building
from tunery.models.networks.network import Network
from tunery.models.weights.masters import Weights
from tunery.run.job import Job
from tunery.run.learner.backends import Stages
from tunery.run.learner.memory import capture_ahead, describe_gathering, plan_and_climb, wants_compiling
from tunery.run.learner.model import model_to_score, trainable_model, training_network
from tunery.run.learner.sharding import describe_sharding, shard_count
from tunery.run.learner.teacher import with_teacher
from tunery.run.learner.vision import show_images


def assemble(job: Job, device: Device, checkpoint: Path | None = None) -> Learner:
    recipe, team = job.recipe, device.team
    if device.fixed_shapes and recipe.rewards:
        raise SettingError(
            f"device: {recipe.method} generates at every step, and {device.kind} would compile the model "
            "again for each token. Choose another --device."
        )
    if job.balanced:
        _check_balancing(job, device)
    shards = Shards(device, count) if (count := shard_count(job, device)) > 1 else None
    job = with_teacher(job, device, shards)  # first, so that all that follows counts its memory
    sample = job.data.examples(1)
    weights: Weights
    with building(shards):
        seed_step(recipe.seed, 0)
        network = training_network(job, trainable_model(job, device, checkpoint, count), device)
        network.shards = shards
        show_images(job, network)
        heads = sum(p.numel() for name, p in network.named_parameters() if not name.startswith("model."))
        parameters, compiling = network.stock.num_parameters() + heads, wants_compiling(job, network)
        if shards:
            from tunery.models.sharding import ShardedWeights  # FSDP takes a second to import

            objective = job.method.objective(job, network)  # first, as it may copy the network
            weights = ShardedWeights(network)
    if device.fixed_shapes:
        fixed = _with_fixed_shapes(job, network, job.feed.largest(job.longest))
        notice(
            f"Training {fixed.weights.count:,} parameters on {device} for {job.steps:,} steps.\n"
            f"Plan: rows padded to {fixed.width:,} tokens, {fixed.plan.describe()}."
        )
        return Learner(fixed, job.method.objective(job, network))
    if not shards:
        weights = network.place()
    refuse_unless_causal(network, sample)
    # Shards would give each process its own verdict. The gradient at the tokens is the same on all.
    stages = Stages(network, Weights(torch.nn.Module(), device) if shards else weights, sample, compiling)
    stages.choose_backend(recipe.packing, recipe.dropout, recipe.max_length)
    if not shards:
        objective = job.method.objective(job, network)
    plan = plan_and_climb(job, stages, weights)
    kind = ShardedExecutor if shards else ReplicatedExecutor if team.size > 1 else Executor
    executor = kind(network, weights, plan)
    if job.balanced:
        executor.balancing = Balancing(network, recipe.balancing_loss)
    if network.graphs:
        capture_ahead(job, executor)
    where = str(device)
    if team.size > 1:
        where = f"{team.size} × {device}, {describe_sharding(count, team.size)},"
    notice(
        f"Training {weights.count:,} of {parameters:,} parameters on {where} for {job.steps:,} steps.\n"
        f"Plan: {_layout(network)}, {plan.describe()}, about {size(plan.peak)} at the peak."
    )
    if gathering := describe_gathering(job, weights):
        notice(gathering)
    return Learner(executor, objective)


def _check_balancing(job: Job, device: Device) -> None:
    find_routers(job.outline)
    if device.fixed_shapes:
        raise SettingError(f"balancing_loss does not run on {device.kind}. Give --balancing-loss 0.")
    if job.recipe.compile:
        raise SettingError(
            "balancing_loss reads the routers' logits, which a compiled block does not expose. "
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
