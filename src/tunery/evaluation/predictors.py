"""What each kind of model predicts for a row: an answer, labels with their probabilities, or a score."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tunery.core.console import warn
from tunery.core.types import Example, Ids, Prompted
from tunery.data.schema.predicted import NOTE, PREDICTION
from tunery.evaluation.answering import answer, outcomes
from tunery.loop.executor import Executor
from tunery.methods.classify.head import head_task, prediction
from tunery.methods.episodes.rollouts import Episodes
from tunery.methods.method import Resolved, Scores
from tunery.models.batch import Batch
from tunery.models.networks.classifier import ClassifierNetwork
from tunery.sampling.generator import Sample
from tunery.sampling.sampler import answer_text

_TOP_K = 3

Added = dict[str, Any]
"""The columns that one row gains."""


@dataclass(frozen=True)
class Predictor:
    columns: tuple[str, ...]
    """Those that it may add."""
    predict: Callable[[Executor, Mapping[int, Example]], Sequence[Added]]
    """For examples that are keyed by their index in the store, which seeds any sampling."""


class _Unfinished(str):
    """An answer that the model did not end."""


def choose_predictor(job: Resolved, temperature: float, top_k: int | None) -> Predictor:
    if not issubclass(job.network, ClassifierNetwork):
        found = (_playing if job.recipe.has_episodes else _answering)(job, temperature)
    else:
        found = _REWARDING if job.recipe.method == "reward" else _classifying(job, top_k)
        if temperature:
            warn("temperature does nothing, as the model does not generate text.")
    if top_k and "top_k" not in found.columns:
        warn("top_k does nothing, as the model does not choose among labels.")
    return found


def _answering(job: Resolved, temperature: float) -> Predictor:
    def predict(executor: Executor, examples: Mapping[int, Example]) -> list[Added]:
        prompts = {index: ids for index, example in examples.items() if (ids := example.prompt) is not None}
        continued = {prompts[i].tobytes() for i, one in examples.items() if one.read(Prompted).continued}

        def text(prompt: Ids, found: Sample) -> str:
            said = answer_text(job.tokenizer, found, prompt if prompt.tobytes() in continued else None)
            return said if found.stopped else _Unfinished(said)

        most = job.recipe.max_new_tokens
        answers = answer(job, Scores({}, text, temperature), executor, prompts, most)
        note = {NOTE: f"the completion is truncated at max_new_tokens ({most}) or the model's last position"}
        return [
            {PREDICTION: said} | (note if isinstance(said, _Unfinished) else {}) for said in answers.values()
        ]

    return Predictor((PREDICTION, NOTE), predict)


def _playing(job: Resolved, temperature: float) -> Predictor:
    episodes = Episodes(job.with_settings(rollout=job.recipe.rollout.changed(temperature=temperature)))
    note = {NOTE: "the episode is truncated at max_turns, max_new_tokens or max_length"}

    def predict(executor: Executor, examples: Mapping[int, Example]) -> list[Added]:
        played = outcomes(job, Scores({}, play=episodes.records), executor, dict(examples), 0)
        return [
            {PREDICTION: record["answer"], "episode": record["messages"]}
            | (note if record["episode"]["unfinished"] else {})
            for record in played.values()
        ]

    return Predictor((PREDICTION, NOTE, "episode"), predict)


def _classifying(job: Resolved, top_k: int | None) -> Predictor:
    task = head_task(job.config)

    def described(logits: torch.Tensor) -> Added:
        if task.kind == "regression":
            return prediction(task, logits)
        chances = logits.softmax(0) if task.kind == "single_label" else logits.sigmoid()
        probabilities = dict(zip(task.labels, chances.tolist(), strict=True))
        likeliest = logits.argsort(descending=True, stable=True)[: top_k or _TOP_K].tolist()
        top = [{"label": task.labels[place], "probability": chances[place].item()} for place in likeliest]
        return prediction(task, logits) | {"top_k": top, "probabilities": probabilities}

    def of_batch(network: ClassifierNetwork, batch: Batch) -> list[Added]:
        return list(map(described, network.logits(batch).cpu()))

    more = () if task.kind == "regression" else ("probability", "top_k", "probabilities")
    return Predictor(
        (PREDICTION, NOTE, *more), lambda executor, found: executor.map(of_batch, [*found.values()])
    )


def _rewards(network: ClassifierNetwork, batch: Batch) -> list[Added]:
    return [
        {PREDICTION: dict(zip(("chosen", "rejected"), scores, strict=True)) if scores[1:] else scores[0]}
        for scores in network.logits(batch).view(len(batch.examples), -1).tolist()
    ]


_REWARDING = Predictor((PREDICTION, NOTE), lambda executor, found: executor.map(_rewards, [*found.values()]))
