"""The first meeting of a launcher's processes, with threads in their place."""

from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest
import torch.distributed as dist

from tunery.core.errors import SettingError, TrainingError
from tunery.devices.distributed import joining, roll_call
from tunery.devices.distributed.heartbeat import named, timeout
from tunery.devices.distributed.rendezvous import Place


@pytest.fixture
def address(monkeypatch):
    """Of a store such as torchrun holds."""
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    yield "127.0.0.1", store.port


def give_up_soon(monkeypatch):
    monkeypatch.setattr(roll_call, "_QUIET_WAIT", 0.01)
    monkeypatch.setattr(roll_call, "timeout", lambda: 0.1)


def test_a_process_says_whom_it_waits_for_and_gives_up(address, monkeypatch, capsys):
    give_up_soon(monkeypatch)
    with pytest.raises(
        TrainingError, match=r"timed out .* for processes 1, 2, 3 of 4.*unset SLURM_STEP_NUM_TASKS"
    ):
        roll_call.meet(Place(0, 4, 0, address, "SLURM_STEP_NUM_TASKS"))
    assert "for processes 1, 2, 3 of 4 to join at 127.0.0.1:" in capsys.readouterr().err


def test_a_restart_meets_afresh_in_the_same_store(address, monkeypatch):
    places = [Place(rank, 2, rank, address) for rank in (1, 0)]
    with ThreadPoolExecutor() as pool:
        for _ in range(2):
            second, first = pool.map(roll_call.meet, places)
            assert (first.add("count", 1), second.add("count", 1)) == (1, 2)
    give_up_soon(monkeypatch)
    with pytest.raises(TrainingError, match=r"timed out .* for process 0 of 2"):
        roll_call.meet(places[0])


def test_a_connection_that_hangs_is_reported_before_it_fails(monkeypatch):
    monkeypatch.setattr(joining, "_QUIET_WAIT", 0.01)
    monkeypatch.setattr(joining, "say_aloud", (said := SimpleQueue()).put)
    with pytest.raises(TrainingError, match=r"cannot connect.*firewall.*timed out"), joining._connecting(3):
        assert "Process 3 has waited" in said.get(timeout=60)
        raise RuntimeError("timed out")


def test_many_processes_are_named_in_a_line():
    hosts = [f"gpu{rank // 8}" for rank in range(64)]
    assert named(range(4, 64), hosts) == "processes 4, 5, 6, 7, 8, 9, 10, 11 (on gpu0, gpu1) and 52 more"


@pytest.mark.parametrize("given", ["soon", "0", "nan"])
def test_a_timeout_that_is_no_time_is_refused(given, monkeypatch):
    monkeypatch.setenv("TUNERY_TIMEOUT", given)
    with pytest.raises(SettingError, match="TUNERY_TIMEOUT"):
        timeout()
