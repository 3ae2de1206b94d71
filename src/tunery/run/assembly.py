"""From a job to an executor: load the weights, choose the path, plan the memory."""

from pathlib import Path
from typing import Any

import torch
from transformers import BitsAndBytesConfig, PreTrainedModel

from tunery.core.console import notice, size
from tunery.core.imports import require
from tunery.devices.brands import Device
from tunery.loop.executor import Executor
from tunery.loop.plan import make_plan, refuse_if_too_big
from tunery.loop.steps import seed_step
from tunery.models.freezing import freeze
from tunery.models.guard import choose_path
from tunery.models.loading import ModelRef, explained, fit_vocabulary, set_dropout
from tunery.models.weights import Weights
from tunery.run.job import Job


def assemble(job: Job, device: Device, checkpoint: Path | None = None) -> Executor:
    recipe = job.recipe
    seed_step(recipe.seed, 0)
    model = trainable_model(job, device, checkpoint)
    network = job.method.network(model, device).train()
    network.share_prefixes = recipe.share_prefixes
    freeze(model, recipe)
    weights = Weights(network, device, network.float32_layers)
    sample = job.data.examples(1)
    if reason := choose_path(network, weights, sample):
        notice(f"This model takes the plain path, on padded batches: {reason}.")
    if not recipe.packing:
        network.take("plain")
    job.method.base = job.base
    job.method.equip(network)
    plan = make_plan(network, weights, recipe, sample, job.method.largest(job.longest))
    parameters = network.stock.num_parameters()
    layout = "padded" if network.path == "plain" else "no padding" + ", shared prefixes" * network.sharing
    notice(
        f"Training {weights.count:,} of {parameters:,} weights on {device} for {job.steps:,} steps.\n"
        f"Plan: {layout}, {plan.describe()}, about {size(plan.peak)} at the peak."
    )
    work = 6.0 * parameters * job.steps * network.lay_out(sample).size
    worthwhile = work > device.compile_repaid_at and device.can_compile() and not recipe.quantize
    if network.path != "plain" and (worthwhile if recipe.compile is None else recipe.compile):
        network.compile_blocks()
    return Executor(network, weights, plan)


def trainable_model(job: Job, device: Device, checkpoint: Path | None) -> Any:
    recipe, method = job.recipe, job.method
    if not isinstance(recipe.model, str):
        model = recipe.model
        if recipe.dropout is not None:
            set_dropout(model, recipe.dropout)
    elif checkpoint and not recipe.lora:
        model = _load(job, ModelRef(str(checkpoint), None, recipe.trust_remote_code), device)
    else:
        assert job.base
        model = _load(job, job.base, device)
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


def _load(job: Job, ref: ModelRef, device: Device) -> PreTrainedModel:
    recipe, config, auto_class = job.recipe, job.method.config, job.method.network.auto_class
    if recipe.dropout is not None:
        set_dropout(config, recipe.dropout)
    with explained(ref.name), torch.device("meta"):
        parameters = auto_class.from_config(config, trust_remote_code=ref.trust_remote_code).num_parameters()
    refuse_if_too_big(parameters, recipe, device, device.used_memory())
    if recipe.from_scratch and ref is job.base:
        return auto_class.from_config(config, trust_remote_code=ref.trust_remote_code, dtype=torch.float32)
    options: dict[str, Any] = {}
    if recipe.quantize:
        require("bitsandbytes", "bitsandbytes")
        options["device_map"] = {"": device.torch}
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=device.dtype
        )
    return job.method.load(ref, device.dtype if recipe.lora else torch.float32, **options)
