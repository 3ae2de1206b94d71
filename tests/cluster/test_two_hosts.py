"""A run on two hosts, with what goes wrong there."""

import json
import signal
import time
from pathlib import Path

import psutil
from cases import CASES
from harness import losses

import tunery


def test_the_laws_hold(hosts, tiny, tmp_path):
    jobs = {}
    for name in ("sft-gpt2", "dpo", "grpo"):
        (tmp_path / name).mkdir()
        jobs[name] = CASES[name](tiny, tmp_path / name)
    script, settings = Path(__file__).with_name("laws.py"), json.dumps(jobs, default=str)
    processes = [host.join("python", script, settings) for host in hosts]
    assert [process.wait(600) for process in processes] == [0, 0]
    assert all(any((tmp_path / f"{host.name}-cache").rglob("*.arrow")) for host in hosts)


def test_a_lost_host_ends_the_other_and_the_same_command_goes_on(hosts, words, unbroken, until, tmp_path):
    def start():
        (tmp_path / "paused").unlink(missing_ok=True)
        processes = [host.join("tunery", "train", *words, "--resume", TUNERY_TIMEOUT="20") for host in hosts]
        until((tmp_path / "paused").exists)
        return processes

    first, second = start()
    first.kill()
    assert second.wait(120) == 2 and "Another process of this run has ended" in hosts[1].said

    first, second = start()
    second.kill()
    assert first.wait(120) == 2  # although it is still in its callback
    assert hosts[0].said.count("nothing from process 1 (on second)") == 1

    first, second = start()
    time.sleep(25)  # a process that is only busy is not lost
    assert (first.poll(), second.poll()) == (None, None)
    hosts[1].link("down")
    (tmp_path / "go-on").touch()
    assert (first.wait(120), second.wait(120)) == (2, 2)
    assert hosts[0].said.count("nothing from process 1 (on second)") == 2
    assert "nothing from process 0 (on first)" in hosts[1].said

    hosts[1].link("up")
    assert [process.wait(240) for process in start()] == [0, 0]
    assert hosts[0].said.count("checkpoints/step-2") == 3
    assert losses(tunery.Run(tmp_path / "run")) == unbroken


def test_torchrun_restarts_after_a_kill_and_saves_when_it_is_told_to_stop(
    hosts, words, unbroken, until, tmp_path
):
    def start():
        launcher = ["--nnodes=2", "--max-restarts=2", "--master-addr=10.0.0.1"]
        command = ["-m", "tunery", "train", *words, "--resume"]
        return [host.start("torchrun", *launcher, f"--node-rank={host.number}", *command) for host in hosts]

    nodes, paused = start(), tmp_path / "paused"
    until(paused.exists)
    paused.unlink()
    psutil.Process(nodes[0].pid).children()[0].kill()
    until(paused.exists)
    assert "checkpoints/step-2" in hosts[0].said

    nodes[1].send_signal(signal.SIGTERM)  # its process waits in an exchange, and the other in its callback
    nodes[1].wait(120)
    until(lambda: "Stopped after step 3" in hosts[0].said)
    nodes[0].terminate()
    nodes[0].wait(120)
    assert [node.wait(240) for node in start()] == [0, 0]
    assert losses(tunery.Run(tmp_path / "run")) == unbroken
