"""The first meeting of processes that a launcher has started. Whoever waits there says for whom."""

import os
import socket
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

import psutil
import torch.distributed as dist

from tunery.core.console import say_aloud
from tunery.core.errors import SettingError, TrainingError
from tunery.devices.distributed.heartbeat import named, timeout
from tunery.devices.distributed.rendezvous import Place

_QUIET_WAIT = 10.0
_TIMEOUTS_TO_START = 4
"""Nodes start at different times, and importing from a shared disk can take minutes."""


def meet(place: Place) -> dist.Store:
    """Once all have come, a store with no keys of an earlier attempt. torchrun's own outlives a restart."""
    host, port = place.address
    # Unless torchrun holds the store, the first process does.
    holds = place.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    if not holds:
        _wait(place, lambda: [] if _answers(host, port) else [0])
    try:
        store = dist.TCPStore(
            host, port, None, holds, timedelta(minutes=30), wait_for_workers=False, multi_tenant=True
        )
    except dist.DistError as error:
        raise SettingError(
            f"The processes cannot meet at {host}:{port}. Set MASTER_ADDR to the first node and "
            f"MASTER_PORT to a free port. {str(error).splitlines()[0]}"
        ) from error
    try:
        attempt = _call(place, store) if place.rank == 0 else _answer(place, store)
    except dist.DistError as error:
        raise TrainingError(f"Process 0, at {host}:{port}, ended before all had joined.") from error
    return dist.PrefixStore(attempt, store)


def _call(place: Place, store: dist.Store) -> str:
    attempt = f"tunery/{uuid.uuid4().hex}"
    store.set("tunery/attempt", attempt)
    _wait(place, lambda: [r for r in range(1, place.size) if not store.check([f"{attempt}/here/{r}"])])
    store.set(f"{attempt}/here/0", "")
    return attempt


def _answer(place: Place, store: dist.Store) -> str:
    """An attempt that a process of this rank has answered before is an earlier one."""
    answered: list[str] = []
    address = _outward_address(place.address[0])

    def missing() -> list[int]:
        if not store.check(["tunery/attempt"]):
            return [0]
        attempt = store.get("tunery/attempt").decode()
        if address:  # the first node may not know itself by it
            store.set(f"{attempt}/address", address)
        if store.add(f"{attempt}/here/{place.rank}", 1) == 1:
            answered.append(attempt)
        if attempt not in answered:
            return [0]
        if store.check([f"{attempt}/here/0"]):
            return []
        return [r for r in range(1, place.size) if not store.check([f"{attempt}/here/{r}"])] or [0]

    _wait(place, missing)
    return answered[-1]


def _wait(place: Place, missing: Callable[[], list[int]]) -> None:
    began, next_word, longest = time.monotonic(), _QUIET_WAIT, _TIMEOUTS_TO_START * timeout()
    while late := missing():
        waited = time.monotonic() - began
        whom = f"{named(late)} of {place.size} to join at {place.address[0]}:{place.address[1]}"
        remedy = f"To train without them, unset {place.variable}."
        if waited > longest:
            raise TrainingError(
                f"Process {place.rank} timed out after waiting {waited:.0f} s for {whom}. Every process must "
                f"run this command. {remedy} To wait longer, raise TUNERY_TIMEOUT."
            )
        if waited > next_word:
            next_word *= 2
            say_aloud(f"Process {place.rank} has waited {waited:.0f} s for {whom}. {remedy}")
        time.sleep(min(0.05 + waited / 20, 1))


def _answers(host: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((host, port), timeout=5):
        return True
    return False


def outward_interface(store: dist.Store) -> str | None:
    """The one that leads to the meeting, where gloo's own choice would be of no use to other nodes.

    gloo listens at the address of this node's name, which Debian and Ubuntu put on the loopback.
    """
    if not store.check(["address"]) or _outward_address(socket.gethostname()):
        return None
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((store.get("address").decode(), 1))  # this sends nothing, and only chooses a route
        own = probe.getsockname()[0]
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, found in interfaces if any(a.address == own for a in found)), None)


def _outward_address(host: str) -> str | None:
    with suppress(OSError):
        if not (address := socket.gethostbyname(host)).startswith("127."):
            return address
    return None
