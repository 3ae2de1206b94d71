"""From an `Algorithm` to a method: the parts that PPO, NLPO, A2C, TRPO and GRPO share."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
from transformers import PreTrainedConfig

from tunery.core.errors import SettingError
from tunery.core.types import Completion, Example, Feed, Stateful
from tunery.data.encoders.prompts import PromptEncoder
from tunery.data.readers.base import Opened
from tunery.data.store.feed import DataFeed
from tunery.loop.executor import Executor
from tunery.methods.episodes.rollouts import EVALUATED, Episodes, episode_encoder, with_episodes
from tunery.methods.learning_rates import rl_rate
from tunery.methods.method import Companion, FeedPlan, Method, Resolved, Scores, against_reference
from tunery.methods.rewards.rewards import is_model
from tunery.methods.rl.policy import KL_SAMPLE, Algorithm, Policy
from tunery.methods.rl.rollouts import RolloutFeed, completed, completion_text
from tunery.methods.rl.schedule import Schedule
from tunery.methods.supervised import sft
from tunery.models.networks.critic import CausalCritic, Seq2SeqCritic
from tunery.models.networks.network import LanguageNetwork
from tunery.models.networks.seq2seq import Seq2SeqNetwork


def rl_method(algorithm: Algorithm, *reads: str) -> Method[LanguageNetwork, Policy]:
    return Method(
        network=_critic_network if algorithm.critic else sft.network,
        encoder=_encoder,
        objective=partial(_objective, algorithm),
        scores=_scores,
        feed=Rollouts,
        resolve=partial(_resolve, algorithm),
        adapt=sft.adapt,
        configure=sft.configure,
        reads=(*sft.READS_ANSWERS, "train_on=all", "rollout", "kl", *reads),
    )


class Rollouts(FeedPlan[Policy]):
    def __init__(self, job: Resolved, data: DataFeed) -> None:
        super().__init__(job, data)
        self.steps_per_epoch = Schedule(job.recipe.rollout, job.recipe).steps_per_epoch(data)

    def largest(self, example: Example) -> Example:
        (part,), most = example.parts, self.job.recipe.max_new_tokens
        length = min(len(part.ids) + most, limit := self.job.recipe.max_length or 0)
        if self.job.recipe.has_episodes:  # nothing else bounds what tools return
            length, most = limit, most * self.job.recipe.max_turns
        return completed(
            np.resize(part.ids, length), part.context, Completion(logprobs=[0.0] * min(most, length - 1))
        )

    def start(self, objective: Policy, executor: Executor, steps: int) -> tuple[Feed, Mapping[str, Stateful]]:
        feed = RolloutFeed(self.job, objective, executor, self.data, steps)
        return feed, {"rollout": feed, **objective.state(executor.weights)}


def _encoder(job: Resolved, opened: Opened, evaluation: bool) -> PromptEncoder:
    if job.recipe.has_episodes:
        return episode_encoder(job, opened.source)
    return PromptEncoder(job.tokenizer, job.recipe, opened.source, sft.start_token(job))


def _critic_network(config: PreTrainedConfig) -> type[LanguageNetwork]:
    return Seq2SeqCritic if sft.network(config) is Seq2SeqNetwork else CausalCritic


def _resolve(algorithm: Algorithm, job: Resolved) -> Resolved:
    recipe, given = job.recipe, job.recipe.rollout
    group = given.group or algorithm.group
    if group == 1 and (algorithm.compares_groups or given.resample):
        needs = "rollout.resample" if given.resample else recipe.method
        raise SettingError(f"{needs} compares a prompt's completions: set rollout.group to 2 or more.")
    size = given.size or math.lcm(recipe.batch_size, group)
    rollout = given.changed(size=size, group=group, passes=given.passes or algorithm.passes)
    job = against_reference(with_rl_defaults(job.with_settings(rollout=rollout), algorithm.critic))
    if not job.recipe.kl.coefficient:
        job = replace(job, companions=(Companion("reference", passes=1 / KL_SAMPLE),))
    if algorithm.mask:  # it runs when a rollout is measured, and in each pass over it
        job = job.beside(Companion("mask policy", passes=1 + (rollout.passes or 1), whole=True))
    if algorithm.snapshot:  # each iteration differentiates twice
        passes = 9 * recipe.trpo.iterations * recipe.trpo.fisher_share + 6  # and the line search
        job = job.beside(Companion("old policy", passes=passes * (rollout.passes or 1)))
    Schedule(rollout, recipe)  # it refuses sizes that do not divide
    job = with_episodes(job)
    return sft.resolve(job)


def with_rl_defaults(job: Resolved, critic: bool) -> Resolved:
    kl = job.recipe.kl
    if kl.coefficient is None:
        # A policy that strays far enough finds a reward model's blind spots. A rule has fewer.
        penalized = kl.target or any(is_model(reward.path) for reward in job.recipe.rewards)
        job = job.with_settings(kl=kl.changed(coefficient=0.04 if penalized else 0.0))
    # The policy makes its own data, so the last rollouts have as much to teach as the first.
    return job.with_defaults(schedule="constant", lr=rl_rate(job, critic))


def _objective(algorithm: Algorithm, job: Resolved, network: LanguageNetwork) -> Policy:
    assert job.rewards
    job.rewards.load(network.device, network.vision.features.album if network.vision else None)
    return Policy(algorithm, job, network)


def _scores(job: Resolved) -> Scores:
    if not job.rewards:  # a recipe cannot tell what its environment has
        raise SettingError(
            "Nothing scores the episodes. Add --rewards file.py:name, or give the environment a get_reward()."
        )
    metrics = job.rewards.metrics() | {name: sft.METRICS[name] for name in ("loss", "perplexity")}
    play = Episodes(job).records if job.recipe.has_episodes else None
    metrics |= EVALUATED if play else {}
    return Scores(metrics, partial(completion_text, job), job.recipe.rollout.temperature, play=play)
