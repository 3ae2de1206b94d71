"""Rule 9: whatever happens to a run, what it has learned stays."""

import errno
import json
import os
import shutil
import signal
import sys
import time
from multiprocessing import get_context
from pathlib import Path

import pytest
from cases import CASES
from harness import EXACT, losses, stop_at, terminate_in

import tunery
from tunery.core.errors import ModelError, SettingError, StorageError, TrainingError
from tunery.run.folder.records import amend
from tunery.storage.staging import staged, sweep

forks = pytest.mark.skipif(EXACT["device"] != "cpu" or sys.platform != "linux", reason="forks")


def in_a_fork(work):
    process = get_context("fork").Process(target=work)
    process.start()
    process.join(60)
    process.kill()
    return process.exitcode


def die(*_, **__):
    os.kill(os.getpid(), signal.SIGKILL)


def at(number, action):
    return lambda step: (step.number == number and action()) and None


def hidden(folder):
    return [path.name for path in Path(folder).rglob(".*") if path.name != ".lock"]


@pytest.fixture
def unbroken(job, tmp_path):
    return losses(tunery.train(**job | {"out": tmp_path / "unbroken"}, steps=4))


@pytest.mark.parametrize("method", ["lora", "dpo"])
def test_a_changed_base_is_refused_and_a_moved_one_can_be_named(job, tiny, tmp_path, method):
    first = tunery.train(**job | {"out": tmp_path / "first"}, steps=1)
    settings = job | ({"lora": {"rank": 2}} if method == "lora" else CASES["dpo"](tiny, tmp_path))
    settings |= {"model": first.path, "steps": 4}
    whole = losses(tunery.train(**settings | {"out": tmp_path / "whole"}))
    run = tunery.train(**settings, callbacks=[stop_at(2)])
    tunery.resume(first, steps=2)
    refused = [lambda: tunery.resume(run), lambda: tunery.evaluate(run, data=settings["data"])]
    if method == "lora":
        copied = shutil.copytree(run.checkpoints[2], tmp_path / "copied")
        refused.append(lambda: tunery.export(run, tmp_path / "export"))
        refused.append(lambda: tunery.train(**job | {"model": copied, "out": tmp_path / "third"}))
    for command in refused:
        with pytest.raises(ModelError, match=r"first/model holds another model.*--model FOLDER"):
            command()
    with pytest.raises(SettingError, match="is not the one that it started from"):
        tunery.resume(run, model=first.checkpoints[2])

    again = tunery.export(first, tmp_path / "again", checkpoint=1)
    shutil.rmtree(first.path)
    with pytest.raises(ModelError, match="--model FOLDER"):
        tunery.resume(run)
    assert tunery.evaluate(run, data=settings["data"], model=again)[0]["step"] == 2
    assert tunery.export(run, tmp_path / "export", model=again).is_dir()
    assert losses(tunery.resume(run, model=again)) == whole
    assert tunery.export(run, tmp_path / "later").is_dir()  # the resume has recorded the place


def test_a_base_that_changes_during_the_run_is_not_merged_with(job, tiny, tmp_path):
    base = shutil.copytree(job["model"], tmp_path / "base")
    other = tunery.train(**job | {"out": tmp_path / "other"}, steps=1).model / "model.safetensors"
    swap = at(1, lambda: other.replace(base / "model.safetensors"))
    with pytest.raises(ModelError, match="holds another model"):
        tunery.train(**job | {"model": base}, lora={"rank": 2}, steps=2, callbacks=[swap])
    assert list(tunery.Run(job["out"]).checkpoints) == [2]
    assert tunery.resume(job["out"], model=job["model"]).model.is_dir()


def test_a_run_whose_record_is_deleted_stays_a_run(job, unbroken, capsys):
    delete = at(2, Path(job["out"], "run.json").unlink)
    tunery.train(**job, steps=4, callbacks=[delete])
    assert "run.json was deleted" in capsys.readouterr().err
    assert losses(tunery.resume(job["out"])) == unbroken


def test_a_run_follows_its_folder(job, unbroken, tmp_path):
    move = at(2, lambda: Path(job["out"]).rename(tmp_path / "renamed"))
    run = tunery.train(**job, steps=4, save={"every": 1}, callbacks=[move])
    assert (run.path, list(run.checkpoints), losses(run)) == (tmp_path / "renamed", [3, 4], unbroken)
    assert run.model.is_dir() and not Path(job["out"]).exists()


def test_a_run_whose_folder_is_deleted_still_saves_its_model(job):
    run = tunery.train(**job, steps=3, callbacks=[at(2, lambda: shutil.rmtree(job["out"]))])
    assert (run.model / "model.safetensors").is_file() and list(run.checkpoints) == [3]


def test_a_run_whose_folder_is_deleted_leaves_the_next_run_of_that_name_alone(job):
    def replace():
        shutil.rmtree(job["out"])
        tunery.train(**job, steps=1)

    run = tunery.train(**job, steps=3, callbacks=[at(2, replace)])
    assert (str(run.path), list(run.checkpoints)) == (job["out"] + "-2", [3])
    assert list(tunery.Run(job["out"]).checkpoints) == [1]


def test_a_run_without_a_digest_notices_that_its_base_was_extended(job, tmp_path):
    first = tunery.train(**job | {"out": tmp_path / "first"}, steps=1, lora={"rank": 2}, dropout=0.1)
    run = tunery.train(**job | {"model": first.path}, steps=1, lora={"rank": 2})
    record = json.loads((run.path / "run.json").read_text())
    digest = record.pop("base_digest")
    (run.path / "run.json").write_text(json.dumps(record))
    tunery.resume(first, steps=2)
    with pytest.raises(ModelError, match="holds another model"):
        tunery.resume(run)
    tunery.resume(run, model=tunery.export(first, tmp_path / "again", checkpoint=1))
    assert json.loads((run.path / "run.json").read_text())["base_digest"] == digest


@forks
def test_files_that_a_killed_start_did_not_write_are_never_cleared(job, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("tunery.commands.train.assemble", die)
        assert in_a_fork(lambda: tunery.train(**job)) == -signal.SIGKILL
    (mine := Path(job["out"], "data.json")).write_text("mine")
    with pytest.raises(StorageError, match=r"already has data.json"):
        tunery.train(**job)
    assert mine.read_text() == "mine"


def test_a_resume_says_that_a_reward_model_has_changed(tiny, tmp_path, capsys):
    judge = tunery.train(**CASES["reward"](tiny, tmp_path), **EXACT, steps=1, out=tmp_path / "judge")
    settings = grpo(tiny, tmp_path, lambda: None) | {"rewards": [str(judge.path)], "callbacks": [stop_at(1)]}
    run = tunery.train(**settings | {"steps": 2})
    tunery.resume(judge, steps=2)
    tunery.resume(run)
    assert "judge/model has changed" in capsys.readouterr().err


def grpo(tiny, tmp_path, misbehave, wrap=lambda function: function):
    """Its reward misbehaves from the third step on."""
    done = []

    def reward(prompts, completions):
        if len(done) >= 2:
            misbehave()
        return [float(len(text)) for text in completions]

    settings = CASES["grpo"](tiny, tmp_path) | EXACT | {"rollout": {"group": 2}, "batch_size": 4, "steps": 4}
    return settings | {"rewards": [wrap(reward)], "callbacks": [done.append], "out": tmp_path / "run"}


def awaited(function):
    async def reward(prompts, completions):
        return function(prompts, completions)

    return reward


@pytest.mark.parametrize("wrap", [lambda function: function, awaited], ids=["plain", "async"])
def test_a_reward_that_exits_is_named_and_the_steps_are_saved(tiny, tmp_path, wrap):
    with pytest.raises(TrainingError, match=r"reward reward called sys.exit\(0\), on line \d+"):
        tunery.train(**grpo(tiny, tmp_path, lambda: sys.exit(0), wrap))
    assert list(tunery.Run(tmp_path / "run").checkpoints) == [2]


def test_a_callback_that_exits_is_obeyed_after_a_save(job, capsys):
    with pytest.raises(SystemExit, match="7"):
        tunery.train(**job, steps=4, callbacks=[at(2, lambda: sys.exit(7))])
    assert "called sys.exit()" in capsys.readouterr().err
    assert list(tunery.Run(job["out"]).checkpoints) == [2]


def test_any_error_between_updates_saves_the_steps_but_one_inside_does_not(job, tmp_path, monkeypatch):
    def broken(name):
        return [at(2, lambda: monkeypatch.setattr(name, lambda *_: 1 / 0))]

    evaluated = {"holdout": 0.2, "every": 3, "samples": 0}
    with pytest.raises(ZeroDivisionError):
        tunery.train(**job, steps=4, eval=evaluated, callbacks=broken("tunery.run.trainer.Evaluator.run"))
    assert list(tunery.Run(job["out"]).checkpoints) == [3]
    with pytest.raises(ZeroDivisionError):
        tunery.train(**job | {"out": tmp_path / "b"}, steps=4, callbacks=broken("torch.optim.AdamW.step"))
    assert not tunery.Run(tmp_path / "b").checkpoints


def hang():
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(50)


@forks
def test_a_rewards_child_can_be_terminated_without_stopping_the_run(tiny, tmp_path):
    def child():
        (process := get_context("fork").Process(target=time.sleep, args=[50])).start()
        time.sleep(0.1)
        process.terminate()
        process.join()
        assert process.exitcode == -signal.SIGTERM

    assert len(losses(tunery.train(**grpo(tiny, tmp_path, child)))) == 4


def test_sigterm_interrupts_a_reward_that_hangs(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("tunery.run.signals._PATIENCE", 0.05)
    with pytest.raises(SystemExit, match="143"):
        tunery.train(**grpo(tiny, tmp_path, hang))
    assert "the reward reward is interrupted" in capsys.readouterr().err
    assert list(tunery.Run(tmp_path / "run").checkpoints) == [2]


@forks
def test_sigterm_ends_a_reward_that_swallows_everything(tiny, tmp_path, monkeypatch):
    def for_ever():
        while True:
            try:  # noqa: SIM105
                hang()
            except BaseException:
                pass

    monkeypatch.setattr("tunery.run.signals._PATIENCE", 0.05)
    settings = grpo(tiny, tmp_path, for_ever)
    assert in_a_fork(lambda: tunery.train(**settings)) == 143
    assert list(tunery.Run(tmp_path / "run").checkpoints) == [2]


def test_a_late_evaluation_leaves_the_checkpoints_weights_in_place(job, monkeypatch):
    terminate_in(2, monkeypatch)
    with pytest.raises(SystemExit):
        tunery.train(**job, steps=2, eval={"holdout": 0.2, "best": "loss", "samples": 0})
    folder = tunery.Run(job["out"]).checkpoints[2]
    with (folder / "model.safetensors").open("rb") as before:
        tunery.resume(job["out"])
        assert os.path.samestat(os.fstat(before.fileno()), (folder / "model.safetensors").stat())
    assert json.loads((folder / "state/state.json").read_text())["best"]["step"] == 2


@forks
def test_a_folder_that_is_killed_between_its_two_moves_comes_back(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/weights").write_text("old")

    def replace():
        with staged(tmp_path / "model") as stage:
            stage.mkdir()
            Path.replace = die

    assert in_a_fork(replace) == -signal.SIGKILL
    sweep(tmp_path)
    assert (tmp_path / "model/weights").read_text() == "old" and not hidden(tmp_path)


@pytest.mark.parametrize("listed", [True, False], ids=["listed", "from the first release"])
def test_any_cut_or_missing_file_is_named_and_the_checkpoint_before_is_used(job, tmp_path, capsys, listed):
    run = tunery.train(**job, steps=2, save={"every": 1})
    last = run.checkpoints[2]
    if not listed:
        state = json.loads((last / "state/state.json").read_text())
        del state["files"]
        (last / "state/state.json").write_text(json.dumps(state))
    files = [file for file in last.iterdir() if file.is_file()]
    assert len(files) == 6
    for file in files:
        whole = file.read_bytes()
        for cut in (None, 0, len(whole) // 2):
            file.unlink()
            if cut is not None:
                file.write_bytes(whole[:cut])
            assert tunery.Run(run).checkpoint("last").name == "step-1"
            assert str(file) in capsys.readouterr().err
            with pytest.raises(StorageError, match=file.name):
                run.checkpoint(2)
            file.write_bytes(whole)
    (last / "generation_config.json").write_text("{}")  # edited on purpose
    assert run.checkpoint("last") == last


@pytest.mark.parametrize("name", ["chat_template.jinja", "state/tensors.safetensors", "state/state.json"])
def test_a_resume_sets_a_damaged_checkpoint_aside(job, unbroken, capsys, name):
    run = tunery.train(**job, steps=4, save={"every": 1}, callbacks=[stop_at(3)])
    os.truncate(run.checkpoints[3] / name, 20)
    assert losses(tunery.resume(run)) == unbroken
    assert f"step-3/{name} is truncated" in capsys.readouterr().err
    assert (run.path / "checkpoints/damaged-1-step-3/model.safetensors").is_file()


def test_a_run_without_a_whole_checkpoint_does_not_start_over_its_model(job):
    run = tunery.train(**job, steps=1)
    shutil.rmtree(run.checkpoints[1] / "state")
    with pytest.raises(StorageError, match=r"state.json is missing.*--model"):
        tunery.resume(run, steps=2)
    shutil.rmtree(run.path / "checkpoints")
    with pytest.raises(StorageError, match="checkpoints are gone"):
        tunery.resume(run, steps=2)


def test_a_resume_goes_on_without_a_damaged_best(job, capsys):
    watch = {"data": job["data"], "every": 1, "best": "loss", "goal": "max", "samples": 0}
    run = tunery.train(**job, steps=4, eval=watch, callbacks=[stop_at(3)])
    (run.checkpoints[1] / "model.safetensors").unlink()
    assert tunery.resume(run).checkpoint("best").name == "step-3"
    assert "of step 1, is gone" in capsys.readouterr().err


@forks
@pytest.mark.parametrize(
    "where",
    ["data.store.store.Store.link", "run.folder.records._write_recipe", "run.folder.records.versions"],
)
def test_the_same_command_works_after_a_kill_or_a_full_disk_at_the_start(job, monkeypatch, where):
    def full(*_):
        raise StorageError(os.strerror(errno.ENOSPC))

    out = Path(job["out"])
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    with monkeypatch.context() as patch:
        patch.setattr(f"tunery.{where}", die)
        assert in_a_fork(lambda: tunery.train(**job, steps=1)) == -signal.SIGKILL
        with pytest.raises(StorageError, match="give its command again"):
            tunery.resume(out)
        patch.setattr(f"tunery.{where}", full)
        with pytest.raises(StorageError, match="No space"):
            tunery.train(**job, steps=1)
    assert {path.name for path in out.iterdir()} - {".lock"} == {"notes.txt"}
    assert len(losses(tunery.train(**job, steps=1))) == 1 and not hidden(out)


@pytest.mark.parametrize("command", ["evaluate", "export"])
def test_a_checkpoint_that_is_being_read_is_not_rotated_away(job, tmp_path, monkeypatch, command):
    from tunery.run import job as module

    run = tunery.train(**job, steps=4, save={"every": 1, "keep": 1}, callbacks=[stop_at(1)])
    amend(run, final_steps=[])  # as if a signal had stopped it
    job_of = module.job_of

    def meanwhile(*arguments):
        monkeypatch.setattr(module, "job_of", job_of)
        assert list(tunery.resume(run.path, callbacks=[stop_at(3)]).checkpoints) == [1, 3]
        return job_of(*arguments)

    monkeypatch.setattr(module, "job_of", meanwhile)
    if command == "evaluate":
        assert tunery.evaluate(run, data=job["data"])[0]["step"] == 1
    else:
        weights = tunery.export(run, tmp_path / "export") / "model.safetensors"
        assert weights.read_bytes() == (run.checkpoints[1] / "model.safetensors").read_bytes()
    assert list(tunery.resume(run).checkpoints) == [3, 4]


@forks
def test_an_export_clears_what_a_killed_one_left_and_not_what_a_live_one_writes(job, tmp_path, monkeypatch):
    run, folder = tunery.train(**job, steps=1), tmp_path / "exports"
    with monkeypatch.context() as patch:
        patch.setattr("tunery.exports.formats.Merged.reload", die)
        assert in_a_fork(lambda: tunery.export(run, folder / "a")) == -signal.SIGKILL
    assert hidden(folder)
    with staged(folder / "live") as stage:
        stage.write_text("under way")
        tunery.export(run, folder / "b")
    assert sorted(path.name for path in folder.iterdir()) == ["b", "live"]


@pytest.mark.parametrize("recorded", [True, False], ids=["recorded", "from the first release"])
def test_extending_a_finished_run_says_what_changes_and_keeps_its_end(job, capsys, recorded):
    run = tunery.train(**job | {"schedule": "linear", "warmup": 0}, steps=2, save={"every": 1, "keep": 1})
    if not recorded:
        record = json.loads((run.path / "run.json").read_text())
        del record["final_steps"]
        (run.path / "run.json").write_text(json.dumps(record))
    capsys.readouterr()
    tunery.resume(run, steps=5, callbacks=[stop_at(3)])
    said = capsys.readouterr().err.partition("Training")[0]
    assert "model/ will then be replaced" in said and "stays: checkpoints/step-2" in said
    assert "from 0.0005 to 0.0006" in said
    assert list(tunery.resume(run).checkpoints) == [2, 3, 5]
    assert "rate" not in capsys.readouterr().err
