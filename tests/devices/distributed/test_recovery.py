"""Sharded runs that are stopped, killed or kept waiting, and resumed on the same or another layout."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import chdir
from functools import partial

import pytest
import torch
from cases import CASES
from harness import EXACT, losses, signal_in_pass, stop_at
from published_models import read
from teams import Step, launch, resume, train
from tiny_models import chat_rows, write_jsonl

import tunery
from tunery.core.errors import StorageError, TrainingError
from tunery.devices import host
from tunery.devices.distributed import heartbeat
from tunery.devices.team import Team
from tunery.methods.supervised import sft
from tunery.models.loading import pretrained
from tunery.storage.part_writer import PartWriter

pytestmark = pytest.mark.slow

LORA = {"lora": {"rank": 4}}
VARIANTS = {
    "full": {},
    "qlora": LORA | {"quantize": "4bit"},
    "partly frozen adapter": LORA | {"freeze": ["layers.0"]},
    "new tokens": LORA | {"new_tokens": ["<new>"]},
}


def on_two_nodes(work, team, hosts="aabb", **settings):
    team.neighbours, team.hosts = 2, list(hosts)
    return work(team, **settings, shard=True)


def copies(team, **settings):
    weights = Step(team, settings).weights
    return sum(team.gather(weights.held)) / weights.count


def has_its_own_groups(team, **settings):
    weights = Step(team, settings).weights
    return all(master.detach().device_mesh is weights.shards.mesh for master in weights.masters.values())


def out_of_memory_in_step_3(team, **settings):
    """On every process, as is usual, and in a forward pass, which leaves the embeddings gathered."""
    calls, objective = [], sft.CrossEntropy.__call__

    def failing(*arguments):
        calls.append(None)
        if len(calls) == 3:
            raise torch.OutOfMemoryError
        return objective(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sft.CrossEntropy, "__call__", failing)
        return train(team, **settings)


def signalled_while_sampling(team, by_blocks, **settings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tunery.run.learner.memory._MOST_GATHERED", 0 if by_blocks else 1)
        signal_in_pass(5, 2, patch, team)
        return train(team, **settings)


def held_up(team, where, **settings):
    """What this process says while the second is stuck there, which it is until it has been named."""
    owner, name = {"disk": (PartWriter, "_write"), "download": (pretrained, "stored_tensors")}[where]
    function, said = getattr(owner, name), []
    begun, over = (settings["out"].with_suffix(suffix) for suffix in (".begun", ".over"))

    def stuck(*arguments):
        begun.touch()
        deadline = time.monotonic() + 20
        while not over.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        over.touch()
        return function(*arguments)

    def say(line):
        if begun.exists() and not over.exists():
            said.append(line)
            over.touch()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(heartbeat, "_QUIET_WAIT", 0.2)
        patch.setattr(*((heartbeat, "say_aloud", say) if team.leads else (owner, name, stuck)))
        train(team, **settings)
    return said


def in_separate_folders(team, root, **settings):
    (root / str(team.rank) / "run").mkdir(parents=True)
    with chdir(root / str(team.rank)):
        return train(team, **settings, out="run")


def with_many_rows(team, **settings):
    forks, fork = [], os.fork
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fork", lambda: forks.append(None) or fork())
        return train(team, **settings), len(forks)


@pytest.fixture(scope="module")
def recipes(tiny, folder):
    data = str(write_jsonl(folder / "chats.jsonl", chat_rows(7)))
    plain = {"model": str(tiny()), "data": data, "batch_size": 3, "lr": 1e-3, "steps": 4, "dropout": 0.0}
    rl = plain | CASES["grpo"](tiny, folder) | VARIANTS["new tokens"] | {"batch_size": 4, "steps": 6}
    return {name: plain | more for name, more in VARIANTS.items()} | {"rl": rl}


@pytest.fixture(scope="module")
def alone(recipes, folder):
    return {name: train(Team(), **keys, out=folder / f"alone-{name}") for name, keys in recipes.items()}


@pytest.fixture(scope="module")
def on_four(recipes, folder):
    """As two nodes. Each variant is trained unbroken, and stopped after two steps and resumed."""
    works = {
        hosts: partial(on_two_nodes, copies, hosts=hosts, **recipes["full"]) for hosts in ("abab", "aabb")
    }
    for name in VARIANTS:
        begin, out = partial(on_two_nodes, train, **recipes[name]), folder / f"stopped-{name}"
        works[name] = partial(begin, out=folder / name)
        works["stopped", name] = partial(begin, out=out, callbacks=[stop_at(2)])
        works["resumed", name] = partial(on_two_nodes, resume, folder=out)
    for hosts in ("abab", "aabb"):
        works["later", hosts] = partial(on_two_nodes, has_its_own_groups, hosts=hosts, **recipes["full"])
    return {key: found[0] for key, found in launch(4, works).items()}


def at_step_2(run, target):
    shutil.copytree(run.path, target, ignore=shutil.ignore_patterns("step-4", "model"))
    return target


@pytest.fixture(scope="module")
def on_two(recipes, folder, on_four):
    works, short = {}, recipes["full"] | {"steps": 1}

    def add(key, work, **settings):
        works[key] = partial(work, **settings, shard=True, out=folder / "-".join(map(str, key)))

    for name in VARIANTS:
        stopped = at_step_2(on_four["resumed", name], folder / f"two-{name}")
        works["resumed", name] = partial(resume, folder=stopped, shard=True)
    for name in ("full", "new tokens"):
        add(("memory", name), out_of_memory_in_step_3, **recipes[name])
    for by_blocks in (False, True):
        add(("sampling", by_blocks), signalled_while_sampling, by_blocks=by_blocks, **recipes["rl"])
    for where in ("disk", "download"):
        add(("held up", where), held_up, where=where, **short)
    many = str(write_jsonl(folder / "many.jsonl", chat_rows(25_000)))
    add(("many",), with_many_rows, **short | {"data": many})
    works["separate"] = partial(in_separate_folders, root=folder / "separate", **short)
    return launch(2, works)


def assert_same_run(found, expected):
    assert losses(found) == pytest.approx(losses(expected), rel=1e-4, abs=1e-5)
    torch.testing.assert_close(read(found.model), read(expected.model), rtol=0, atol=2e-4)


def test_a_node_holds_a_copy_only_if_its_ranks_are_consecutive(on_four):
    assert (on_four["aabb"], on_four["abab"]) == (2, 1)


def test_a_later_run_in_a_process_does_not_get_an_earlier_ones_groups(on_four):
    assert on_four["later", "aabb"] and on_four["later", "abab"]


def test_two_nodes_write_one_copy_between_them(on_four):
    run = on_four["full"]
    written = sum(part.stat().st_size for part in run.checkpoint().glob("weights/part-*"))
    assert written == pytest.approx((run.model / "model.safetensors").stat().st_size, rel=0.1)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_run_on_two_nodes_resumes_bit_for_bit(on_four, name):
    runs = on_four[name], on_four["resumed", name]
    assert losses(runs[0]) == losses(runs[1])
    assert len({(run.model / "model.safetensors").read_bytes() for run in runs}) == 1


@pytest.mark.parametrize("name", VARIANTS)
def test_a_run_on_two_nodes_resumes_on_two_processes_or_one(on_four, on_two, alone, name, tmp_path):
    assert_same_run(on_two["resumed", name][0], alone[name])
    assert_same_run(tunery.resume(at_step_2(on_four["resumed", name], tmp_path / "one")), alone[name])


@pytest.mark.parametrize("name", ["full", "new tokens"])
def test_running_out_of_memory_saves_the_finished_steps(on_two, alone, folder, name):
    assert all(isinstance(e, TrainingError) and "Out of memory" in str(e) for e in on_two["memory", name])
    run = tunery.Run(folder / f"memory-{name}")
    assert list(run.checkpoints) == [2]
    assert_same_run(tunery.resume(run), alone[name])


@pytest.mark.parametrize("by_blocks", [False, True])
def test_a_signal_during_sampling_saves_the_step_before(on_two, alone, folder, by_blocks):
    assert [stop.code for stop in on_two["sampling", by_blocks]] == [143, 143]
    run = tunery.Run(folder / f"sampling-{by_blocks}")
    assert list(run.checkpoints) == [4]
    assert_same_run(tunery.resume(run), alone["rl"])


@pytest.mark.parametrize("where", ["disk", "download"])
def test_a_process_that_is_held_up_is_named(on_two, where):
    (line,), _ = on_two["held up", where]
    assert "for process 1 (on " in line


def test_folders_that_only_share_a_name_are_refused_before_a_run_is_made(on_two, folder):
    assert all(isinstance(e, StorageError) and "not shared" in str(e) for e in on_two["separate"])
    assert not list((folder / "separate").rglob("run.json"))


@pytest.mark.skipif(sys.platform != "linux" or host.usable_cores() < 2, reason="workers are forks")
def test_the_first_process_preprocesses_with_workers_and_the_other_finds_the_result(on_two):
    (run, forks), (_, others) = on_two["many",]
    assert forks > 0 and others == 0 and len(losses(run)) == 1


KILLING = """
import os, pathlib, psutil
from tunery.storage.part_writer import PartWriter

def write(self, file, tensors, usual=PartWriter._write):
    if ".step-3." in file.name and "/weights/" in file.name and not pathlib.Path("killed").exists():
        pathlib.Path("killed").touch()
        file.write(b"half"), file.flush()
        for process in {victims}:
            process.kill(), process.wait()
    return usual(self, file, tensors)

def callback(step):
    PartWriter._write = write
"""


@pytest.mark.parametrize(
    ("victims", "code"), [("[psutil.Process()]", -signal.SIGKILL), ("psutil.Process().children()", 2)]
)
def test_a_kill_during_a_background_save_loses_only_that_checkpoint(recipes, alone, victims, code, tmp_path):
    (tmp_path / "kill.py").write_text(KILLING.format(victims=victims))
    settings = EXACT | recipes["full"] | {"out": tmp_path / "run"}
    more = {"devices": 2, "save.every": 1, "callbacks": "kill.py:callback"}
    flags = [str(word) for key, value in (settings | more).items() for word in (f"--{key}", value)]
    command = [sys.executable, "-m", "tunery", "train", *flags, "--shard", "--resume"]
    killed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert killed.returncode == code and "Traceback" not in killed.stderr, killed.stderr
    assert max(tunery.Run(tmp_path / "run").checkpoints) == 2
    run = tunery.train(**settings, callbacks=[], resume=True)
    assert_same_run(run, alone["full"])
    assert [path.name for path in run.path.rglob(".*") if path.name != ".lock"] == []
