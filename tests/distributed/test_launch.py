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
from tunery.run import launch


@pytest.fixture
def expected(job, tmp_path):
    return pytest.approx(losses(tunery.train(**job, out=tmp_path / "alone")), rel=1e-4)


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


def test_what_cannot_be_sent_is_named_before_any_process_starts(job, tmp_path):
    lock = threading.Lock()
    with pytest.raises(SettingError, match=r"^eval cannot be sent to other processes .*file\.py:name"):
        tunery.train(**job, eval={"metrics": [lambda completions: lock]}, devices=2, out=tmp_path / "run")


def test_the_command_starts_its_processes_and_saves_once_on_sigterm(job, expected, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (tmp_path / "stop.py").write_text(
        "import os\ndef stop(step):\n    if step.number == 2:\n        os.kill(os.getpid(), 15)\n"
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
    assert addresses <= {"127.0.0.1", "::1"}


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
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL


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


def test_two_torchrun_nodes_train_together_and_refuse_with_one_message(job, expected, tmp_path):
    (tmp_path / "twice.py").write_text(TWICE)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    words = json.dumps([str(word) for word in flags(job | {"out": "run"})])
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
    assert not any(word in second for word in ("Training", "step ", "Error", "The model is in"))
    assert losses(tunery.Run(tmp_path / "run")) == expected
