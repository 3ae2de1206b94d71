"""How processes become a team: at the address that a launcher gives, or through a file on one machine."""

import atexit
import os
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from tunery.core.console import say_aloud, silence
from tunery.core.errors import TrainingError
from tunery.devices.device import Device
from tunery.devices.distributed.heartbeat import Heartbeat
from tunery.devices.distributed.rendezvous import Place, device_index
from tunery.devices.distributed.roll_call import meet, outward_interface
from tunery.devices.team import Team

# The others wait while one process prepares data or uploads a model. The heartbeat notices one that is lost.
_LONGEST_WAIT = timedelta(days=1)
_QUIET_WAIT = 60.0


@contextmanager
def join_launcher(place: Place, device_type: type[Device]) -> Iterator[Team]:
    team, store, own_connection = _met(place)
    team.device_index = device_index(place, device_type.count())
    with Heartbeat(team, own_connection, watching=True):
        if team.group is None:
            with _connecting(team.rank):
                _form_groups(team, store, device_type)
        yield team


@contextmanager
def _connecting(rank: int) -> Iterator[None]:
    """Behind a firewall that drops packets, gloo tries in silence until its timeout."""
    remedy = "Set GLOO_SOCKET_IFNAME to the network interface that the nodes share, and check the firewall."
    waited = f"Process {rank} has waited {_QUIET_WAIT:.0f} s to connect to the others. {remedy}"
    reminder = threading.Timer(_QUIET_WAIT, say_aloud, [waited])
    reminder.start()
    try:
        yield
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        raise TrainingError(f"Process {rank} cannot connect to the others. {remedy} {cause}") from error
    finally:
        reminder.cancel()


def _form_groups(team: Team, store: dist.Store, device_type: type[Device]) -> None:
    if not dist.is_initialized():
        if interface := outward_interface(store):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        dist.init_process_group(device_type.backend, store=store, rank=team.rank, world_size=team.size)
        atexit.register(lambda: team.broken or not dist.is_initialized() or dist.destroy_process_group())
    _connect(team)


@cache
def _met(place: Place) -> tuple[Team, dist.Store, dist.Store]:
    """The team lasts as long as the process, so a script can train several times."""
    store = dist.distributed_c10d._get_default_store() if dist.is_initialized() else meet(place)
    # The heartbeat gets a connection of its own, as a wait on the store holds up a whole one.
    return Team(place.rank, place.size), store, store.clone()  # type: ignore[attr-defined]


@contextmanager
def join_locally(place: Place, device_type: type[Device], meeting: Path) -> Iterator[Team]:
    """The processes meet in the file `meeting` and talk on the loopback interface: no port is opened."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    unset = [name for name in device_type.interface_variables if name not in os.environ]
    threads, hook = torch.get_num_threads(), sys.excepthook
    os.environ.update(dict.fromkeys(unset, loopback))
    try:
        store = dist.FileStore(str(meeting), place.size)
        dist.init_process_group(device_type.backend, store=store, rank=place.rank, world_size=place.size)
        team = Team(place.rank, place.size, device_index(place, device_type.count()))
        _connect(team)
        with Heartbeat(team, store, watching=False):  # `launch` sees a process end
            yield team
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
        for name in unset:
            del os.environ[name]
        torch.set_num_threads(threads)
        sys.excepthook = hook  # torch's puts a rank before each line


def _connect(team: Team) -> None:
    team.group = dist.new_group(backend="gloo", timeout=_LONGEST_WAIT)
    if not team.leads:
        silence(True)
    host = socket.gethostname()
    cores: Any = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
    found = team.gather((host, cores))
    here = [theirs for name, theirs in found if name == host]
    team.hosts, team.neighbours = [name for name, _ in found], len(here)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // sum(bool(cores & theirs) for theirs in here)))
