"""An export that is wrong is not published, and nothing else is touched."""

import errno

import pytest
import torch

import tunery
from tunery.core.errors import ModelError, SettingError, StorageError
from tunery.exports import formats, gguf_model
from tunery.storage.models import write_model


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda model, _: model.model.norm.weight.data.mul_(1.001),
            "logits differ by .*, and fp32 allows 1e-04",
        ),
        (lambda model, _: model.model.norm.weight.data.fill_(torch.nan), "norm.weight is not finite"),
        (lambda _, tokenizer: setattr(tokenizer, "chat_template", "{{ messages }}"), "other prompt ids"),
        (lambda model, _: setattr(model.generation_config, "eos_token_id", 7), r"stops at the ids \[7\]"),
    ],
    ids=["weights", "nan", "template", "stop"],
)
def test_a_damaged_export_fails_and_leaves_nothing(lora_run, tmp_path, monkeypatch, damage, message):
    def save_damaged(model, tokenizer, target):
        damage(model, tokenizer)
        write_model(model, tokenizer, target)

    monkeypatch.setattr(formats, "write_model", save_damaged)
    with pytest.raises(ModelError, match=message):
        tunery.export(lora_run, tmp_path / "new" / "out")
    assert contents(tmp_path) == {}


def test_a_lost_update_is_noticed_though_smaller_than_the_rounding(trained, base, tmp_path, monkeypatch):
    run = trained(base("llama"), lora={"rank": 4}, lr=1e-4)
    monkeypatch.setattr("tunery.models.loading.lora.merge_adapter", lambda base, adapter: base)
    with pytest.raises(ModelError, match="The merged model is unlike what was trained"):
        tunery.export(run, tmp_path / "out.gguf", dtype="q8_0")


def test_a_gguf_file_without_its_rope_scaling_fails(trained, base, tmp_path, monkeypatch):
    describe = gguf_model._describe
    monkeypatch.setattr(
        gguf_model, "_describe", lambda config: describe(config) | {"rope.scaling.factor": 1.0}
    )
    with pytest.raises(ModelError, match="The export is unlike what was trained"):
        tunery.export(trained(base("llama2")), tmp_path / "out.gguf")
    assert contents(tmp_path) == {}


def test_a_full_disk_is_named_and_leaves_nothing(lora_run, tmp_path, monkeypatch):
    def fail(writer):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("gguf.GGUFWriter.write_tensors_to_file", fail)
    with pytest.raises(StorageError, match=r"out\.gguf: the disk is full"):
        tunery.export(lora_run, tmp_path / "out.gguf")
    assert contents(tmp_path) == {}


@pytest.mark.parametrize(
    ("existing", "to"),
    [
        ("out/notes", "out"),
        ("out", "out"),
        ("out", "out/in"),
        ("a.gguf", "a.gguf"),
        ("a.Modelfile", "a.gguf"),
    ],
)
def test_nothing_is_replaced(lora_run, tmp_path, existing, to):
    (tmp_path / existing).parent.mkdir(exist_ok=True)
    (tmp_path / existing).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(StorageError, match="another --to"):
        tunery.export(lora_run, tmp_path / to)
    assert contents(tmp_path) == before


def test_what_appears_during_the_work_is_not_replaced(lora_run, tmp_path, monkeypatch):
    def save_and_intrude(model, tokenizer, target):
        write_model(model, tokenizer, target)
        (tmp_path / "out" / "notes").write_text("mine")

    (tmp_path / "out").mkdir()
    monkeypatch.setattr(formats, "write_model", save_and_intrude)
    with pytest.raises(StorageError, match="replaces nothing"):
        tunery.export(lora_run, tmp_path / "out")
    assert contents(tmp_path) == {tmp_path / "out": False, tmp_path / "out" / "notes": b"mine"}


def test_the_run_is_never_written_to(lora_run, tmp_path):
    before = contents(lora_run.path)
    for inside in ("checkpoints/step-2/out", "checkpoints/step-9", "model/out.gguf"):
        with pytest.raises(StorageError, match="where a run keeps its own files"):
            tunery.export(lora_run, lora_run.path / inside)
    assert (tunery.export(lora_run, tmp_path, format="adapter") / "README.md").is_file()
    assert contents(lora_run.path) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "onnx"}, "one of: hf, adapter, gguf"),
        ({"dtype": "q8_0"}, "hf format takes fp32, bf16, fp16"),
        ({"checkpoint": 7}, r"It has steps \[2\]"),
    ],
)
def test_a_wrong_option_is_refused_with_the_right_ones(lora_run, tmp_path, options, message):
    with pytest.raises(SettingError, match=message):
        tunery.export(lora_run, tmp_path / "out", **options)
