"""A job's episodes, as examples to train on and as records for rewards, metrics and the report."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tunery.core.errors import DataError, SettingError, TrainingError
from tunery.core.metric import Metric, Record
from tunery.core.types import Completion, Example, Prompted
from tunery.data.chat.template import Chat
from tunery.data.encoders.episodes import EpisodeEncoder
from tunery.loop.executor import Executor
from tunery.methods.episodes.episode import Episode, transcript
from tunery.methods.episodes.player import Player
from tunery.methods.episodes.toolbox import Toolbox
from tunery.methods.episodes.toolkit import Toolkit
from tunery.methods.method import Resolved
from tunery.methods.rewards.rewards import OWN_REWARD
from tunery.metrics.answers import share
from tunery.models.networks.classifier import ClassifierNetwork
from tunery.models.networks.network import Network
from tunery.sampling.generator import Guide, Rules
from tunery.sampling.sampler import stop_tokens
from tunery.settings.data import Source
from tunery.settings.rl import Reward

_KINDS = ("malformed", "unknown", "exception", "timeout")


def refuse_unless_playable(job: Resolved) -> None:
    if job.recipe.has_episodes and (
        job.config.is_encoder_decoder or issubclass(job.network, ClassifierNetwork)
    ):
        raise SettingError(
            "tools and environment need a causal LM, not an encoder-decoder or a classifier. "
            "Leave them out, or choose another model."
        )


def with_episodes(job: Resolved) -> Resolved:
    """The environment's own reward joins the others, and what cannot work is refused."""
    recipe = job.recipe
    toolkit, listed = Toolkit(recipe), any(reward.path == OWN_REWARD for reward in recipe.rewards)
    refuse_unless_playable(job)
    if toolkit.kind and toolkit.has(OWN_REWARD):
        own = [] if listed else [Reward(path=OWN_REWARD, name=toolkit.kind.__name__)]
        return job.with_settings(rewards=[*recipe.rewards, *own])
    if listed:
        raise SettingError(f"rewards: {OWN_REWARD} needs an `environment` that has that method.")
    return job


def episode_encoder(job: Resolved, source: Source) -> EpisodeEncoder:
    toolkit = Toolkit(job.recipe)
    return EpisodeEncoder(job.tokenizer, job.recipe, source, toolkit.schemas, toolkit.has("reset"))


class Episodes:
    def __init__(self, job: Resolved) -> None:
        self._job, recipe = job, job.recipe
        chat = Chat(job.tokenizer, recipe.template_args, recipe.date)
        assert recipe.max_length
        self._player = Player(chat, recipe, recipe.max_new_tokens, recipe.max_length)

    def play(
        self, network: Network, prompts: Sequence[Example], seeds: Sequence[int], guide: Guide | None = None
    ) -> list[tuple[Example, dict[str, Any]]]:
        episodes = list(map(self._episode, prompts, seeds))
        scripts = {e: e.play(prompt.info.columns or {}) for e, prompt in zip(episodes, prompts, strict=True)}
        stop_ids = frozenset(stop_tokens(network.stock, self._job.tokenizer))
        try:
            self._player.run(network, Rules(stop_ids, self._job.recipe.rollout.temperature, guide), scripts)
        except DataError as error:  # the run is saved on this kind
            raise TrainingError(str(error)) from error
        records = list(map(_record, episodes))
        if rewards := self._job.rewards:
            seen = [
                p.info.as_json() | {"source": p.source} | r for p, r in zip(prompts, records, strict=True)
            ]
            gains = rewards.read_environments(seen, [episode.toolbox.environment for episode in episodes])
            records = [{**record, **gain} for record, gain in zip(records, gains, strict=True)]
        return list(zip(map(_example, episodes), records, strict=True))

    def records(
        self, executor: Executor, prompts: Sequence[Example], seeds: Sequence[int]
    ) -> list[dict[str, Any]]:
        """For evaluation."""

        def play(own: Sequence[int]) -> list[dict[str, Any]]:
            played = self.play(executor.network, [prompts[n] for n in own], [seeds[n] for n in own])
            return [record for _, record in played]

        return executor.spread(play, range(len(prompts)))

    def _episode(self, prompt: Example, seed: int) -> Episode:
        info = prompt.read(Prompted)
        where = f"line {info.line}" + f" of {prompt.source}" * bool(prompt.source)
        if info.opening is None:
            raise SettingError(
                "This run's rows were tokenized without tools or an environment. Start a new run from it "
                "with --model, or evaluate it on rows that you give with --data."
            )
        return self._player.episode(info.opening, Toolbox(self._player.toolkit, where), seed)


def _example(episode: Episode) -> Example:
    logprobs = np.concatenate([found.logprobs for found in episode.samples]).tolist()
    return Example(tuple(episode.context.branches), Completion(answer=episode.text, logprobs=logprobs))


def _record(episode: Episode) -> dict[str, Any]:
    return {
        "prompt": episode.prompt,
        "answer": episode.text,
        "messages": episode.added,
        "completion_ids": np.concatenate([found.ids for found in episode.samples]).tolist(),
        "episode": {"turns": len(episode.samples), **episode.counts},
        OWN_REWARD: episode.reward,
    }


def episode_metrics(records: Sequence[Record]) -> dict[str, float]:
    """Means over the episodes."""
    names = ("turns", "unfinished", "tool_calls", "tool_errors", *(f"tool_errors/{kind}" for kind in _KINDS))
    return {name: float(np.mean([record["episode"].get(name, 0) for record in records])) for name in names}


def _mean_of(name: str) -> Metric:
    return Metric(lambda records: [(r["episode"].get(name, 0), 1) for r in records], share, generates=True)


EVALUATED = {name: _mean_of(name) for name in ("turns", "tool_errors")}


def shown(record: Record) -> dict[str, Any]:
    """A record as a logged sample. An episode's answer is all of it."""
    sample = {key: record.get(key) for key in ("prompt", "answer")}
    if "episode" in record:
        sample |= {"answer": transcript(record["messages"]), "turns": record["episode"]["turns"]}
    return sample
