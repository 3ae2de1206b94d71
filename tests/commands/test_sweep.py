"""A sweep's runs are ordinary ones, scored on the same rows, and the same command always goes on."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from harness import losses
from tiny_models import chat_rows, write_jsonl

import tunery
from tunery.cli.flags import parse_vary
from tunery.cli.main import main
from tunery.core.errors import SettingError, StorageError, TrainingError, TuneryError
from tunery.devices.team import Team
from tunery.settings.grid import combinations


@pytest.fixture
def job(job):
    return job | {"steps": 4, "eval": {"holdout": 0.25, "samples": 0}}


@pytest.fixture
def started(monkeypatch):
    """Runs train in this process, as starting one takes longer than any of them."""
    names = []

    def one_by_one(works, devices):
        errors = {}
        for name, work in works.items():
            names.append(name)
            try:
                work(Team())
            except TuneryError as error:
                errors[name] = str(error)
        return errors

    monkeypatch.setattr("tunery.commands.sweep.side_by_side", one_by_one)
    return names


def flags(settings):
    return [f"--{key}={json.dumps(v) if isinstance(v, dict) else v}" for key, v in settings.items()]


def final_loss(run):
    return [event for event in tunery.Run(run).metrics if event["event"] == "eval"][-1]["metrics"][
        "holdout/loss"
    ]


def test_runs_are_ranked_past_a_failure_and_only_that_is_tried_again(job, started, capsys, tmp_path):
    (hook := tmp_path / "hook.py").write_text(
        "def hook(step):\n    assert step.metrics['lr'] < 1, 'too fast'"
    )
    job["callbacks"] = f"{hook}:hook"
    command = ["sweep", *flags(job), "--vary", "lr=0,2,1e-2"]
    assert main(command) == 0
    table = capsys.readouterr().out
    assert re.search(r"1 +0.01 .* finished.*2 +0 .* finished.*failed.*too fast", table, re.S)
    rows = json.loads(Path(job["out"], "sweep.json").read_text())
    assert [row["score"] for row in rows] == [*(final_loss(row["run"]) for row in rows[:2]), None]
    assert "lr=0.01" in Path(job["out"], "report.html").read_text()

    started.clear()
    assert tunery.sweep(**job, vary={"lr": [0.01, 2, 0.0]})[:2] == rows[:2]
    assert started == [rows[2]["name"]]


def test_new_runs_are_not_ranked_with_earlier_ones_of_another_kind(job, started, tmp_path):
    dev = write_jsonl(tmp_path / "dev.jsonl", chat_rows(2))
    job |= {"steps": 2, "warmup": 1, "eval": {"data": dev, "samples": 0}}
    tunery.sweep(**job, vary={"lr": [0.01]})
    others = [(key, {k: v for k, v in job.items() if k != key}) for key in ("warmup", "steps")]
    others += [("warmup", job | {"warmup": 2}), ("steps", job | {"steps": 1})]
    others += [("eval.metrics", job | {"eval.metrics": "exact_match"}), ("eval.data", job)]
    write_jsonl(dev, chat_rows(3))
    for key, settings in others:
        with pytest.raises(SettingError, match=f"trained with other {key}"):
            tunery.sweep(**settings, vary={"lr": [0.01, 0.02]})


def test_hopeless_runs_stop_and_the_winner_is_the_run_it_would_be_alone(job, started, tmp_path):
    rows = tunery.sweep(**job, vary={"lr": [0, 1e-2, 1e-4]}, stop_early=True)
    found = [(row["settings"]["lr"], row["status"], row["step"]) for row in rows]
    assert found == [(1e-2, "finished", 4), (1e-4, "stopped", 2), (0, "stopped", 1)]
    alone = tunery.train(**job | {"lr": 1e-2, "out": tmp_path / "alone"})
    assert losses(tunery.Run(rows[0]["run"])) == losses(alone)
    started.clear()
    assert tunery.sweep(**job, vary={"lr": [0, 1e-2, 1e-4]}, stop_early=True) == rows
    assert not started


@pytest.mark.slow
def test_a_stopped_run_goes_on_if_the_leader_fails(job, started):
    def fail(step):
        assert step.number < 3 or step.metrics["lr"] < 1e-2

    rows = tunery.sweep(**job, callbacks=[fail], vary={"lr": [1e-2, 1e-4]}, stop_early=True)
    assert [(row["settings"]["lr"], row["status"]) for row in rows] == [(1e-4, "finished"), (1e-2, "failed")]
    with pytest.raises(TrainingError, match="Every run failed"):
        tunery.sweep(**job, callbacks=[fail], vary={"lr": [2e-2]})


def test_seeds_share_their_held_out_rows(job, started):
    runs = [tunery.Run(row["run"]) for row in tunery.sweep(**job | {"steps": 1}, vary={"seed": [1, 2]})]
    assert np.array_equal(*(np.load(run.path / "examples/holdout-0.npy") for run in runs))
    assert losses(runs[0]) != losses(runs[1])


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        ({"lr": [1e-3, -1]}, "With lr=-1: lr"),
        ({"lr": [1e-3, "0.001"]}, "twice"),
        ({"lr": 1e-3}, "list of values"),
        ({"lrr": [1]}, "Unknown setting"),
        ({"out": ["a"]}, "cannot be varied"),
        ({"lora.targets": ["q_proj", "nothing"]}, "no layer 'nothing'"),
        ({"eval.best": ["loss", "nothing"]}, "not measured"),
        ({"eval.holdout": [0.2, 0.5]}, "different rows"),
        ({"data.limit": [8, 12]}, "different rows"),
    ],
)
def test_every_combination_is_checked_before_the_first_runs(job, started, no_weights, vary, message):
    with pytest.raises(SettingError, match=message):
        tunery.sweep(**job, vary=vary)
    assert not Path(job["out"]).exists()


def test_any_values_give_safe_and_distinct_folders():
    values = ["../../x", "a/b", "a-b", "A-b", "", "..", "null", None, "é" * 500, "é" * 501, "x\n$(y)", "a."]
    values += ["https://me:word@example.org/x"]
    grid = combinations({"model": "m", "data": "d", "out": "s"}, {"system": values})
    assert len({one.name.lower() for one in grid}) == len(values)
    assert all(re.fullmatch(r"system=[\w.-]{,90}(?<!\.)", one.name, re.A) for one in grid)
    assert "word" not in repr([(one.name, one.values) for one in grid])


def test_commas_inside_brackets_and_quotes_part_nothing():
    given = ["betas=[0.9,0.99],[0.8,0.9]", "system=it's short,'one, two',null,\"\"", "batch-size=2, 4"]
    assert parse_vary(given) == {
        "betas": [[0.9, 0.99], [0.8, 0.9]],
        "system": ["it's short", "one, two", None, ""],
        "batch_size": ["2", "4"],
    }
    for wrong in (["lr"], ["lr=1,,2"], ["=1"], ["lr=1", "lr=2"]):
        with pytest.raises(SettingError, match="--vary"):
            parse_vary(wrong)


def test_a_run_folder_is_no_place_for_a_sweep(job, run):
    with pytest.raises(StorageError, match="holds a run"):
        tunery.sweep(**job | {"out": run.path}, vary={"lr": [1e-3]})


@pytest.mark.parametrize("name", ["report.html", "sweep.json"])
def test_a_sweep_replaces_no_file_of_the_users(job, tmp_path, capsys, name):
    (tmp_path / name).write_text('{"mine": 1}')
    assert main(["sweep", *flags(job | {"out": tmp_path}), "--vary=lr=1,2", "--stop_early"]) == 2
    assert "a folder of its own" in " ".join(capsys.readouterr().err.split())


HOOK = """
import os, pathlib, signal, time

def hook(step):
    here = pathlib.Path(__file__).parent
    if step.number == 2 and not (here / "free").exists():
        (here / f"waiting-{os.getpid()}").touch()
        time.sleep(300)
    if step.metrics["lr"] == 0:
        os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="signals")
def test_side_by_side_through_a_kill_of_the_sweep_and_of_a_run(job, tmp_path):
    (tmp_path / "hook.py").write_text(HOOK)
    settings = job | {"device": "cpu", "devices": 2, "callbacks": f"{tmp_path}/hook.py:hook"}
    command = [sys.executable, "-m", "tunery", "sweep", *flags(settings), "--vary", "lr=0.01,0.001"]
    with subprocess.Popen(command) as process:
        while len(list(tmp_path.glob("waiting-*"))) < 2 and process.poll() is None:
            time.sleep(0.1)
        process.terminate()
    assert process.returncode == 143
    saved = [max(tunery.Run(run).checkpoints) for run in Path(job["out"]).glob("lr=*")]
    assert saved == [2, 2]
    assert len(list(Path(os.environ["TUNERY_CACHE"], "data").glob("*/*.arrow"))) == 1
    (tmp_path / "free").touch()
    rows = tunery.sweep(**settings, vary={"lr": [0, 0.01]})
    assert [row["status"] for row in rows] == ["finished", "failed"]
    assert "SIGKILL" in rows[1]["error"]
    alone = tunery.train(**job | {"device": "cpu", "lr": 0.01, "out": tmp_path / "alone"})
    assert losses(tunery.Run(rows[0]["run"])) == losses(alone)


def test_runs_with_an_earlier_default_kl_penalty_are_not_ranked_with_new_ones(job, started):
    settings = job | {"method": "grpo", "rewards": ["chrf"], "steps": 1, "max_new_tokens": 2}
    tunery.sweep(vary={"lr": [1e-3]}, kl=0.04, **settings)
    with pytest.raises(SettingError, match=r"other kl.coefficient \(0.04\)"):
        tunery.sweep(vary={"lr": [1e-3, 1e-2]}, **settings)
