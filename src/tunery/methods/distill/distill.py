"""Distillation (Hinton et al., 2015, arXiv:1503.02531; on-policy: Agarwal et al., 2024, arXiv:2306.13649).

On a row's own answer the loss is KL(teacher, student). A bare prompt is answered by the student, and the
loss is KL(student, teacher), with no gradient through the sampling. Both are exact over the vocabulary, and
are a mean over the step's tokens. There is no term for the hard labels, nor a factor for the temperature.

Try: python examples/distill.py
"""

from dataclasses import replace
from functools import partial

from transformers import PreTrainedConfig

from tunery.core.errors import SettingError
from tunery.data.encoders.lessons import LessonEncoder
from tunery.data.readers.base import Opened
from tunery.data.store.prepare import Encoder
from tunery.methods.distill.answers import Lessons, answered_for_scoring
from tunery.methods.distill.divergence import METRICS, Divergence
from tunery.methods.method import Method, Resolved, Scores, without_dropout
from tunery.methods.supervised import sft
from tunery.models.networks.causal import CausalNetwork
from tunery.models.networks.classifier import has_head
from tunery.models.networks.encoder import is_encoder
from tunery.settings.rl import Rollout


def is_decoder(config: PreTrainedConfig) -> bool:
    return not (config.is_encoder_decoder or is_encoder(config) or has_head(config))


def _network(config: PreTrainedConfig) -> type[CausalNetwork]:
    if not is_decoder(config):
        raise SettingError(
            f"teacher: only a decoder that predicts tokens can be compared with one, and this "
            f"{config.model_type} model is none. Have the teacher write its answers with `tunery predict`, "
            "and train on those."
        )
    return CausalNetwork


def _resolve(job: Resolved) -> Resolved:
    rollout = job.recipe.rollout
    if others := [key for key, value in rollout if key != "temperature" and value != getattr(Rollout(), key)]:
        raise SettingError(
            f"rollout.{others[0]}: distill answers each of a step's prompts once, and learns from that once. "
            "Leave it out; --batch-size sets how many answers make a step."
        )
    return sft.resolve(without_dropout(job))


def _encoder(job: Resolved, opened: Opened, evaluation: bool) -> Encoder:
    keep_columns = job.keeps_columns(evaluation)
    return LessonEncoder(job.tokenizer, job.recipe, opened.source, keep_columns, job.recipe.on_policy)


def _objective(job: Resolved, student: CausalNetwork) -> Divergence:
    assert job.teacher
    student.alone |= job.teacher.network.alone  # the teacher reads the passes that are cut for the student
    return Divergence(job.teacher, job.recipe.rollout.temperature)


def _scores(job: Resolved) -> Scores:
    return replace(sft.scores(METRICS, job), answered=partial(answered_for_scoring, job))


METHOD = Method(
    network=_network,
    encoder=_encoder,
    objective=_objective,
    scores=_scores,
    feed=Lessons,
    resolve=_resolve,
    adapt=sft.adapt,
    configure=sft.configure,
    reads=(*sft.READS_ANSWERS, "train_on", "rollout", "teacher_revision", "on_policy"),
)
