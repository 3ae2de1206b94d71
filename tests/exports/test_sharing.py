"""The model card, and pushing to a stand-in for the Hub on loopback."""

import base64
import json
import shlex
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import yaml
from cases.preferences import pair_rows
from huggingface_hub import ModelCard, constants
from markdown_it import MarkdownIt
from tiny_models import chat_rows
from transformers import AutoModelForCausalLM, AutoTokenizer

import tunery
from tunery.core.errors import SettingError, StorageError
from tunery.exports.card import Card
from tunery.exports.hub import upload
from tunery.models.loading import locating
from tunery.models.loading.hub import Pinned

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        if "/tree/" in self.path:
            self.answer([{"type": "file", "path": name, "size": 1, "oid": "0"} for name in self.server.files])
        else:
            self.answer({"name": "ada"}, "whoami")

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        address = f"{constants.ENDPOINT}/ada/model"
        if self.path == "/api/repos/create":
            self.server.created.append(json.loads(body))
            self.answer({"url": address}, "create")
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            self.answer(
                {"files": [{**file, "uploadMode": "regular", "shouldIgnore": False} for file in files]}
            )
        elif "/commit/" in self.path:
            self.server.commits += 1
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    self.server.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del self.server.files[line["value"]["path"]]
            self.answer({"commitUrl": f"{address}/commit/{COMMIT}", "commitOid": COMMIT})
        else:
            self.answer({})

    def answer(self, content, request=""):
        refused = request == self.server.refuses
        self.send_response(403 if refused else 200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"error": "Not allowed"} if refused else content).encode())


@pytest.fixture
def hub(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.created, server.files, server.refuses, server.commits = [], {}, None, 0
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "for-the-stand-in")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_push_makes_a_private_repository_that_loads(lora_run, tmp_path, hub):
    folder = tunery.export(lora_run, tmp_path / "out", push="model")
    assert [(r["organization"], r["name"], r["visibility"]) for r in hub.created] == [
        ("ada", "model", "private")
    ]
    assert hub.files == {path.name: path.read_bytes() for path in folder.iterdir()}
    assert b"from_pretrained('ada/model')" in hub.files["README.md"]
    assert AutoTokenizer.from_pretrained(folder).chat_template
    assert AutoModelForCausalLM.from_pretrained(folder).can_generate()


MINE = [
    *(".gitattributes", "LICENSE", "notes.json", "old.gguf", "tokenizer.model", "pytorch_model.bin"),
    *("value_head.safetensors", "step-1/adapter_config.json", "step-1/model.safetensors"),
]
ADAPTER = ["adapter_config.json", "adapter_model.safetensors", "head_config.json"]
SHARDS = [*(f"model-0000{n}-of-00002.safetensors" for n in (1, 2)), "model.safetensors.index.json"]
PROMPTING = ["additional_chat_templates/tool_use.jinja", "chat_template.json", "special_tokens_map.json"]


@pytest.mark.parametrize("stale", [ADAPTER, SHARDS, PROMPTING], ids=["adapter", "shards", "prompting"])
def test_a_push_removes_what_would_shadow_it_and_nothing_else(lora_run, tmp_path, hub, capsys, stale):
    hub.files |= dict.fromkeys([*MINE, *stale, "config.json"], b"old")
    folder = tunery.export(lora_run, tmp_path / "out", push="ada/model")
    assert hub.files == dict.fromkeys(MINE, b"old") | {p.name: p.read_bytes() for p in folder.iterdir()}
    assert hub.commits == 1
    assert f"with this model: {', '.join(stale)}. " in capsys.readouterr().err


def test_an_adapter_takes_the_place_of_a_whole_model_and_a_gguf_of_nothing(hub, tmp_path):
    whole = ["config.json", "model.safetensors", "chat_template.jinja"]
    hub.files |= dict.fromkeys([*MINE, *whole], b"old")
    upload("ada/model", {"new.gguf": b"new"}, tmp_path, "GGUF")
    assert set(hub.files) == {*MINE, *whole, "new.gguf"}
    upload("ada/model", dict.fromkeys(ADAPTER, b"{}"), tmp_path, "Adapter")
    assert set(hub.files) == {*MINE, *ADAPTER, "new.gguf"}


def test_a_gguf_push_takes_its_modelfile_and_a_card_but_no_neighbour(lora_run, tmp_path, hub):
    (tmp_path / "diary.txt").write_text("mine")
    tunery.export(lora_run, tmp_path / "out.gguf", push="ada/model")
    assert set(hub.files) == {"out.gguf", "out.Modelfile", "README.md"}


def test_a_failed_push_keeps_the_export(lora_run, tmp_path, hub):
    hub.refuses = "whoami"
    with pytest.raises(StorageError, match="hf auth login"):
        tunery.export(lora_run, tmp_path / "out", push="ada/model")
    assert not list(tmp_path.iterdir())
    hub.refuses = "create"
    folder = tmp_path / "it's $HOME; out"
    with pytest.raises(StorageError) as caught:
        tunery.export(lora_run, folder, push="ada/model")
    command = shlex.split(str(caught.value).split("`")[1])
    assert command == ["hf", "upload", "--private", "ada/model", str(folder)]
    assert (folder / "model.safetensors").is_file()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"push": "a/b/c"}, "OWNER/NAME"), ({"push": "ada/model", "format": "adapter"}, "base is a folder")],
)
def test_a_push_that_cannot_work_is_refused_first(lora_run, tmp_path, hub, options, message):
    with pytest.raises(SettingError, match=message):
        tunery.export(lora_run, tmp_path / "out", **options)
    assert not hub.created
    assert not list(tmp_path.iterdir())


def test_an_adapter_of_a_hub_model_pins_its_commit(trained, base, tmp_path, hub, monkeypatch):
    cached = tmp_path / "cache" / "models--ada--tiny"
    shutil.copytree(base("llama"), cached / "snapshots" / COMMIT)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(COMMIT)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cached.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    folder = tunery.export(trained("ada/tiny", lora={"rank": 2}), tmp_path / "out", format="adapter")
    config = json.loads((folder / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("ada/tiny", COMMIT)
    front = ModelCard.load(folder / "README.md").data
    assert (front.base_model, front.base_model_relation, front.library_name) == (
        "ada/tiny",
        "adapter",
        "peft",
    )


def test_an_adapter_that_went_through_two_runs_is_pushed_for_the_hubs_base(base, tmp_path, hub, monkeypatch):
    cached = tmp_path / "cache" / "models--ada--tiny"
    shutil.copytree(base("llama"), cached / "snapshots" / COMMIT)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(COMMIT)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cached.parent))
    monkeypatch.setattr(locating, "pin", lambda *_: Pinned(COMMIT, str(cached / "snapshots" / COMMIT)))
    usual = {"steps": 1, "lora": True, "device": "cpu"}
    sft = tunery.train(model="ada/tiny", data=chat_rows(2), out=tmp_path / "sft", **usual)
    dpo = tunery.train(model=sft.checkpoint(), data=pair_rows(2), out=tmp_path / "dpo", **usual)
    folder = tunery.export(dpo, tmp_path / "out", format="adapter", push="ada/tuned")
    config, card = json.loads(hub.files["adapter_config.json"]), ModelCard.load(folder / "README.md")
    assert (config["base_model_name_or_path"], config["revision"]) == ("ada/tiny", COMMIT)
    assert (card.data.base_model, card.data.base_model_relation) == ("ada/tiny", "adapter")
    assert "for ada/tiny that continues the adapter of an earlier run" in card.text
    assert not any(str(tmp_path).encode() in content for content in hub.files.values())


def blocks(card):
    return {token.info: token.content for token in MarkdownIt().parse(card.text) if token.type == "fence"}


def test_the_card_has_working_code_and_no_path_or_secret(trained, base, tmp_path, monkeypatch, capsys):
    secret, system = "hf_" + "x" * 34, "/brief ```\n</pre><script>"
    run = trained(base("llama"), lora={"rank": 2}, system=system, template_args={"note": secret})
    folder = tunery.export(run, tmp_path / "out")
    for file in folder.iterdir():
        assert str(tmp_path.parent).encode() not in file.read_bytes(), file.name
        assert secret.encode() not in file.read_bytes(), file.name
    card = ModelCard.load(folder / "README.md")
    assert (card.data.base_model, card.data.pipeline_tag) == (None, "text-generation")
    assert "<script>" not in MarkdownIt().render(card.text)
    settings = yaml.safe_load(blocks(card)["yaml"])
    assert (settings["data"], settings["system"]) == ([{"path": "rows.jsonl"}], system)
    monkeypatch.chdir(tmp_path)
    exec(blocks(card)["python"], {})
    assert f"{system}<|im_end|>\n<|im_start|>user\nHello" in capsys.readouterr().out


def test_the_code_on_an_adapters_card_stops_at_a_new_end_token(
    trained, base, new_end, tmp_path, monkeypatch, capsys
):
    run = trained(base("llama"), lora={"rank": 8, "train": []}, **new_end)
    card = ModelCard.load(tunery.export(run, tmp_path / "out", format="adapter") / "README.md")
    monkeypatch.chdir(tmp_path)
    exec(blocks(card)["python"].replace("Hello", "Say one"), {})
    assert capsys.readouterr().out.endswith("assistant\ncat<|done|>\n")


def test_the_card_compares_the_exported_step_with_the_untrained_model():
    name = "<b>a|b</b>\n[c](d)/loss"
    events = [{"event": "eval", "step": step, "metrics": {name: 3.0 - step}} for step in range(3)]
    events.append({"event": "train", "step": 1, "loss": 0.25})
    settings = {"model": "C:\\Users\\ada\\base", "method": "sft"}
    card = Card("*out*\x1b", "hf", "AutoModelForCausalLM", {}, False, None, settings, 1, events)
    text = card.render("the same", [])
    page = (
        MarkdownIt().enable("table").render(text).replace(' style="text-align:right"', "").replace("\n", "")
    )
    assert "<td>&lt;b&gt;a|b&lt;/b&gt; [c](d)/loss</td><td>3</td><td>2</td>" in page
    assert "<td>training loss</td><td></td><td>0.25</td>" in page
    assert "<h1>*out*\\x1b</h1>" in page
    assert "ada" not in page


def test_the_card_tells_of_remote_code_and_of_a_start_from_random_weights():
    settings = {"model": "ada/tiny", "method": "text", "from_scratch": True, "trust_remote_code": True}
    card = ModelCard(
        Card("out", "hf", "AutoModelForCausalLM", {}, False, "ada/tiny", settings, 1, []).render("", [])
    )
    assert card.data.base_model is None and "fine-tune" not in card.text
    assert blocks(card)["python"].count("from_pretrained('out', trust_remote_code=True)") == 2
