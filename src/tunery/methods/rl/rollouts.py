"""The rollout feed: sample completions, reward them, let the method assign credit, and deal them out."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from tunery.core.console import warn
from tunery.core.types import Completion, Example, Ids, Numbers, Prompted, Tokens
from tunery.data.images.showing import readable
from tunery.data.store.feed import DataFeed
from tunery.loop.executor import Executor
from tunery.methods.episodes.rollouts import Episodes, episode_metrics, shown
from tunery.methods.method import Resolved
from tunery.methods.rewards.rewards import of_one_answer
from tunery.methods.rl.advantages import all_equal
from tunery.methods.rl.policy import Policy
from tunery.sampling.generator import Sample
from tunery.sampling.sampler import answer_text, sample, stop_tokens

_SAMPLE = 2  # keeps this use of the seed apart from the data's
_SAMPLES_SHOWN = 2
_TIMES_SHOWN = 20
_FLAT_ROLLOUTS = 5
"""How many rollouts in a row may teach nothing before the user is told."""


class RolloutFeed:
    """Every process holds the whole rollout, so its statistics do not depend on how many there are."""

    def __init__(self, job: Resolved, policy: Policy, executor: Executor, data: DataFeed, steps: int) -> None:
        assert job.rewards
        self._job, self._policy, self._executor, self._data = job, policy, executor, data
        self._schedule, self._rewards = policy.schedule, job.rewards
        self._rollouts = -(-steps // self._schedule.steps)
        self.steps_per_epoch = self._schedule.steps_per_epoch(data)
        self.metrics: dict[str, float] = {}
        self.samples: list[dict[str, Any]] = []
        self._episodes = Episodes(job) if job.recipe.has_episodes else None
        self._number, self._flat = -1, 0
        self._completions: list[Example] = []

    def examples(self, step: int) -> list[Example]:
        if (number := (step - 1) // self._schedule.steps) != self._number:
            self._roll(number)
        return [self._completions[index] for index in self._schedule.dealt(step)]

    def _roll(self, number: int) -> None:
        policy, group = self._policy, self._schedule.group
        if policy.mask:
            policy.mask.begin_rollout(self._executor, number)
        prompts = [prompt for prompt in self._schedule.asked(self._data, number) for _ in range(group)]
        completions, records, rewards = self._draw(prompts, range(len(prompts)), number, 0)
        metrics = self._describe(completions, rewards)  # before resampling, which would skew them
        metrics |= episode_metrics(records) if self._episodes else {}
        for attempt in range(1, policy.settings.rollout.resample + 1):
            again = np.flatnonzero(all_equal(rewards[:, 0].reshape(-1, group)).repeat(group)).tolist()
            if again:
                drawn, _, rewards[again] = self._draw(prompts, again, number, attempt)
                for place, completion in zip(again, drawn, strict=True):
                    completions[place] = completion
        credited, found = policy.learn_from(self._executor, completions, rewards[:, 0])

        # Nothing has changed up to here, so a failed reward leaves a state that resumes.
        self._number, self._completions, self.metrics = number, credited, metrics | found
        self._watch(rewards[:, 0])
        if number % -(-self._rollouts // _TIMES_SHOWN) == 0:
            self.samples += [
                shown(
                    {"prompt": readable(self._job.tokenizer, cast(Ids, prompts[place].prompt))}
                    | records[place]
                )
                for place in range(0, len(prompts), group)[:_SAMPLES_SHOWN]
            ]

    def _draw(
        self, prompts: list[Example], places: Sequence[int], number: int, attempt: int
    ) -> tuple[list[Example], list[dict[str, Any]], Numbers]:
        """A completion for each of these places, what rewards see of it, and its rewards."""

        def complete(share: Sequence[int]) -> list[tuple[Example, dict[str, Any]]]:
            keys = ([self._job.recipe.seed, _SAMPLE, number, attempt, place] for place in share)
            seeds = [int(np.random.SeedSequence(key).generate_state(1, np.uint64)[0]) for key in keys]
            asked, mask = [prompts[place] for place in share], self._policy.mask
            if self._episodes:
                return self._episodes.play(self._executor.network, asked, seeds, mask.guide if mask else None)
            return self._complete(asked, seeds)

        drawn = self._executor.spread(complete, places)
        records = [
            prompts[place].info.as_json() | {"source": prompts[place].source} | record
            for place, (_, record) in zip(places, drawn, strict=True)
        ]
        return [completion for completion, _ in drawn], records, self._rewards(records, self._executor)

    def _complete(
        self, prompts: Sequence[Example], seeds: Sequence[int]
    ) -> list[tuple[Example, dict[str, Any]]]:
        """The sampled ids are kept as they are: their text is only for the rewards."""
        job, network, mask = self._job, self._executor.network, self._policy.mask
        assert job.recipe.max_length
        lengths = [prompt.read(Prompted).prompt_length for prompt in prompts]
        asked = [cast(Ids, prompt.prompt) for prompt in prompts]
        samples = sample(
            network,
            asked,
            max_new_tokens=min(job.recipe.max_new_tokens, job.recipe.max_length - min(lengths)),
            stop_ids=stop_tokens(network.stock, job.tokenizer),
            temperature=self._policy.temperature,
            seeds=seeds,
            guide=mask.guide if mask else None,
        )
        completions = []
        for prompt, ids, found, length in zip(prompts, asked, samples, lengths, strict=True):
            if len(found.ids) > (room := job.recipe.max_length - length):
                found = Sample(found.ids[:room], found.logprobs[:room], stopped=False)
            (part,) = prompt.parts
            info = Completion(answer=completion_text(job, ids, found), logprobs=found.logprobs.tolist())
            whole = completed(np.concatenate([part.ids[:length], found.ids]), part.context, info)
            completions.append((whole, of_one_answer(prompt, info.answer, found.ids.tolist())))
        return completions

    def _describe(self, completions: list[Example], rewards: Numbers) -> dict[str, float]:
        known = (column[~np.isnan(column)] for column in rewards.T)
        metrics = {
            key: values.mean() if len(values) else np.nan
            for key, values in zip(self._rewards.keys, known, strict=True)
        }
        # The mean surprise at the sampled tokens estimates the entropy, with no pass over the vocabulary.
        metrics["entropy"] = -np.concatenate(
            [found.read(Completion).logprobs for found in completions]
        ).mean()
        metrics["length"] = np.mean([found.weight for found in completions])
        if missing := np.isnan(rewards[:, 0]).sum():
            metrics["missing_rewards"] = missing
        if self._schedule.group > 1:
            metrics["equal_groups"] = all_equal(rewards[:, 0].reshape(-1, self._schedule.group)).mean()
        return {key: float(value) for key, value in metrics.items()}

    def _watch(self, rewards: Numbers) -> None:
        by_group = self._policy.algorithm.compares_groups
        compared = self._schedule.group if by_group else len(rewards)
        self._flat = self._flat + 1 if all_equal(rewards.reshape(-1, compared)).all() else 0
        if self._flat == min(_FLAT_ROLLOUTS, self._rollouts):
            what = "each group's rewards" if by_group else "the rewards"
            warn(
                f"In the last {self._flat} rollouts {what} were all equal or missing, which teaches nothing. "
                "Use a reward with partial credit, or raise --rollout.group, --rollout.resample or "
                "--rollout.temperature."
            )

    def state_dict(self) -> dict[str, Any]:
        return {
            "number": self._number,
            "flat": self._flat,
            "metrics": self.metrics,
            "samples": list(self.samples),  # some, if the step that drew them was abandoned
            "completions": list(map(_saved, self._completions)),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.samples = state.get("samples", [])
        self._number, self._flat, self.metrics = state["number"], state["flat"], state["metrics"]
        self._completions = list(map(_restored, state["completions"]))


def _saved(example: Example) -> dict[str, Any]:
    first, *others = example.parts
    saved = {"ids": first.ids.tolist(), "context": None if first.context is None else first.context.tolist()}
    if others or not first.weights[np.argmax(first.weights) :].all():  # an episode of several turns
        saved = {"branches": [[part.ids.tolist(), part.weights.tolist()] for part in example.parts]}
    return saved | {"info": example.info.as_json()}


def _restored(saved: dict[str, Any]) -> Example:
    info = Completion(**saved["info"])
    if "branches" not in saved:
        return completed(saved["ids"], saved["context"], info)
    parts = (Tokens(np.array(ids, np.int32), np.array(w, np.float32)) for ids, w in saved["branches"])
    return Example(tuple(parts), info)


def completed(ids: ArrayLike, context: ArrayLike | None, info: Completion) -> Example:
    """A prompt and its completion as an example. The tokens that have `logprobs` are the sampled ones."""
    ids = np.asarray(ids, np.int32)
    weights = np.arange(len(ids)) >= len(ids) - len(info.logprobs)
    context = None if context is None else np.asarray(context, np.int32)
    return Example((Tokens(ids, weights.astype(np.float32), context),), info)


def completion_text(job: Resolved, prompt: Ids, found: Sample) -> str:
    """What rewards see."""
    return answer_text(job.tokenizer, found, prompt[:0] if job.config.is_encoder_decoder else prompt)
