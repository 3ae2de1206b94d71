"""Encoder-decoders, such as T5 and BART: the encoder reads each part's `context`, the decoder its `ids`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from transformers import AutoModelForSeq2SeqLM, PreTrainedConfig

from tunery.core.errors import ModelError
from tunery.core.types import Example, Ids
from tunery.models.batch import Batch
from tunery.models.networks.headed import HeadedNetwork
from tunery.models.networks.predictions import Predictions


def decoder_start(config: PreTrainedConfig) -> int:
    """The token that the decoder's ids open with."""
    for owner, key in (
        (config, "decoder_start_token_id"),
        (getattr(config, "decoder", config), "bos_token_id"),
    ):
        if (token := getattr(owner, key, None)) is not None:
            return token
    raise ModelError("The model's config.json has no decoder_start_token_id. Add it there.")


class Seq2SeqNetwork(HeadedNetwork):
    auto_class = AutoModelForSeq2SeqLM
    lora_task = "SEQ_2_SEQ_LM"
    fast = False

    def lay_out(self, examples: Sequence[Example]) -> Batch:
        batch = Batch(examples, self.device.put, trim=True)
        batch.size += sum(map(len, _contexts(batch)))  # memory is planned by the tokens of both sides
        return batch

    def run_padded(self, batch: Batch) -> Any:
        def padded(sequences: Sequence[Ids], prefix: str) -> dict[str, Any]:
            return {
                f"{prefix}input_ids": batch.padded(sequences),
                f"{prefix}attention_mask": batch.padded([np.ones_like(ids) for ids in sequences]),
            }

        inputs = padded(_contexts(batch), "") | padded(batch.inputs, "decoder_")
        return self.stock(**inputs, use_cache=False, output_hidden_states=True)

    def predict(self, batch: Batch) -> Predictions:
        predictions, output = self.predict_padded(batch)
        # A critic reads the decoder's own states, which T5 scales on their way to the head.
        return replace(predictions, hidden=output.decoder_hidden_states[-1][batch.padded_places(shift=1)])


def _contexts(batch: Batch) -> list[Ids]:
    """The synthetic sequences that probe a network have no context, and stand in for their own."""
    return [part.ids if part.context is None else part.context for part in batch.parts]
