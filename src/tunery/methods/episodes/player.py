"""Runs episodes side by side: while some wait for their tools, the sampler answers the others."""

import json
import time
from collections.abc import Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

import numpy as np

from tunery.core.console import warn
from tunery.core.types import Ids
from tunery.core.users_code import calling
from tunery.data.chat.replies import Replies
from tunery.data.chat.template import Chat
from tunery.methods.episodes.episode import Episode, Script
from tunery.methods.episodes.toolbox import Toolbox
from tunery.methods.episodes.toolkit import Toolkit
from tunery.models.networks.network import Network
from tunery.sampling.generator import Request, Rules
from tunery.sampling.sampler import answer_requests, in_turns
from tunery.settings.rl import EpisodeSettings

_GRACE = 0.1
"""The seconds that a wave waits for tools. Quick ones then all join it, so a run rounds alike every time."""


class Player:
    """Made before any weights load, so that a template that cannot play is refused early."""

    def __init__(self, chat: Chat, settings: EpisodeSettings, max_new_tokens: int, limit: int) -> None:
        self.toolkit, self._chat, self._max_turns = Toolkit(settings), chat, settings.max_turns
        self._max_new_tokens, self._limit = max_new_tokens, limit
        self._replies = {"{}": Replies(chat, bool(self.toolkit.schemas))}
        self._warned: set[str] = set()

    def episode(self, opening: Mapping[str, Any], toolbox: Toolbox, seed: int) -> Episode:
        args = opening.get("args") or {}
        if (key := json.dumps(args)) not in self._replies:
            self._replies[key] = Replies(self._chat, bool(self.toolkit.schemas), args)
        return Episode(
            self._chat,
            self._replies[key],
            opening,
            toolbox,
            seed=seed,
            max_turns=self._max_turns,
            limit=self._limit,
        )

    def run(self, network: Network, rules: Rules, scripts: Mapping[Episode, Script]) -> None:
        episodes, most = list(scripts), network.device.micro_batch_tokens // 16
        with in_turns(network, rules) as rules:
            table = _Table(list(scripts.values()))
            try:
                while table.wait():
                    for memory in rules.memories.values():
                        memory.pasts = {n: past for n, past in memory.pasts.items() if n not in table.ended}
                    # The earliest go first, so that few are under way, and their keys stay in the memory.
                    requests = [
                        self._request(n, episodes[n], table.asking.pop(n))
                        for n in sorted(table.asking)[:most]
                    ]
                    answer_requests(
                        network, rules, requests, lambda r, found: table.advance(r.episode, found)
                    )
            finally:
                for future in table.waiting:
                    future.cancel()
        for episode in episodes:
            for kind in episode.troubles.keys() - self._warned:
                self._warned.add(kind)
                warn(episode.troubles[kind])

    def _request(self, number: int, episode: Episode, prompt: Ids) -> Request:
        key = [episode.seed, len(episode.samples)]
        seed = int(np.random.SeedSequence(key).generate_state(1, np.uint64)[0])
        return Request(prompt, min(self._max_new_tokens, self._limit - len(prompt)), seed, episode=number)


class _Table:
    """What each script waits for."""

    def __init__(self, scripts: list[Script]) -> None:
        self._scripts = scripts
        self.asking: dict[int, Ids] = {}
        self.waiting: dict[Future[Any], int] = {}
        self.ended: set[int] = set()
        self._grace_until: dict[Future[Any], float] = {}
        for number in range(len(scripts)):
            self.advance(number, None)

    def advance(self, number: int, value: object) -> None:
        try:
            wanted = self._scripts[number].send(value)
        except StopIteration:
            self.ended.add(number)
            return
        if isinstance(wanted, Future):
            self.waiting[wanted], self._grace_until[wanted] = number, time.monotonic() + _GRACE
        else:
            self.asking[number] = wanted

    def wait(self) -> bool:
        """Until a wave can start. False once all have ended."""
        while self.waiting:
            patience = max(0.0, max(self._grace_until.values()) - time.monotonic()) if self.asking else None
            with calling("a tool or the environment"):
                done = wait(self.waiting, patience, FIRST_COMPLETED).done
            for future in sorted(done, key=self.waiting.__getitem__):
                del self._grace_until[future]
                self.advance(self.waiting.pop(future), future.result())
            if not done:
                break
        return bool(self.asking)
