"""A run folder of any released format opens whole. The runs in the numbered folders are never edited."""

import json
import shutil
from pathlib import Path

import pytest
from harness import losses
from transformers import AutoTokenizer

import tunery
from tunery.cli.main import main
from tunery.storage.folder import FORMAT

HERE = Path(__file__).parent
RUNS = sorted(path.parent for path in HERE.glob("*/*/run.json"))
QUICK_OR_SLOW = [
    run if run.parent.name == "1" or run.name == "sharded" else pytest.param(run, marks=pytest.mark.slow)
    for run in RUNS
]


def opened(kept, tmp_path):
    """A copy, which finds what it was given, such as a teacher, beside the stored run."""
    run = shutil.copytree(kept, tmp_path / "run")
    recipe = (run / "recipe.yaml").read_text("utf-8")
    (run / "recipe.yaml").write_text(recipe.replace("/runs/given", str(kept.parent / "given")), "utf-8")
    return tunery.Run(run)


def test_every_format_up_to_todays_has_runs():
    assert {run.parent.name for run in RUNS} == {str(number + 1) for number in range(FORMAT)}


@pytest.mark.parametrize("kept", QUICK_OR_SLOW, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_an_old_run_evaluates_exports_and_goes_on_as_it_would_have(kept, tmp_path):
    expected = json.loads((kept.parent / "expected.json").read_text())[kept.name]
    run = opened(kept, tmp_path)
    (found,) = tunery.evaluate(run)
    assert found["metrics"]["holdout/loss"] == pytest.approx(expected["metrics"]["holdout/loss"], rel=1e-4)
    assert found["metrics"].keys() >= expected["metrics"].keys()
    assert AutoTokenizer.from_pretrained(tunery.export(run, to=tmp_path / "export")).pad_token
    assert main(["report", str(run.path)]) == 0
    refused = kept.name in ("classify", "episodes")  # that environment needs a column of a row
    assert main(["chat", str(run.path), "--prompt", "red"]) == (2 if refused else 0)
    assert len(losses(run)) == 2
    assert losses(tunery.resume(run)) == pytest.approx(expected["losses"], rel=1e-3, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kept", RUNS, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_an_old_run_forks_and_restarts(kept, tmp_path):
    expected = json.loads((kept.parent / "expected.json").read_text())[kept.name]
    run = opened(kept, tmp_path)
    fork = tunery.resume(run, out=tmp_path / "fork")
    assert losses(fork) == pytest.approx(expected["losses"], rel=1e-3, abs=1e-5)
    tunery.train(run.path / "recipe.yaml", out=run.path, resume=True, callbacks=[], devices=1)
    assert losses(run) == losses(fork)


@pytest.mark.parametrize("command", ["resume", "eval", "report", "chat", "export --to model"])
def test_every_command_refuses_a_newer_format(command, tmp_path, capsys):
    (tmp_path / "run.json").write_text(json.dumps({"format": FORMAT + 1}))
    assert main([*command.split(), str(tmp_path)]) == 2
    assert f"has format {FORMAT + 1}, and this tunery reads up to {FORMAT}" in capsys.readouterr().err
