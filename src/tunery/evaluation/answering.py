"""From examples to their distinct prompts, and from prompts to the model's answers as text."""

import hashlib
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, cast

import numpy as np

from tunery.core.types import Example, Ids, Prompted
from tunery.loop.executor import Executor
from tunery.methods.method import Resolved, Scores
from tunery.methods.rewards.rewards import of_one_answer
from tunery.sampling.sampler import sample, stop_tokens


def inputs_of(examples: Sequence[Example]) -> Iterator[list[int]]:
    """The indices of the examples, with those that have the same prompt together, in order of appearance."""

    def key(index: int) -> bytes:
        prompt, info = examples[index].prompt, examples[index].info
        # An environment can make different episodes of one prompt, from the rows' other columns.
        alone = isinstance(info, Prompted) and info.opening
        text = f"row {index}" if prompt is None or alone else str(prompt.tolist())
        return hashlib.blake2b(text.encode(), digest_size=8).digest()

    keys = np.fromiter(map(key, range(len(examples))), "S8", len(examples))
    _, firsts, places = np.unique(keys, return_index=True, return_inverse=True)
    order = np.argsort(firsts[places], kind="stable")
    for start, end in pairwise(np.flatnonzero(np.diff(places[order], prepend=-1, append=-1))):
        yield order[start:end].tolist()


def answer(
    job: Resolved, scores: Scores, executor: Executor, prompts: dict[int, Ids], max_new_tokens: int
) -> dict[int, str]:
    """The answers to prompts that are keyed by their example's index, which seeds any sampling."""
    return {
        index: text for index, (text, _) in _sampled(job, scores, executor, prompts, max_new_tokens).items()
    }


def outcomes(
    job: Resolved, scores: Scores, executor: Executor, examples: dict[int, Example], max_new_tokens: int
) -> dict[int, dict[str, Any]]:
    """As `answer`, with all that rewards may ask for, and with whole episodes where the job has them."""
    if scores.play:
        played = scores.play(executor, list(examples.values()), [_seed(job, index) for index in examples])
        return dict(zip(examples, played, strict=True))
    prompts = {index: cast(Ids, example.prompt) for index, example in examples.items()}
    return {
        index: of_one_answer(examples[index], text, ids.tolist()) if job.rewards else {"answer": text}
        for index, (text, ids) in _sampled(job, scores, executor, prompts, max_new_tokens).items()
    }


def _seed(job: Resolved, index: int) -> int:
    return job.recipe.seed << 32 | index


def _sampled(
    job: Resolved, scores: Scores, executor: Executor, prompts: dict[int, Ids], max_new_tokens: int
) -> dict[int, tuple[str, Ids]]:
    network = executor.network

    def generate(indices: Sequence[int]) -> list[tuple[str, Ids]]:
        asked = [prompts[index] for index in indices]
        samples = sample(
            network,
            asked,
            max_new_tokens=max_new_tokens,
            stop_ids=stop_tokens(network.stock, job.tokenizer),
            temperature=scores.temperature,
            seeds=[_seed(job, index) for index in indices],
        )
        assert scores.answer_text
        return [
            (scores.answer_text(ids, found), found.ids) for ids, found in zip(asked, samples, strict=True)
        ]

    return dict(zip(prompts, executor.spread(generate, list(prompts)), strict=True)) if prompts else {}
