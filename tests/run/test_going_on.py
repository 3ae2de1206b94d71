"""Forks, restarts, other evaluation sets, and replacing a run."""

import json
import os
import shutil
import signal
import subprocess
import sys
from multiprocessing import get_context
from pathlib import Path

import pytest
import torch
from cases import CASES
from harness import losses, stop_at
from tiny_models import chat_rows, write_jsonl
from transformers import AutoModelForCausalLM

import tunery
from tunery.cli.main import main
from tunery.core.errors import DataError, SettingError, StorageError, TrainingError
from tunery.run.folder.lock import claimed
from tunery.storage.folder import holding_checkpoints


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def weights(run):
    return (run.model / "model.safetensors").read_bytes()


def scores(run, name):
    events = [event for event in run.metrics if name in event.get("metrics", ())]
    return {event["step"]: event["metrics"][name] for event in events}


def fail_at(number):
    def callback(step):
        assert step.number != number

    return callback


def killed(work, where, monkeypatch):
    def die():
        monkeypatch.setattr(where, lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))
        work()

    process = get_context("fork").Process(target=die)
    process.start()
    process.join(60)
    assert process.exitcode == -signal.SIGKILL


forks = pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="forks")


def test_a_fork_leaves_its_run_alone_and_outlives_it(job, tmp_path):
    live = AutoModelForCausalLM.from_pretrained(job["model"])
    settings = {
        "lora": {"rank": 2},
        "save": {"every": 1, "keep": "all"},
        "eval.holdout": 0.2,
        "eval.samples": 0,
    }
    run = tunery.train(**job | {"model": live}, **settings, steps=3)
    before, whole, model = contents(run), losses(run), weights(run)
    same = tunery.resume(run, checkpoint=1, out=tmp_path / "same", callbacks=[stop_at(2)])
    assert main(["resume", str(run.path), "--checkpoint=1", f"--out={tmp_path}/other", "--lr=0.1"]) == 0
    other = tunery.Run(tmp_path / "other")
    assert losses(other)[:2] == whole[:2] and losses(other)[2] != whole[2]
    assert (other.recipe["lr"], other.recipe["out"]) == (0.1, str(other.path))

    for wrong, message in [
        ({"checkpoint": 1}, "Name the new run with --out"),
        ({"checkpoint": 7, "out": tmp_path / "no"}, "has no '7'"),
        ({"checkpoint": 2, "steps": 1, "out": tmp_path / "no"}, "cannot end at 1"),
        ({"batch_size": 2, "out": tmp_path / "no"}, "batch_size cannot change"),
        ({"out": run.path / "no"}, "is inside"),
        ({"out": other.path}, "holds another run"),
        ({"out": other.path, "checkpoint": 2, "resume": True}, "not this fork"),
        ({"out": tmp_path, "overwrite": True}, "which a fork leaves"),
        ({"out": "", "steps": 4}, "out is empty"),
    ]:
        with pytest.raises(tunery.TuneryError, match=message):
            tunery.resume(run, **wrong)
    with pytest.raises(StorageError, match="not this fork"):
        tunery.resume(other, out=run.path, resume=True, steps=4)
    assert contents(run) == before and not (tmp_path / "no").exists()

    shutil.rmtree(run)
    assert losses(tunery.resume(same)) == whole and weights(same) == model
    config = json.loads((same.checkpoint(1) / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(same.path / "base")


@pytest.mark.slow
@pytest.mark.parametrize("case", ["dpo", "ppo", "classify-pairs"])
def test_an_unchanged_fork_is_the_unbroken_run(job, tiny, tmp_path, case):
    run = tunery.train(**job | CASES[case](tiny, tmp_path), steps=3, save={"every": 1, "keep": "all"})
    for step in (0, 1):
        fork = tunery.resume(run, checkpoint=step, out=tmp_path / f"from-{step}")
        assert losses(fork) == losses(run) and weights(fork) == weights(run)


@pytest.mark.slow
@forks
def test_a_fork_that_is_killed_as_it_begins_never_goes_on_at_the_old_rate(job, tmp_path, monkeypatch):
    run = tunery.train(**job, steps=1)

    def fork():
        return tunery.resume(run, out=tmp_path / "fork", steps=2, lr=0.5, resume=True)

    killed(fork, "tunery.commands.resume.assemble", monkeypatch)
    with pytest.raises(StorageError, match="Give its command again"):
        tunery.resume(tmp_path / "fork")
    assert fork().metrics[-1]["lr"] == 0.5
    assert len(losses(fork())) == 2


def test_one_command_starts_a_run_and_goes_on_with_it(job, tmp_path, monkeypatch, capsys):
    whole = losses(tunery.train(**job | {"out": tmp_path / "whole"}, steps=3))
    monkeypatch.chdir(tmp_path)
    settings = job | {"data": "chats.jsonl", "steps": 3, "max_length": 100_000, "resume": True}
    with pytest.raises(TrainingError):
        tunery.train(**settings, callbacks=[fail_at(1)])
    for change in ({"batch_size": 2}, {"lora": True}, {"data.limit": 3}, {"max_length": 10}):
        with pytest.raises(SettingError, match="cannot change in a resume"):
            tunery.train(**settings | change)
    run = tunery.train(**settings)
    assert losses(run) == whole and not run.recipe["resume"]
    assert len(losses(tunery.train(**settings | {"steps": 4}))) == 4
    before = contents(run)
    monkeypatch.setattr("tunery.commands.resume.assemble", None)
    assert contents(tunery.train(**settings | {"steps": 4})) == before
    assert contents(tunery.train(run.path / "recipe.yaml", resume=True)) == before
    assert "has changed" not in capsys.readouterr().err
    write_jsonl(tmp_path / "chats.jsonl", chat_rows(3))
    assert contents(tunery.train(**settings | {"steps": 4})) == before
    assert "has changed" in capsys.readouterr().err


@pytest.mark.slow
def test_a_restart_with_live_objects_and_no_checkpoint(job, capsys):
    settings = {"steps": 2, "resume": True, "new_tokens": [f"<{number}>" for number in range(70)]}

    def cell(rows, **more):
        live = AutoModelForCausalLM.from_pretrained(job["model"])
        return live, tunery.train(**job | {"model": live, "data": rows}, **settings, **more)

    with pytest.raises(TrainingError):
        cell(chat_rows(8), callbacks=[fail_at(1)])
    shutil.rmtree(Path(job["out"], "checkpoints"))
    live, run = cell(chat_rows(9))
    assert "data has changed since the run began" in capsys.readouterr().err
    saved = AutoModelForCausalLM.from_pretrained(run.model)
    assert len(losses(run)) == 2 and torch.equal(live.lm_head.weight, saved.lm_head.weight)


@pytest.mark.slow
def test_a_restart_under_torchrun(job, tmp_path):
    (tmp_path / "script.py").write_text(
        f"import tunery\njob = {job | {'device': 'cpu', 'steps': 3, 'resume': True}}\n"
        "tunery.train(**job, callbacks=[lambda step: step.number == 1 and 'stop'])\n"
        "tunery.train(**job)\n"
        "tunery.train(**job)\n"
        f"tunery.resume(job['out'], checkpoint=1, out={str(tmp_path / 'fork')!r},"
        " eval={'data': job['data'], 'best': 'loss', 'samples': 0})\n"
    )
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*launcher, "--local-addr=127.0.0.1", tmp_path / "script.py"], check=True, timeout=280)
    whole = losses(tunery.train(**job | {"device": "cpu", "out": tmp_path / "whole"}, steps=3))
    assert losses(tunery.Run(job["out"])) == pytest.approx(whole, rel=1e-4)
    assert losses(tunery.Run(tmp_path / "fork")) == losses(tunery.Run(job["out"]))


def test_a_resume_adds_and_changes_sets_and_the_best_follows(job, tmp_path):
    dev = write_jsonl(tmp_path / "dev.jsonl", [{"prompt": "Say", "completion": "zzz qqq xxx"}])
    settings = {"data": dev, "every": 1, "samples": 0, "best": "loss", "goal": "max"}
    run = tunery.train(
        **job | {"data": chat_rows(4), "lr": 1e-2}, steps=3, eval=settings, save={"keep": "all"}
    )
    best = run.checkpoint("best")

    seen = write_jsonl(tmp_path / "seen.jsonl", chat_rows(4))
    tunery.resume(run, **{"eval.data.seen": seen})
    assert list(scores(run, "seen/loss")) == [3] and run.checkpoint("best") == best

    before = contents(run)
    for wrong in ({"eval.data": tmp_path / "none.jsonl"}, {"eval.data": None}, {"eval.holdout": 0.5}):
        with pytest.raises((SettingError, DataError)):
            tunery.resume(run, **wrong)
    assert contents(run) == before

    tunery.resume(run, eval={"best": "seen/loss", "goal": "min"})
    assert run.checkpoint("best").name == "step-3"
    fork = tunery.resume(run, checkpoint=1, out=tmp_path / "fork", eval={"goal": "max"})
    assert fork.checkpoint("best").name == "step-1"
    assert scores(fork, "seen/loss")[1] > scores(fork, "seen/loss")[3]

    # The same name and file, with other rows.
    shutil.copyfile(dev, seen)
    tunery.resume(fork, **{"eval.data": {"seen": seen}})
    seen.unlink()
    found = tunery.evaluate(fork, checkpoint=1)[0]["metrics"]
    assert "eval/loss" not in found
    assert found["seen/loss"] == pytest.approx(scores(run, "eval/loss")[1], rel=1e-4)
    assert scores(fork, "seen/loss")[1] == pytest.approx(found["seen/loss"], rel=1e-4)


def test_overwrite_keeps_the_old_run_until_the_new_one_has_its_model(job, tmp_path):
    run = tunery.train(**job, steps=1)
    (run.path / "notes.txt").write_text("mine")
    inside = shutil.copy(job["data"], run.path / "examples")
    before, old = contents(run), weights(run)
    settings = job | {"steps": 2, "overwrite": True}
    for wrong, message in [
        ({"model": run.path}, "which the new run reads"),
        ({"data": inside}, "which the new run reads"),
        ({"eval.data": f"{run.path}/*/*.jsonl"}, "which the new run reads"),
        ({"lora.targets": "nothing"}, "no layer"),
        ({"resume": True}, "not both"),
    ]:
        with pytest.raises(tunery.TuneryError, match=message):
            tunery.train(**settings | wrong)
    for hold, message in ((claimed(run.path), "is training"), (holding_checkpoints(run), "is reading")):
        with hold, pytest.raises(StorageError, match=message):
            tunery.train(**settings)
    assert contents(run) == before

    with pytest.raises(TrainingError):
        tunery.train(**settings, callbacks=[fail_at(1)])
    assert weights(tunery.Run(run.path / "replaced-run-1")) == old
    tunery.resume(run)
    assert weights(run) != old and not list(run.path.glob("replaced*")) and not run.recipe["overwrite"]
    assert (run.path / "notes.txt").read_text() == "mine"


def test_overwrite_deletes_only_what_the_run_made(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (out := Path("sft")).mkdir()  # which is a word in the recipe too
    job |= {"out": out, "method": "sft", "data": shutil.copy(job["data"], out), "steps": 1, "overwrite": True}
    for name in ("report.html", "predictions/step-1-mine.jsonl", "dvclive/a", "trackers/a.py"):
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text("mine")
    mine = contents(out)
    run = tunery.train(**job, eval={"holdout": 0.2, "samples": 0})
    tunery.evaluate(run)
    assert main(["report", "sft"]) == 2
    before = contents(run)
    with pytest.raises(SettingError, match="no layer"):
        tunery.train(**job, lora={"targets": "nothing"})
    for name in ("checkpoints/keep", "model/model.gguf"):
        (out / name).touch()
        with pytest.raises(StorageError, match="did not make it"):
            tunery.train(**job)
        (out / name).unlink()
    assert contents(run) == before
    assert mine.items() <= contents(tunery.train(**job)).items()
    assert os.listdir(out / "predictions") == ["step-1-mine.jsonl"]  # noqa: PTH208


@pytest.mark.parametrize("name", ["model/weights.bin", "run.json"])
def test_overwrite_replaces_only_a_run_of_ours(job, name):
    (file := Path(job["out"], name)).parent.mkdir(parents=True)
    file.write_text("{}")
    with pytest.raises(StorageError):
        tunery.train(**job, overwrite=True)
    assert file.read_text() == "{}"


@pytest.mark.slow
@forks
def test_a_kill_while_replacing_loses_nothing(job, monkeypatch):
    run = tunery.train(**job, steps=1)
    before = contents(run)
    killed(lambda: tunery.train(**job, overwrite=True), "tunery.run.folder.records.write_split", monkeypatch)
    with pytest.raises(StorageError, match="holds another run"):
        tunery.train(**job)
    assert contents(run) == before


def test_the_checkpoint_at_which_a_callback_stopped_stays(job):
    run = tunery.train(**job, steps=3, save={"every": 1, "keep": 1}, callbacks=[stop_at(1)])
    assert list(tunery.resume(run).checkpoints) == [1, 3]


def test_a_run_whose_best_metric_was_empty_resumes(job):
    run = tunery.train(**job | {"eval": {"best": ""}, "steps": 2}, callbacks=[stop_at(1)])
    assert len(losses(tunery.resume(run))) == 2
