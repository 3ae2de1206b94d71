"""Encoders without padding: the body runs on the packed row, and the model's own head on a part of it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import AutoModelForMaskedLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES
from transformers.utils import ModelOutput

from tunery.core.console import warn
from tunery.core.errors import ModelError
from tunery.core.types import PreTrainedModel
from tunery.models.batch import Batch
from tunery.models.loading.locating import ModelRef
from tunery.models.networks.network import LanguageNetwork, Network
from tunery.models.networks.predictions import Predictions


def is_encoder(config: PreTrainedConfig) -> bool:
    """Whether every token sees the whole text and nothing is generated, as in BERT."""
    generates = config.is_encoder_decoder or getattr(config, "is_decoder", False)
    return config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not generates


def encode(network: Network, batch: Batch, select: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """The model's logits. Without padding, its pooler and head see `select` of the row's [size, hidden]."""
    model, inputs = network.stock, {}
    if any(part.types is not None for part in batch.parts):
        types = [np.zeros_like(part.ids) if part.types is None else part.types for part in batch.parts]
        inputs["token_type_ids"] = batch.packed(types) if network.backend.packed else batch.padded(types)
    if not network.backend.packed:
        return network.run(model, batch, **inputs).logits

    body = model.base_model
    if (pad := getattr(getattr(body, "embeddings", None), "padding_idx", None)) is not None:
        # RoBERTa and its kin count positions from after the pad token's id.
        inputs["position_ids"] = batch.packed(
            [pad + np.cumsum(ids != pad) * (ids != pad) for ids in batch.inputs]
        )

    def lay_out_again(module: nn.Module, arguments: object, output: ModelOutput) -> None:
        output.last_hidden_state = select(output.last_hidden_state[0])

    # A body's pooler comes after its `encoder`, where it has one.
    with getattr(body, "encoder", body).register_forward_hook(lay_out_again):
        return network.run(model, batch, **inputs).logits


class MaskedNetwork(LanguageNetwork):
    auto_class = AutoModelForMaskedLM
    lora_task = "FEATURE_EXTRACTION"  # PEFT has no task for masked models, and this one adds nothing

    @classmethod
    def load(
        cls, ref: ModelRef, config: PreTrainedConfig, dtype: torch.dtype, lora: bool, **options: Any
    ) -> PreTrainedModel:
        """Sentence encoders and classifiers are published without the head, which then starts at random."""
        if ref.base:
            return super().load(ref, config, dtype, lora, **options)
        model, report = super().load(ref, config, dtype, lora, output_loading_info=True, **options)
        if any(not name.startswith(f"{model.base_model_prefix}.") for name in report["missing_keys"]):
            if lora:
                raise ModelError(
                    f"{ref.name} has no masked-language head, and an adapter cannot hold a new one. "
                    "Train it without LoRA."
                )
            warn(f"{ref.name} has no masked-language head, so it gets one with random weights.")
        return model

    def predict(self, batch: Batch) -> Predictions:
        """The model's predictions at each target's own position. `hidden` is empty, as nothing reads it."""
        places = batch.at_targets([branch.places for branch in batch.branches])
        logits = encode(self, batch, lambda states: states.index_select(0, places)[None])
        logits = logits[0] if self.backend.packed else logits[batch.padded_places()]
        return Predictions(logits[:, :0], batch.labels, logits.__getitem__, logits.shape[1])
