import json
import os
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import transformers
from tiny_models import TEMPLATE, chat_rows, write_jsonl

import tunery
from tunery.run.folder.records import amend

KEY = "0123456789abcdef" * 2 + "01234567"


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    """Every SDK works offline, in this test's folder, with a key that must not reach the run folder."""
    for name in list(os.environ):
        if name.startswith(("WANDB_", "CLEARML_", "TRAINS_", "MLFLOW_", "DVC", "HF_DVCLIVE", "HF_MLFLOW")):
            monkeypatch.delenv(name)
    home = tmp_path / "home"
    home.mkdir()
    variables = {
        **dict.fromkeys(("HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "TMPDIR"), home),
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_SILENT": "true",
        "WANDB_API_KEY": KEY,
        "CLEARML_OFFLINE_MODE": "1",
        "CLEARML_CACHE_DIR": tmp_path / "clearml",
        "CLEARML_API_ACCESS_KEY": KEY,
        "CLEARML_API_SECRET_KEY": KEY,
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path / 'mlflow.db'}",
        "MLFLOW_TRACKING_TOKEN": KEY,
        "DVC_NO_ANALYTICS": "1",
        "DVC_STUDIO_OFFLINE": "true",
        "DVC_SITE_CACHE_DIR": home / "dvc",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(tempfile, "tempdir", str(home))
    monkeypatch.chdir(tmp_path)
    # Some SDKs close every log handler, and absl's (rouge-score imports it) would close pytest's stream.
    if absl := sys.modules.get("absl.logging"):
        monkeypatch.setattr(absl.get_absl_handler().python_handler, "stream", sys.__stderr__)


@pytest.fixture
def recipe(tiny, tmp_path):
    """Four steps, with a checkpoint and an evaluation after every second one."""
    rows = [{"prompt": "Say <b>кот</b>", "completion": "a\nb"}, *chat_rows(3)]
    data = str(write_jsonl(tmp_path / "rows.jsonl", rows))
    held = str(write_jsonl(tmp_path / "held.jsonl", [row | {"prompt": row["prompt"] + "!"} for row in rows]))
    return {
        "model": str(tiny()),
        "data": data,
        "out": str(tmp_path / "runs" / "my run"),
        "steps": 4,
        "batch_size": 2,
        "lr": 1e-2,
        "max_new_tokens": 4,
        "save": {"every": 2, "keep": 1},
        "eval": {"data": {"held": held}, "every": 2},
    }


@pytest.fixture
def broken_run(recipe, capsys):
    """Stop after step 2, move the folder, and resume. Returns the folder's new place."""

    def run(warning=None, **keys):
        def stop(step):
            return "stop" if step.number == 2 else None

        tunery.train(**{**recipe, **keys}, callbacks=[stop])
        folder = Path(recipe["out"]).rename(Path(recipe["out"]).with_name("moved"))
        amend(tunery.Run(folder), final_steps=[])  # uploads must outlive their checkpoint, so let it go
        tunery.resume(folder, callbacks=[])
        # A tracker's failures become warnings, so a test would not see them otherwise.
        warnings = {line for line in capsys.readouterr().err.splitlines() if line.startswith("Warning: ")}
        assert warnings == ({f"Warning: {warning}"} if warning else set())
        assert not (folder / "checkpoints" / "step-2").exists(), "rotation should have deleted it"
        assert not [
            path for path in folder.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()
        ]
        assert not list(folder.glob("trackers/.*")), "snapshots were left behind"
        return folder

    return run


@pytest.fixture
def losses():
    def read(folder):
        events = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        found = [(e["step"], pytest.approx(e["loss"])) for e in events if e["event"] == "train"]
        assert [step for step, _ in found] == [1, 2, 3, 4]
        return found

    return read


@pytest.fixture
def check_models():
    """A checkpoint and the final model each load, with their tokenizer, from what a tracker holds."""

    def logits(folder):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, local_files_only=True)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, local_files_only=True)
        assert tokenizer.chat_template == TEMPLATE
        return model(tokenizer("Say red", return_tensors="pt").input_ids).logits

    def check(run, checkpoint, final):
        assert not (Path(checkpoint) / "state").exists()
        assert torch.equal(logits(final), logits(run / "model"))
        assert not torch.allclose(logits(checkpoint), logits(final))

    return check
