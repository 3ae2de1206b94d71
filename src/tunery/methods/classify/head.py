"""A classification head: what the config says of it, its loss as in `transformers`, and its predictions."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from transformers import PreTrainedConfig

from tunery.core.types import Example, Labelled, PreTrainedModel
from tunery.data.schema.labels import Task
from tunery.loop.objective import Loss
from tunery.methods.method import Resolved
from tunery.models.batch import Batch
from tunery.models.networks.classifier import ClassifierNetwork, head_layers
from tunery.models.networks.encoder import is_encoder
from tunery.settings.model import TaskName

_PROBLEM_TYPES: dict[TaskName, str] = {
    "single_label": "single_label_classification",
    "multi_label": "multi_label_classification",
    "regression": "regression",
}


def head_task(config: PreTrainedConfig) -> Task:
    labels = tuple(str(config.id2label[place]) for place in range(config.num_labels))
    usual: TaskName = "single_label" if len(labels) > 1 else "regression"
    multi = config.problem_type == _PROBLEM_TYPES["multi_label"]
    return Task("multi_label" if multi else usual, labels)


def with_head(job: Resolved, task: Task) -> Resolved:
    """The model gets a head for `task`, which an adapter leaves trainable."""
    config, lora = copy.deepcopy(job.config), job.recipe.lora
    config.id2label = dict(enumerate(task.labels))
    config.label2id = {name: place for place, name in enumerate(task.labels)}
    config.problem_type = _PROBLEM_TYPES[task.kind]
    if not is_encoder(config):  # `transformers` finds each text's end by it
        config.get_text_config().pad_token_id = job.tokenizer.pad_token_id
    if lora:
        layers = dict.fromkeys(
            [*lora.train, *head_layers(job.network.outline(config, job.recipe.trust_remote_code))]
        )
        lora = lora.changed(train=list(layers))
    return replace(job.with_settings(lora=lora), config=config)


class LabelLoss:
    def __init__(self, task: Task) -> None:
        self.task = task

    def count(self, example: Example) -> float:
        return float(example.read(Labelled).label is not None)

    def __call__(self, network: ClassifierNetwork, batch: Batch) -> Loss:
        return Loss(self.losses(network.logits(batch), batch))

    def losses(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        """[examples]. One without a label has a loss that means nothing."""
        rows = np.zeros(logits.shape, np.float32)
        for row, example in zip(rows, batch.examples, strict=True):
            if (label := example.read(Labelled).label) is not None:
                row[:] = self.task.target(label)
        targets = batch.tensor(rows)
        if self.task.kind == "single_label":
            return functional.cross_entropy(logits, targets, reduction="none")
        if self.task.kind == "multi_label":
            return functional.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(1)
        return (logits - targets).square().mean(1)

    def records(self, network: ClassifierNetwork, batch: Batch) -> list[dict[str, Any]]:
        logits = network.logits(batch)
        losses = self.losses(logits, batch).tolist()
        return [
            prediction(self.task, row) | ({"loss": loss, "count": 1} if self.count(example) else {})
            for row, loss, example in zip(logits.cpu(), losses, batch.examples, strict=True)
        ]


def prediction(task: Task, logits: torch.Tensor) -> dict[str, Any]:
    if task.kind == "regression":
        return {"prediction": logits.item()}
    if task.kind == "single_label":
        return {
            "prediction": task.labels[int(logits.argmax())],
            "probability": logits.softmax(0).max().item(),
        }
    chosen = (logits > 0).nonzero()[:, 0]
    names = [task.labels[place] for place in chosen.tolist()]
    return {"prediction": names, "probability": logits[chosen].sigmoid().tolist()}


def name_outputs(job: Resolved, model: PreTrainedModel) -> None:
    """A live model has a config of its own, which is the one that is saved."""
    for key in ("id2label", "label2id", "problem_type"):
        setattr(model.config, key, getattr(job.config, key))
    if not is_encoder(job.config):
        model.config.get_text_config().pad_token_id = job.config.get_text_config().pad_token_id
