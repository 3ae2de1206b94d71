"""Starting and ending real processes. Each launch costs seconds, so each checks all that it can."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time

import psutil
import pytest
from harness import losses, stop_at
from tiny_models import chat_rows
from transformers import AutoModelForCausalLM

import tunery
from tunery.core.errors import SettingError, TrainingError
from tunery.devices.distributed import launch

pytestmark = pytest.mark.slow


@pytest.fixture
def expected(job, tmp_path):
    return pytest.approx(losses(tunery.train(**job, out=tmp_path / "alone")), rel=1e-4)


@pytest.fixture
def port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(*command, folder, **environment):
    return subprocess.Popen(
        [sys.executable, *map(str, command)],
        cwd=folder,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def flags(settings):
    return [word for key, value in settings.items() for word in (f"--{key}", value)]


def test_live_objects_train_on_two_processes_and_the_run_goes_on_in_three(job, expected, tmp_path):
    model, seen = AutoModelForCausalLM.from_pretrained(job["model"]), []
    before = model.lm_head.weight.detach().clone()
    live = {"model": model, "data": chat_rows(7), "callbacks": [seen.append, stop_at(2)]}
    live["eval"] = {
        "data": chat_rows(2),
        "metrics": [lambda completions: [1.0] * len(completions)],
        "samples": 0,
    }
    run = tunery.train(**job | live, max_new_tokens=2, devices=2, shard=True, out=tmp_path / "run")
    assert [step.number for step in seen] == [1, 2]
    assert type(model).__name__ == "LlamaForCausalLM" and not model.lm_head.weight.equal(before)
    assert losses(tunery.resume(run, devices=3, shard=True)) == expected


def test_what_cannot_be_sent_is_named_before_any_process_starts(job, tmp_path, monkeypatch):
    monkeypatch.setattr(subprocess.Popen, "__init__", lambda *_, **__: pytest.fail("a process was started"))
    lock = threading.Lock()
    with pytest.raises(SettingError, match=r"^eval cannot be sent to other processes .*file\.py:name"):
        tunery.train(**job, eval={"metrics": [lambda completions: lock]}, devices=2, out=tmp_path / "run")


def test_the_command_starts_its_processes_and_saves_once_on_sigterm(job, expected, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (tmp_path / "stop.py").write_text(
        "import os, signal\n"  # launch uses SIGURG itself, and must ignore one from outside
        "def stop(step):\n    os.kill(os.getpid(), signal.SIGURG if step.number == 1 else signal.SIGTERM)\n"
    )
    words = flags(job | {"devices": 2, "out": "run", "callbacks": "stop.py:stop"})
    process = start(
        "-m", "tunery", "train", *words, folder=tmp_path, PYTHONPATH=f"{elsewhere}{os.pathsep}none"
    )
    said = process.communicate()[0]
    assert process.returncode == 143, said
    assert said.count("Training ") == said.count("Stopped after step 2") == 1
    assert "2 × " in said and "Traceback" not in said
    assert list(tunery.Run(tmp_path / "run").checkpoints) == [2]
    assert losses(tunery.resume(tmp_path / "run", callbacks=[])) == expected


UNGUARDED = """
import json, sys, time, tunery
print("the script runs", flush=True)
def wait(step):
    print("waiting", flush=True)
    time.sleep(60)
tunery.train(**json.loads(sys.argv[1]), devices=2, callbacks=[wait])
"""


def test_a_script_needs_no_main_guard_and_killing_it_leaves_no_process(job, tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    with start("script.py", json.dumps(job), folder=tmp_path, PYTHONPATH="") as process:
        said = "".join(iter(lambda: process.stdout.readline() or "waiting\n", "waiting\n"))
        assert process.poll() is None, said
        (worker,) = psutil.Process(process.pid).children()
        addresses = {link.laddr.ip for link in worker.net_connections()}
        process.kill()
        began = time.monotonic()
        process.stdout.read()  # ends when the worker, which shares it, has gone
    assert time.monotonic() - began < 10
    assert said.count("the script runs") == 1
    assert addresses and addresses <= {"127.0.0.1", "::1"}


def test_a_killed_process_ends_the_first_even_while_that_is_busy(job, tmp_path, monkeypatch):
    monkeypatch.setattr(launch, "PATIENCE", 0.5)
    killed = []

    def kill(step):
        psutil.Process().children()[-1].kill()
        killed.append(time.monotonic())
        time.sleep(60)

    with pytest.raises(TrainingError, match="Process 1 was killed by SIGKILL"):
        tunery.train(**job, devices=2, callbacks=[kill], out=tmp_path / "run")
    assert time.monotonic() - killed[0] < 10
    assert signal.getsignal(signal.SIGURG) == signal.SIG_DFL


def fail_in_a_sharded_pass(settings, team):
    from teams import Step

    step = Step(team, settings | {"shard": True})
    if team.rank == 1:
        step.executor.network.blocks[1].mlp.forward = lambda states: 1 / 0
    step.gradient(step.examples)


def test_an_error_half_way_through_a_sharded_pass_ends_all_with_its_message(job):
    with pytest.raises(RuntimeError, match=r"(?s)Process 1 failed:.*ZeroDivisionError"):
        launch.on_every_process(lambda team: fail_in_a_sharded_pass(job, team), job["device"], 2)


TWICE = """
import json, sys, tunery
from tunery.cli.main import main
words = json.loads(sys.argv[1])
codes = [main(["train", *words]), main(["train", *words])]
print("exit codes", codes, flush=True)
"""


def test_two_torchrun_nodes_train_together_and_refuse_with_one_message(job, expected, port, tmp_path):
    (tmp_path / "twice.py").write_text(TWICE)
    words = json.dumps([str(word) for word in flags(job | {"out": "run", "devices": 8})])
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    nodes = [start(*torchrun, f"--node-rank={rank}", "twice.py", words, folder=tmp_path) for rank in (0, 1)]
    first, second = (node.communicate()[0] for node in nodes)
    assert "exit codes [0, 2]" in first and "exit codes [0, 2]" in second, first + second
    assert "2 × " in first and first.count("Error: run holds another run") == 1
    assert "devices: 8 is ignored" in first
    assert not any(word in second for word in ("Training", "step ", "Error", "The model is in"))
    assert losses(tunery.Run(tmp_path / "run")) == expected


AS_A_TASK = """
import os, torch
from tunery.devices.distributed.launch import on_every_process
del os.environ["OMP_NUM_THREADS"]
torch.set_num_threads(4)
def work(team):
    print(team.gather((team.rank, torch.get_num_threads())), flush=True)
    if team.rank == 1:
        os.kill(os.getpid(), 9)
    team.gather(None)
on_every_process(work, "cpu")
"""


def test_tasks_of_a_slurm_step_meet_share_the_threads_and_notice_a_kill(port, tmp_path):
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "127.0.0.[1-2]", "MASTER_PORT": str(port)}
    tasks = [start("-c", AS_A_TASK, folder=tmp_path, SLURM_PROCID=rank, **step) for rank in "01"]
    first, second = (task.communicate(timeout=120)[0] for task in tasks)
    assert "[(0, 2), (1, 2)]" in first and "[(0, 2), (1, 2)]" in second, first + second
    assert tasks[0].returncode == 1 and "Another process of this run has ended" in first
