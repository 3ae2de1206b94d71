"""A cached model loads whatever is wrong with the hub, which is a small server on this machine."""

import hashlib
import json
import shutil
import threading

import pytest
import torch
from huggingface_hub import constants, snapshot_download
from mock_hub import COMMIT, Handler, serving
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import tunery
from tunery.core.errors import ModelError
from tunery.models.loading.locating import locate
from tunery.models.loading.pretrained import load_model, load_tokenizer


class Hub(Handler):
    """Serves `server.models`, unless `server.trouble` is a status or "silence"."""

    def do_GET(self):
        server, path = self.server, self.path.partition("?")[0]
        server.asked.append(path)
        if server.trouble == "silence":
            server.over.wait(30)
            return
        _, name, *rest = path.removeprefix("/api/models").strip("/").split("/")
        folder = server.models.get(name)
        if server.trouble or folder is None:
            self.answer(server.trouble or 401, **{} if server.trouble else {"X-Error-Code": "RepoNotFound"})
        elif rest[:1] == ["tree"]:
            files = [] if rest[2:] else [file for file in folder.iterdir() if file.is_file()]
            entries = [{"type": "file", "path": f.name, "size": f.stat().st_size, "oid": "0"} for f in files]
            self.answer(200, json.dumps(entries).encode())
        elif path.startswith("/api/"):
            self.answer(200, json.dumps({"id": f"org/{name}", "sha": COMMIT}).encode())
        elif (file := folder / rest[-1]).is_file():
            self.answer(200, file.read_bytes(), ETag=hashlib.sha1(file.read_bytes()).hexdigest())
        else:
            self.answer(404, **{"X-Error-Code": "EntryNotFound"})


@pytest.fixture
def hub(monkeypatch, tmp_path, tiny):
    with serving(Hub, monkeypatch, tmp_path / "hub") as server:
        server.models, server.trouble, server.asked = {"base": tiny()}, None, []
        server.over = threading.Event()
        yield server
        server.over.set()


def break_down(hub, trouble, monkeypatch):
    hub.trouble, hub.asked = trouble, []
    if trouble == "silence":
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.05)


def asked_only_for_commits(hub):
    """Any other request would be retried, or waited for."""
    return not [path for path in hub.asked if "/resolve/" in path or "/tree/" in path]


@pytest.fixture
def adapter(hub, job):
    run = tunery.train(**job | {"model": "org/base"}, lora={"rank": 2}, steps=1)
    hub.models["adapter"] = run.checkpoint()
    return run


@pytest.mark.parametrize(
    ("trouble", "said"), [(429, "HTTP 429"), (503, "HTTP 503"), ("silence", "cannot be reached")]
)
def test_a_cached_adapter_and_its_base_load_with_a_notice(hub, adapter, monkeypatch, capsys, trouble, said):
    snapshot_download("org/adapter")  # which, unlike loading, keeps no note of the files that a model lacks
    break_down(hub, trouble, monkeypatch)
    ref = locate("org/adapter")
    model, expected = (
        load_model(ref, AutoModelForCausalLM),
        AutoModelForCausalLM.from_pretrained(adapter.model),
    )
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert load_tokenizer(ref).chat_template == load_tokenizer(ref.base).chat_template
    notices = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Using the cached")]
    assert [line.split()[5] for line in notices] == ["org/adapter", "org/base"]
    assert all(said in line for line in notices)
    assert asked_only_for_commits(hub)


def test_a_run_with_a_reward_model_trains_resumes_and_exports(hub, job, tiny, tmp_path, monkeypatch):
    hub.models["judge"] = judge = shutil.copytree(tiny(), tmp_path / "judge")
    AutoModelForSequenceClassification.from_pretrained(tiny(), num_labels=1).save_pretrained(judge)
    for name in ("org/base", "org/judge"):
        snapshot_download(name)
    break_down(hub, 429, monkeypatch)
    settings = {"model": "org/base", "method": "grpo", "rewards": ["org/judge"], "max_new_tokens": 2}
    run = tunery.train(**job | settings, lora={"rank": 2}, steps=1)
    assert run.recipe["revision"] == COMMIT
    folder = tunery.export(tunery.resume(run, steps=2), tmp_path / "out", format="adapter")
    assert locate(str(folder)).base.name == "org/base"
    for file in [*folder.iterdir(), *run.model.iterdir()]:
        assert b"snapshots" not in file.read_bytes(), file.name
    assert asked_only_for_commits(hub)


def test_an_outage_after_the_start_does_not_stop_loading(hub, monkeypatch):
    ref = locate("org/base")
    load_model(ref, AutoModelForCausalLM)
    break_down(hub, 429, monkeypatch)
    load_model(ref, AutoModelForCausalLM)
    assert not hub.asked


def test_a_pinned_commit_outlives_its_repository(hub):
    load_model(locate("org/base"), AutoModelForCausalLM)
    hub.models.clear()
    load_model(locate("org/base", COMMIT), AutoModelForCausalLM)
    with pytest.raises(ModelError, match="or a model on the hub"):
        locate("org/base")


def test_what_the_cache_lacks_is_blamed_on_the_outage(hub, monkeypatch):
    break_down(hub, 429, monkeypatch)
    with pytest.raises(ModelError, match=r"not in the cache, and the hub is limiting requests"):
        locate("org/base")
    hub.trouble = None
    locate("org/base")  # fetches the config alone
    hub.trouble = 429
    with pytest.raises(ModelError, match="the cache lacks some of its files"):
        load_model(locate("org/base"), AutoModelForCausalLM)


@pytest.mark.parametrize("edit", [None, "weights", "config"])
def test_a_live_model_keeps_its_hub_id_while_it_is_the_hubs(hub, job, edit):
    live = AutoModelForCausalLM.from_pretrained("org/base")
    live.model.norm.weight.data[0] += edit == "weights"
    live.config.rms_norm_eps *= 1 + (edit == "config")
    run = tunery.train(**job | {"model": live}, lora={"rank": 2}, steps=1)
    config = json.loads((run.checkpoint() / "adapter_config.json").read_text())
    base = (str(run.path / "base"), None) if edit else ("org/base", COMMIT)
    assert (config["base_model_name_or_path"], config["revision"]) == base
    if not edit:
        assert (run.recipe["model"], run.recipe["revision"]) == base and not (run.path / "base").exists()
        assert list(tunery.resume(run, steps=2).checkpoints) == [1, 2]
