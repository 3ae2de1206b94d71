"""A model with a head that gives each sequence a few numbers: a classifier, or a reward model."""

from functools import partial

import numpy as np
import torch
from torch import nn
from transformers import AutoModelForSequenceClassification, PreTrainedConfig

from tunery.core.types import PreTrainedModel
from tunery.devices.device import Device
from tunery.models.batch import Batch
from tunery.models.networks.encoder import encode
from tunery.models.networks.network import Network


def has_head(config: PreTrainedConfig) -> bool:
    """Whether the model was saved as a classifier."""
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def head_layers(model: PreTrainedModel) -> list[str]:
    """The layers after the body's blocks. A base model may lack any of them, so an adapter holds them all."""
    layers = {"pooler": getattr(model.base_model, "pooler", None), **dict(model.named_children())}
    return [
        name
        for name, layer in layers.items()
        if layer not in (None, model.base_model) and [*layer.parameters()]
    ]


class ClassifierNetwork(Network):
    auto_class = AutoModelForSequenceClassification
    lora_task = "SEQ_CLS"
    new_head = True

    def __init__(self, model: nn.Module, device: Device) -> None:
        super().__init__(model, device)
        # `transformers` gives decoders a head named `score`, which reads the last token.
        self.causal = hasattr(self.stock, "score")

    def logits(self, batch: Batch) -> torch.Tensor:
        """[parts, labels], in float32. A decoder reads each part's last token, even a pad token."""
        if not self.causal:
            return encode(self, batch, partial(self._pool, batch)).float()
        states = self.states(batch)
        if not self.backend.packed:
            last = [row * states.shape[1] + len(ids) - 1 for row, ids in enumerate(batch.inputs)]
        else:
            last = [branch.places[-1] for branch in batch.branches]
        return self.stock.score(states.flatten(0, 1).index_select(0, batch.tensor(np.array(last)))).float()

    def _pool(self, batch: Batch, states: torch.Tensor) -> torch.Tensor:
        """[parts, 1, hidden]: each part as one token, on which the model's own pooling changes nothing."""
        if getattr(self.stock.config, "classifier_pooling", None) == "mean":
            parts = states[: batch.size].split(list(map(len, batch.inputs)))
            return torch.stack([part.mean(0, keepdim=True) for part in parts])
        first = np.array([branch.places[0] for branch in batch.branches])
        return states.index_select(0, batch.tensor(first))[:, None]

    def probe(self, batch: Batch) -> torch.Tensor:
        return (self.logits(batch) - 1).square().sum(1)
