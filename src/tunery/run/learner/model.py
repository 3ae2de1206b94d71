"""The model that a job trains or scores: its weights loaded, its vocabulary fitted and its adapter added."""

from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import torch
from transformers import PreTrainedModel

from tunery.core.console import notice, warn
from tunery.core.errors import ModelError
from tunery.devices.device import Device
from tunery.loop.plan import embedding_count, refuse_if_too_big
from tunery.methods.method import Resolved
from tunery.models.loading.dropout import set_dropout, with_dropout
from tunery.models.loading.locating import ModelRef
from tunery.models.loading.pretrained import eos_ids, fit_vocabulary, load_config
from tunery.models.loading.quantized import stays_in_4_bits
from tunery.models.loading.untrained import untrained_tokens
from tunery.models.networks.causal import CausalNetwork
from tunery.models.networks.network import Network
from tunery.models.weights.finite import first_not_finite
from tunery.models.weights.freezing import freeze
from tunery.run.job import Job
from tunery.run.pretrained.live import stock_of
from tunery.storage.folder import read_json
from tunery.storage.models import ADAPTER_CONFIG

_SAMPLED = 256
"""The examples of each source in which the template's tokens are looked for."""


def trainable_model(job: Job, device: Device, checkpoint: Path | None, shards: int = 1) -> PreTrainedModel:
    recipe = job.recipe
    live = not isinstance(recipe.model, str)
    if live and device.team.size == 1:  # several all load the copy in the run folder, and so start alike
        model = recipe.model
        if recipe.dropout is not None:
            set_dropout(model, recipe.dropout)
    elif checkpoint and not recipe.lora:
        model = _load(job, ModelRef(str(checkpoint), None, recipe.trust_remote_code), device, shards)
    else:
        assert job.base
        model = _load(job, job.base.frozen, device, shards)
        fixed = {name for name, p in recipe.model.named_parameters() if not p.requires_grad} if live else ()
        for name, parameter in model.named_parameters():
            if name in fixed:
                parameter.requires_grad_(False)
    if spoilt := first_not_finite(model):
        raise ModelError(
            f"model: its weight {spoilt} is not finite. Download it again, or take another checkpoint."
        )
    known = model.get_input_embeddings().weight.shape[0]
    fit_vocabulary(model, job.tokenizer)
    job.method.configure(job, model)
    if not recipe.lora:
        return model

    from tunery.models.loading import lora  # peft takes a second to import

    if job.base and job.base.continued:
        return _continued(job, model, checkpoint)
    named = job.tokenizer.convert_tokens_to_ids([*recipe.new_tokens, *filter(None, [recipe.eos_token])])
    tokens = sorted({*named, *range(known, len(job.tokenizer))})
    saved = read_json(checkpoint / ADAPTER_CONFIG) if checkpoint else None
    if saved:  # as they were chosen when the run began
        tokens = next(iter((saved.get("trainable_token_indices") or {}).values()), tokens)
    elif issubclass(job.network, CausalNetwork):
        tokens = sorted({*tokens, *_untrained(job, model, set(tokens))})
    assert job.base
    model = lora.add_lora(model, recipe.lora, job.network.lora_task, job.base, tokens, saved, job.sight)
    if checkpoint:
        lora.load_adapter_weights(model, checkpoint)
    return model


def _continued(job: Job, model: PreTrainedModel, checkpoint: Path | None) -> PreTrainedModel:
    from tunery.models.loading import lora

    assert job.base
    if not checkpoint and issubclass(job.network, CausalNetwork):
        rows = lora.read_config(job.base).trainable_token_indices or []
        _untrained(job, model, {*(chain(*rows.values()) if isinstance(rows, dict) else rows)})
    adapted = lora.load_adapter(model, job.base, job.recipe.lora)
    adapted.peft_config["default"].task_type = job.network.lora_task
    job.method.configure(job, model)  # again, as the adapter brings a generation config
    if checkpoint:
        lora.load_adapter_weights(adapted, checkpoint)
    return adapted


def _untrained(job: Job, model: PreTrainedModel, trained: set[int]) -> list[int]:
    assert job.recipe.lora
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    chosen = (*(job.recipe.lora.targets or ()), *job.recipe.lora.train)
    if any(name.endswith(chosen) for name, layer in model.named_modules() if layer in ends):
        return []  # the recipe has seen to it
    examples = (example for store in job.stores["train"].values() for example in islice(store, _SAMPLED))
    used = {
        token for example in examples for part in example.parts for token in part.ids[part.ids >= 0].tolist()
    }
    if job.rewards or job.recipe.teacher:  # a prompt need not hold the token that ends its answer
        used.update(eos_ids(model))
    if found := untrained_tokens(model, used - trained, list(job.tokenizer.added_tokens_decoder)):
        names = ", ".join(job.tokenizer.convert_ids_to_tokens(found[:10]))
        if job.base and job.base.continued:
            warn(
                f"Neither the adapter nor its base has learned {names}, and this adapter cannot. "
                "Give --lora.train with the embeddings and the LM head, which starts a new one on top."
            )
        else:
            notice(f"The model has never learned {names}, so LoRA trains those embeddings too.")
    return found


def _load(job: Job, ref: ModelRef, device: Device, shards: int) -> PreTrainedModel:
    recipe, auto_class = job.recipe, job.network.auto_class
    config = with_dropout(job.config, recipe.dropout)
    held = job.outline.num_parameters() // shards
    refuse_if_too_big(held, recipe, device, device.used_memory(), embeddings=embedding_count(job.outline))
    if recipe.from_scratch and ref is job.base:
        return auto_class.from_config(config, trust_remote_code=ref.trust_remote_code, dtype=torch.float32)
    dtype = device.dtype if recipe.lora else torch.float32
    four_bit = recipe.quantize or (recipe.lora and stays_in_4_bits(ref))
    return replace(job, config=config).load(
        ref, dtype, four_bit=device if four_bit else None, mapped=shards == 1
    )


def model_to_score(job: Job, device: Device, checkpoint: Path | None) -> PreTrainedModel:
    recipe = job.recipe
    if job.base is None:  # the twin of a live model
        fit_vocabulary(stock := stock_of(recipe.model), job.tokenizer)
        job.method.configure(job, stock)
        return recipe.model
    if recipe.lora or (recipe.from_scratch and not checkpoint):
        # Not merged, as in training: 16 or 4 bits would round much of an adapter away.
        return trainable_model(job, device, checkpoint)
    ref = ModelRef(str(checkpoint), None, recipe.trust_remote_code) if checkpoint else job.base
    assert ref
    own: Resolved = replace(job, config=load_config(ref))
    if not checkpoint and job.stores["train"]:  # the base's config knows nothing of the run's labels
        own = job.method.adapt(own, job.stores["train"])
    four_bit = device if stays_in_4_bits(ref) else None
    model = own.load(ref, torch.float32 if ref.base else device.dtype, four_bit=four_bit)
    fit_vocabulary(model, own.tokenizer)
    job.method.configure(own, model)
    return model


def training_network(job: Job, model: PreTrainedModel, device: Device) -> Network:
    network = job.network(model, device).train()
    network.share_prefixes = job.recipe.share_prefixes
    if job.balanced and isinstance(network, CausalNetwork):
        network.trim = False  # the last tokens are routed too
    freeze(model, job.recipe, job.sight)
    return network
