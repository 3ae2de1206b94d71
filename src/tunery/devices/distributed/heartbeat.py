"""What processes tell each other outside their exchanges: that they live, and that they wait.

A node that loses power or its link closes no connection, so an exchange with it would wait for ever.
No timeout on exchanges can tell that from a process which is busy for an hour, but a thread that beats can.
"""

import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

import torch.distributed as dist

from tunery.core.console import say_aloud
from tunery.core.errors import SettingError
from tunery.devices.team import Team

BEAT = 0.5
_QUIET_WAIT = 60.0
"""The seconds that a process waits before it says so. It says so again whenever the wait has doubled."""
_MOST_NAMED = 8


def timeout() -> float:
    """The seconds of silence after which a process counts as lost."""
    given = os.environ.get("TUNERY_TIMEOUT") or "180"
    with suppress(ValueError):
        if float(given) >= 1:
            return float(given)
    raise SettingError(f"TUNERY_TIMEOUT is {given!r}. Give a number of seconds, 1 or more, or unset it.")


def named(ranks: Sequence[int], hosts: Sequence[str] = ()) -> str:
    """Such as `processes 2, 3 (on gpu04)`."""
    shown = ranks[:_MOST_NAMED]
    more = f" and {len(ranks) - len(shown)} more" * (len(ranks) > len(shown))
    where = f" (on {', '.join(dict.fromkeys(hosts[rank] for rank in shown))})" if hosts else ""
    return f"process{'es' * (len(ranks) > 1)} {', '.join(map(str, shown))}{where}{more}"


class Heartbeat:
    """With `watching`, the first process listens for all the others, and each of those for the first."""

    def __init__(self, team: Team, store: dist.Store, watching: bool) -> None:
        # A team may work several times, and its count of exchanges is then the same on every process.
        self._team, self._store = team, dist.PrefixStore(f"heartbeat/{team.exchanges}", store)
        watched = range(1, team.size) if team.leads else [0]
        self._beats = dict.fromkeys(watched if watching else [], 0)
        self._silence = dict(self._beats)
        self._timeout = timeout()
        self._reported, self._next_word = 0, _QUIET_WAIT
        self._over = threading.Event()
        # Two threads, as a call to a store that is out of reach never returns.
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._beat, self._watch)]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        for thread in self._threads:
            thread.join(10 * BEAT)

    def _beat(self) -> None:
        with suppress(RuntimeError, OSError):  # the store has gone, and the silence will show
            while not self._over.is_set():
                if self._beats:
                    self._store.add(f"beats/{self._team.rank}", 1)
                for rank, before in self._beats.items():
                    self._beats[rank] = self._store.add(f"beats/{rank}", 0)
                    if self._beats[rank] != before or not before:  # or it has yet to begin this work
                        self._silence[rank] = 0
                if relay := self._team.relay:
                    relay(self._store)
                self._report_waiting()
                self._over.wait(BEAT)

    def _report_waiting(self) -> None:
        team = self._team
        exchange, since = team.exchanges, team.waiting_since
        if since is None or (waited := time.monotonic() - since) < _QUIET_WAIT / 2:
            return
        key = f"waiting/{exchange}"
        if self._reported != exchange:
            self._reported, self._next_word = exchange, _QUIET_WAIT
            self._store.append(key, f"{team.rank} ")  # type: ignore[attr-defined]
        elif waited >= self._next_word:
            self._next_word *= 2
            waiting = set(map(int, self._store.get(key).split()))
            late = [rank for rank in range(team.size) if rank not in waiting]
            here = [rank for rank in waiting if not team.hosts or team.hosts[rank] == team.hosts[team.rank]]
            if late and team.rank == min(here):  # one line for each node, which may have its own log
                say_aloud(f"Process {team.rank} has waited {waited:.0f} s for {named(late, team.hosts)}.")

    def _watch(self) -> None:
        # Beats are counted, and not seconds, which would pass while a scheduler suspends the whole job.
        while not self._over.wait(BEAT):
            for rank in self._silence:
                self._silence[rank] += 1
            if lost := [rank for rank, beats in self._silence.items() if beats * BEAT > self._timeout]:
                whom = named(lost, self._team.hosts)
                say_aloud(
                    f"Error: Process {self._team.rank} has heard nothing from {whom} for "
                    f"{self._timeout:.0f} s, so it ends. `tunery resume` continues from the last checkpoint. "
                    "If no node or link is down, set TUNERY_TIMEOUT to more seconds."
                )
                os._exit(2)  # nothing frees the main thread from an exchange with a silent node
