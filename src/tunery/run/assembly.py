"""From a job to an executor: load the weights, choose the path, plan the memory."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import BitsAndBytesConfig, PreTrainedModel

from tunery.core.console import notice, size
from tunery.core.errors import SettingError
from tunery.core.imports import require
from tunery.core.types import Example
from tunery.devices.brands import Device
from tunery.loop.executor import Executor
from tunery.loop.fixed import FixedExecutor
from tunery.loop.plan import Plan, ceiling, make_plan, refuse_if_too_big, weight_bytes
from tunery.loop.steps import seed_step
from tunery.loop.teamwork import ReplicatedExecutor, ShardedExecutor
from tunery.models.fixed import RecordedWeights
from tunery.models.freezing import freeze
from tunery.models.guard import choose_path
from tunery.models.loading import ModelRef, explained, fit_vocabulary, load_config, set_dropout
from tunery.models.network import Network
from tunery.models.weights import Weights
from tunery.run.folder import read_json
from tunery.run.job import Job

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
    found = network.device.team.gather((choose_path(network, weights, job.data.examples(1)), network.path))
    if reason := next((reason for reason, _ in found if reason), None):
        notice(f"This model takes the plain path, on padded batches: {reason}.")
    if reason or not job.recipe.packing:
        network.take("plain")
    elif any(path != network.path for _, path in found):
        network.take("blockwise")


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
    return any(device.team.gather(weight_bytes(_parameters(job), recipe, device) > _MOST_FOR_WEIGHTS * room))


def _parameters(job: Job) -> int:
    config, trust = job.method.config, job.recipe.trust_remote_code
    with explained(config.name_or_path), torch.device("meta"):
        return job.method.network.auto_class.from_config(config, trust_remote_code=trust).num_parameters()


def trainable_model(job: Job, device: Device, checkpoint: Path | None, sharded: bool = False) -> Any:
    recipe, method = job.recipe, job.method
    live = not isinstance(recipe.model, str)
    if live and device.team.size == 1:  # several all load the copy in the run folder, and so start alike
        model = recipe.model
        if recipe.dropout is not None:
            set_dropout(model, recipe.dropout)
    elif checkpoint and not recipe.lora:
        model = _load(job, ModelRef(str(checkpoint), None, recipe.trust_remote_code), device, sharded)
    else:
        assert job.base
        model = _load(job, job.base, device, sharded)
        fixed = {name for name, p in recipe.model.named_parameters() if not p.requires_grad} if live else ()
        for name, parameter in model.named_parameters():
            if name in fixed:
                parameter.requires_grad_(False)
    known = model.get_input_embeddings().weight.shape[0]
    fit_vocabulary(model, method.tokenizer)
    method.configure(model)
    if not recipe.lora:
        return model

    from tunery.models import lora  # peft takes a second to import

    named = method.tokenizer.convert_tokens_to_ids([*recipe.new_tokens, *filter(None, [recipe.eos_token])])
    tokens = sorted({*named, *range(known, len(method.tokenizer))})
    assert job.base
    model = lora.add_lora(model, recipe.lora, method.network.lora_task, job.base, tokens)
    if checkpoint:
        lora.load_adapter_weights(model, checkpoint)
    return model


def _load(job: Job, ref: ModelRef, device: Device, sharded: bool) -> PreTrainedModel:
    recipe, config, auto_class = job.recipe, job.method.config, job.method.network.auto_class
    if recipe.dropout is not None:
        set_dropout(config, recipe.dropout)
    refuse_if_too_big(
        _parameters(job) // (device.team.size if sharded else 1), recipe, device, device.used_memory()
    )
    if recipe.from_scratch and ref is job.base:
        return auto_class.from_config(config, trust_remote_code=ref.trust_remote_code, dtype=torch.float32)
    options: dict[str, Any] = {}
    if recipe.quantize:
        require("bitsandbytes", "bitsandbytes")
        options["device_map"] = {"": device.torch}
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=device.dtype
        )
    dtype = device.dtype if recipe.lora else torch.float32
    if sharded and not recipe.lora and not ref.base:
        dtype = _stored_type(job, ref)
    model = job.method.load(ref, dtype, **options)
    for layer in model.modules():
        # Once evaluated on a CPU, bitsandbytes would repack the layer for a kernel that has no gradient.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    return model


def _stored_type(job: Job, ref: ModelRef) -> torch.dtype:
    """In its file's type, a model is mapped and not copied, and can be widened a block at a time.

    One that gains weights is loaded in float32 even so, or they would start otherwise than in one process.
    """
    stored, method = load_config(ref), job.method
    with explained(ref.name), torch.device("meta"):
        model = method.network.auto_class.from_config(method.config, trust_remote_code=ref.trust_remote_code)
    same = stored.architectures == [type(model).__name__] and stored.num_labels == method.config.num_labels
    same &= len(method.tokenizer) <= len(model.get_input_embeddings().weight)
    if same and (file := ref.file("model.safetensors") or _first_shard(ref)):
        with safe_open(file, "pt") as tensors:
            kinds = {tensors.get_slice(name).get_dtype() for name in tensors.keys()}  # noqa: SIM118
        return {"BF16": torch.bfloat16, "F16": torch.float16}.get("".join(kinds), torch.float32)
    return torch.float32


def _first_shard(ref: ModelRef) -> Path | None:
    index = ref.file("model.safetensors.index.json")
    return index and ref.file(min(read_json(index)["weight_map"].values()))
