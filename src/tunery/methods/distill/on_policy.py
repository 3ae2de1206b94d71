"""The student's own completions of bare prompts. Each step samples afresh, so a checkpoint holds none."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from tunery.core.types import Completion, Example, Feed, Ids, Prompted, Stateful, Tokens
from tunery.loop.executor import Executor
from tunery.methods.method import FeedPlan, Resolved
from tunery.models.networks.network import Network
from tunery.sampling.generator import Sample
from tunery.sampling.sampler import answer_text, sample, stop_tokens

_TRAINING, _EVALUATION = 4, 5  # keep these uses of the seed apart from the others
_SAMPLES_SHOWN = 2
_TIMES_SHOWN = 20


def _asked(prompt: Example) -> Ids:
    return prompt.parts[0].ids[: prompt.read(Prompted).prompt_length]


def _token_limit(job: Resolved, prompt: Example) -> int:
    return min(job.recipe.max_new_tokens, (job.recipe.max_length or 0) - len(_asked(prompt)))


def _with_answer(prompt: Example, ids: Ids, text: str = "") -> Example:
    """The prompt's tokens keep their weights, which `train_on: all` has set."""
    asked = _asked(prompt)
    weights = np.concatenate([prompt.parts[0].weights[: len(asked)], np.ones(len(ids), np.float32)])
    tokens = Tokens(np.concatenate([asked, ids]), weights)
    return replace(prompt, parts=(tokens,), info=Completion(answer=text, logprobs=()))


def _stops(job: Resolved, network: Network) -> set[int]:
    """An id that only pads the student's vocabulary may be missing from the teacher's, so it ends a row."""
    padding = range(len(job.tokenizer), len(network.stock.get_input_embeddings().weight))
    return {*stop_tokens(network.stock, job.tokenizer), *padding}


def _answered(
    job: Resolved, executor: Executor, examples: Mapping[int, Example], temperature: float, *key: int
) -> list[Example]:
    """Each prompt's answer is seeded by `key` and its own number, whichever process samples it."""

    def answer(numbers: Sequence[int]) -> list[Example]:
        prompts = [examples[number] for number in numbers]
        seeds = (np.random.SeedSequence([job.recipe.seed, *key, number]) for number in numbers)
        samples = sample(
            executor.network,
            list(map(_asked, prompts)),
            max_new_tokens=max(_token_limit(job, prompt) for prompt in prompts),
            stop_ids=_stops(job, executor.network),
            temperature=temperature,
            seeds=[int(seed.generate_state(1, np.uint64)[0]) for seed in seeds],
        )
        answers = []
        for prompt, found in zip(prompts, samples, strict=True):
            if len(found.ids) > (limit := _token_limit(job, prompt)):
                found = Sample(found.ids[:limit], found.logprobs[:limit], stopped=False)
            answers.append(_with_answer(prompt, found.ids, answer_text(job.tokenizer, found)))
        return answers

    bare = [number for number, example in examples.items() if isinstance(example.info, Prompted)]
    answers = dict(zip(bare, executor.spread(answer, bare), strict=True)) if bare else {}
    return [answers.get(number, example) for number, example in examples.items()]


def answered_for_scoring(job: Resolved, executor: Executor, examples: Mapping[int, Example]) -> list[Example]:
    return _answered(job, executor, examples, 1.0, _EVALUATION)


class OnPolicyFeed(FeedPlan):
    @cached_property
    def generates(self) -> bool:
        return any(isinstance(e.info, Prompted) for found in self.data.sets.values() for e in found)

    def largest(self, example: Example) -> Example:
        if not isinstance(example.info, Prompted):
            return example
        return _with_answer(example, np.resize(_asked(example), _token_limit(self.job, example)))

    def start(self, objective: object, executor: Executor, steps: int) -> tuple[Feed, Mapping[str, Stateful]]:
        self._executor, self._steps = executor, steps
        self.metrics: dict[str, float] = {}
        self.samples: list[dict[str, str]] = []
        return self if self.generates else self.data, {}

    def examples(self, step: int) -> list[Example]:
        job, given = self.job, self.data.examples(step)
        temperature = job.recipe.rollout.temperature
        examples = _answered(job, self._executor, dict(enumerate(given)), temperature, _TRAINING, step)
        own = [(_asked(old), new) for old, new in zip(given, examples, strict=True) if new is not old]
        self.metrics = {"length": float(np.mean([e.tokens - len(asked) for asked, e in own]))} if own else {}
        if (step - 1) % -(-self._steps // _TIMES_SHOWN) == 0:
            self.samples += [
                {"prompt": job.tokenizer.decode(asked), "answer": example.read(Completion).answer}
                for asked, example in own[:_SAMPLES_SHOWN]
            ]
        return examples
