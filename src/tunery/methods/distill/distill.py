"""Distillation (Hinton et al., 2015, arXiv:1503.02531; on-policy: Agarwal et al., 2024, arXiv:2306.13649).

On a row's own completion the loss is KL(teacher, student). The student completes a bare prompt, and there the
loss is KL(student, teacher), with no gradient through the sampling. Both are exact over the vocabulary, and
are a mean over the step's tokens. There is no term for the hard labels, nor a factor for the temperature.

Try: python examples/distill.py
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from transformers import PreTrainedConfig

from tunery.core.errors import SettingError
from tunery.core.metric import ratio
from tunery.core.types import Completion, Example
from tunery.data.encoders.lessons import LessonEncoder
from tunery.data.readers.base import Opened
from tunery.data.store.prepare import Encoder
from tunery.loop.objective import Loss, Mean
from tunery.methods.distill.on_policy import OnPolicyFeed, answered_for_scoring
from tunery.methods.method import Method, Resolved, Scores, without_dropout
from tunery.methods.supervised import sft
from tunery.models.batch import Batch
from tunery.models.networks.causal import CausalNetwork
from tunery.models.networks.classifier import has_head
from tunery.models.networks.encoder import is_encoder
from tunery.models.networks.teacher import Teacher
from tunery.settings.rl import Rollout

_METRICS = {name: ratio(name, "count") for name in ("loss", "forward_kl", "reverse_kl", "agreement")}


def _is_sampled(example: Example) -> bool:
    return isinstance(example.info, Completion)


class Divergence:
    def __init__(self, teacher: Teacher, temperature: float) -> None:
        self.teacher, self._temperature = teacher, temperature

    def count(self, example: Example) -> float:
        return example.weight

    def __call__(self, network: CausalNetwork, batch: Batch) -> Loss:
        sampled = [np.full(len(part.ids), _is_sampled(e)) for e in batch.examples for part in e.parts]
        reverse = batch.at_targets(sampled)
        losses = self.teacher.divergence(network, batch, reverse, self._temperature) * batch.weights
        means = {
            name: Mean((losses * own).sum(), (batch.weights * own).sum())
            for name, own in {"forward_kl": ~reverse, "reverse_kl": reverse}.items()
        }
        return Loss(batch.sum_by_example(losses), means)

    def records(self, network: CausalNetwork, batch: Batch) -> list[dict[str, Any]]:
        """At temperature 1 whatever the run's, so that any two students can be compared."""
        judged = self.teacher.closeness(network, batch) * batch.weights[:, None]
        columns = (batch.sum_by_example(column).tolist() for column in judged.T)
        return [
            {"loss": reverse if _is_sampled(example) else forward, "count": example.weight}
            | {"forward_kl": forward, "reverse_kl": reverse, "agreement": same}
            for example, forward, reverse, same in zip(batch.examples, *columns, strict=True)
        ]


def is_decoder(config: PreTrainedConfig) -> bool:
    return not (config.is_encoder_decoder or is_encoder(config) or has_head(config))


def _network(config: PreTrainedConfig) -> type[CausalNetwork]:
    if not is_decoder(config):
        raise SettingError(
            f"teacher: distillation needs a causal LM as the student, and this {config.model_type} model is "
            "not one. Generate the teacher's completions with `tunery predict`, and train on those."
        )
    return CausalNetwork


def _resolve(job: Resolved) -> Resolved:
    rollout = job.recipe.rollout
    if others := [key for key, value in rollout if key != "temperature" and value != getattr(Rollout(), key)]:
        raise SettingError(
            f"rollout.{others[0]}: distill samples one completion for each prompt, and trains on it once. "
            "Leave it out; --batch-size sets how many completions make a step."
        )
    return sft.resolve(without_dropout(job))


def _encoder(job: Resolved, opened: Opened, evaluation: bool) -> Encoder:
    keep_columns = job.keeps_columns(evaluation)
    return LessonEncoder(job.tokenizer, job.recipe, opened.source, keep_columns, job.recipe.on_policy)


def _objective(job: Resolved, student: CausalNetwork) -> Divergence:
    assert job.teacher
    student.alone |= job.teacher.network.alone  # the teacher gets the student's micro-batches
    return Divergence(job.teacher, job.recipe.rollout.temperature)


def _scores(job: Resolved) -> Scores:
    return replace(sft.scores(_METRICS, job), answered=partial(answered_for_scoring, job))


METHOD = Method(
    network=_network,
    encoder=_encoder,
    objective=_objective,
    scores=_scores,
    feed=OnPolicyFeed,
    resolve=_resolve,
    adapt=sft.adapt,
    configure=sft.configure,
    reads=(*sft.READS_ANSWERS, "train_on", "rollout", "teacher_revision", "on_policy"),
)
