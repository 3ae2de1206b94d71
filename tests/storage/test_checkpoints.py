import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import losses, stop_at, terminate_in
from tiny_models import TEMPLATE, chat_rows, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer

import tunery
from tunery.core.errors import SettingError, StorageError


@pytest.fixture
def unbroken(job, tmp_path):
    return losses(tunery.train(**job | {"out": tmp_path / "unbroken"}, steps=6))


KILLED_IN_A_SAVE = """
import json, os, signal, sys
import tunery
from tunery.storage import models as saving

write_state = saving.write_state
def die(state, folder):
    if state["step"] == 4:
        os.kill(os.getpid(), signal.SIGKILL)
    write_state(state, folder)
saving.write_state = die
tunery.train(**json.loads(sys.argv[1]), steps=6, save={"every": 2})
"""


def test_a_kill_during_a_save_resumes_from_the_last_complete_checkpoint(job, unbroken, capsys):
    killed = subprocess.run([sys.executable, "-c", KILLED_IN_A_SAVE, json.dumps(job)], capture_output=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert losses(tunery.resume(job["out"])) == unbroken
    said = capsys.readouterr().err
    assert "step-4 was not complete" in said and "checkpoints/step-2" in said
    assert sorted(os.listdir(Path(job["out"], "checkpoints"))) == ["step-4", "step-6"]  # noqa: PTH208


@pytest.mark.parametrize(
    ("number", "raised"),
    [(signal.SIGTERM, SystemExit), (signal.SIGUSR1, SystemExit), (signal.SIGINT, KeyboardInterrupt)],
)
def test_a_signal_saves_the_step_and_then_takes_effect(job, unbroken, number, raised):
    handler = signal.getsignal(number)
    with pytest.raises(raised) as stop:
        tunery.train(
            **job, steps=6, callbacks=[lambda step: step.number == 3 and os.kill(os.getpid(), number)]
        )
    assert getattr(stop.value, "code", 128 + number) == 128 + number
    assert signal.getsignal(number) == handler
    assert list(tunery.Run(job["out"]).checkpoints) == [3]
    assert losses(tunery.resume(job["out"])) == unbroken


def test_an_evaluation_that_a_signal_cut_short_runs_on_resume(job, monkeypatch):
    terminate_in(2, monkeypatch)
    with pytest.raises(SystemExit, match="143"):
        tunery.train(**job, steps=4, eval={"holdout": 0.2, "every": 2, "samples": 0})
    run = tunery.resume(job["out"])
    assert [event["step"] for event in run.metrics if event["event"] == "eval"] == [0, 2, 4]


def test_rotation_spares_the_best_checkpoint(job):
    # The loss falls, so with the goal reversed the first evaluation stays the best.
    watch = {"data": job["data"], "every": 2, "best": "loss", "goal": "max", "samples": 0}
    run = tunery.train(**job, steps=9, save={"every": 3, "keep": 1}, eval=watch)
    assert list(run.checkpoints) == [2, 9]
    assert (run.model / "model.safetensors").read_bytes() == (
        run.checkpoint(2) / "model.safetensors"
    ).read_bytes()


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_a_moved_checkpoint_loads_with_its_tokenizer_and_template(job, tmp_path, lora):
    moved = shutil.move(tunery.train(**job, steps=1, lora=lora).checkpoints[1], tmp_path / "moved")
    shutil.rmtree(job["out"])
    assert AutoTokenizer.from_pretrained(moved, local_files_only=True).chat_template == TEMPLATE
    assert AutoModelForCausalLM.from_pretrained(moved).config.model_type == "llama"
    assert {file.suffix for file in Path(moved).rglob("*.*")} == {".json", ".jinja", ".safetensors"}


def test_a_full_disk_is_named_and_the_previous_checkpoint_resumes(job, unbroken, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fill(step):
        if step.number == 3:
            monkeypatch.setattr("tunery.storage.state.save_file", fail)

    with pytest.raises(StorageError, match=r"step-4: the disk is full"):
        tunery.train(**job, steps=6, save={"every": 2}, callbacks=[fill])
    monkeypatch.undo()
    assert [path.name for path in Path(job["out"], "checkpoints").iterdir()] == ["step-2"]
    assert losses(tunery.resume(job["out"])) == unbroken


def test_a_folder_that_holds_a_run_or_a_model_is_never_overwritten(job, tmp_path):
    run = tunery.train(**job, steps=1)
    before = {file: file.read_bytes() for file in run.path.rglob("*") if file.is_file()}
    with pytest.raises(StorageError, match="holds another run"):
        tunery.train(**job, steps=2)
    assert {file: file.read_bytes() for file in run.path.rglob("*") if file.is_file()} == before
    (tmp_path / "mine" / "model").mkdir(parents=True)
    with pytest.raises(StorageError, match="already has model"):
        tunery.train(**job | {"out": tmp_path / "mine"})


def test_two_runs_cannot_share_a_folder(job):
    def intrude(step):
        with pytest.raises(StorageError, match="Another process is training"):
            tunery.resume(job["out"])

    assert len(losses(tunery.train(**job, steps=1, callbacks=[intrude]))) == 1


def test_a_resume_needs_no_data_file_and_warns_of_a_changed_one(job, unbroken, capsys):
    run = tunery.train(**job, steps=6, callbacks=[stop_at(2)])
    write_jsonl(Path(job["data"]), chat_rows(3))
    tunery.resume(run, callbacks=[stop_at(4)])
    assert "has changed since the run began" in capsys.readouterr().err
    Path(job["data"]).unlink()
    assert losses(tunery.resume(run)) == unbroken


def test_a_resume_extends_a_run_but_keeps_what_it_learns_from(job, unbroken):
    run = tunery.train(**job, epochs=1)
    with pytest.raises(SettingError, match="batch_size cannot change"):
        tunery.resume(run, batch_size=2)
    with pytest.raises(SettingError, match="has done 3 steps"):
        tunery.resume(run, steps=2)
    assert losses(tunery.resume(run, steps=6, micro_batch_tokens=20)) == pytest.approx(unbroken, rel=1e-4)
    assert (run.recipe["steps"], run.recipe["epochs"]) == (6, None)


def test_a_key_that_a_resume_clears_takes_its_default(job):
    run = tunery.train(**job, steps=1, callbacks=[stop_at(1)])
    tunery.resume(run, steps=None, lr=None, callbacks=None, trackers=None)
    assert [run.recipe[key] for key in ("steps", "epochs", "lr", "callbacks")] == [None, 1, 2e-4, []]
    assert [event["lr"] for event in run.metrics] == [1e-3, 2e-4, 2e-4]


def test_a_run_reads_its_own_examples_while_the_cache_is_lost(job, unbroken, monkeypatch):
    def spoil(step):  # as a deletion on another machine looks from NFS
        (file,) = Path(os.environ["TUNERY_CACHE"]).rglob("*.arrow")
        with file.open("r+b") as opened:
            opened.write(bytes(file.stat().st_size))

    monkeypatch.setattr("tunery.data.store.store.link_or_copy", shutil.copyfile)
    assert losses(tunery.train(**job, steps=6, callbacks=[spoil])) == unbroken


def test_a_run_of_a_newer_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 99}')
    with pytest.raises(StorageError, match=r"format 99.*Upgrade"):
        tunery.Run(tmp_path)
