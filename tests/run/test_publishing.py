"""Rule 8: the save is tried before the first step, and model/ is checked against what was trained."""

import json
import math
import shutil
from pathlib import Path

import peft
import pytest
import torch
from harness import EXACT, losses, stop_at
from safetensors.torch import load_file, save_file
from tiny_models import DECODER
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GPT2Tokenizer,
    LlamaForCausalLM,
)

import tunery
from tunery.core.errors import ModelError, StorageError, TrainingError


def edited(model, folder, change):
    folder = Path(shutil.copytree(model, folder))
    weights = load_file(folder / "model.safetensors")
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def never(step):
    pytest.fail("a step was taken")


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_a_generation_config_that_transformers_will_not_save_is_kept(job, tmp_path, lora):
    model = Path(shutil.copytree(job["model"], tmp_path / "base"))
    (model / "generation_config.json").write_text('{"temperature": 0.9, "top_p": 0.6}')
    run = tunery.train(**job | {"model": model}, steps=1, lora=lora)
    saved = json.loads((run.model / "generation_config.json").read_text())
    assert (saved["temperature"], saved["top_p"], saved.get("do_sample")) == (0.9, 0.6, None)


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_a_model_that_cannot_be_saved_is_refused_before_the_first_step(job, lora):
    model = AutoModelForCausalLM.from_pretrained(job["model"])
    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    model.generation_config.hook = {1, 2}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "tunery.run.folder.records.save_model", lambda _, __, to: shutil.copytree(job["model"], to)
        )
        with pytest.raises(ModelError, match="could be trained but not saved"):
            tunery.train(**job | {"model": model}, tokenizer=tokenizer, lora=lora, callbacks=[never])
    assert not Path(job["out"]).exists()


def test_a_disk_without_room_for_a_checkpoint_is_refused_at_the_start(job, monkeypatch, capsys):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage._replace(free=200_000))
    with pytest.raises(StorageError, match="Free some space"):
        tunery.train(**job, callbacks=[never])
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage._replace(free=500_000))
    tunery.train(**job, steps=1)
    assert "may have to hold 3 checkpoints" in capsys.readouterr().err


@pytest.mark.parametrize("new_tokens", [[], ["<a>"]])
@pytest.mark.parametrize("layer", ["lm_head", "embed_tokens"])
def test_an_adapter_on_one_of_two_tied_layers_is_merged_into_that_one(job, tiny, tmp_path, layer, new_tokens):
    settings = job | {"model": tiny(tie_word_embeddings=True), "lr": 1e-2, "new_tokens": new_tokens}
    run = tunery.train(**settings, lora={"targets": ["q_proj", layer]}, steps=4)
    alone = shutil.copytree(run.model, tmp_path / "alone")
    trained, merged = (
        tunery.evaluate(model, data=job["data"], to=tmp_path / "p", **EXACT)[0]["metrics"]["chats/loss"]
        for model in (run, alone)
    )
    assert merged == pytest.approx(trained, rel=1e-5)


@pytest.mark.parametrize(
    "lora", [{"targets": ["q_proj", "lm_head"]}, {"train": ["lm_head"]}, {"train": ["shared"]}]
)
def test_an_encoder_decoder_with_four_tied_layers_is_published(job, tiny, lora):
    assert tunery.train(**job | {"model": tiny("bart"), "lr": 1e-2}, lora=lora, steps=2).model.is_dir()


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_a_save_that_loses_a_new_tokens_row_is_not_published(job, monkeypatch, lora):
    """The token is in no example, and the head is sound, so only a probe that holds the token sees it."""
    save = LlamaForCausalLM.save_pretrained

    def faulty(model, folder, **options):
        save(model, folder, **options)
        if not options:
            weights = load_file(folder / "model.safetensors")
            weights["model.embed_tokens.weight"][-1] += 1
            save_file(weights, folder / "model.safetensors", {"format": "pt"})

    monkeypatch.setattr(LlamaForCausalLM, "save_pretrained", faulty)
    with pytest.raises(ModelError, match="unlike what was trained"):
        tunery.train(**job, steps=1, lora=lora, new_tokens=["<a>"])
    assert not Path(job["out"], "model").exists() and tunery.Run(job["out"]).checkpoints


def test_weights_that_are_not_finite_are_neither_trained_nor_saved_nor_exported(job, tmp_path):
    def spoil(weights):
        weights["model.embed_tokens.weight"].data[-1, 0] = math.inf

    with pytest.raises(ModelError, match=r"embed_tokens.weight is not finite"):
        tunery.train(**job | {"model": edited(job["model"], tmp_path / "spoilt", spoil)}, callbacks=[never])

    model = AutoModelForCausalLM.from_pretrained(job["model"])
    overflow = [lambda step: step.number == 2 and spoil(dict(model.named_parameters()))]
    with pytest.raises(TrainingError, match="After step 2 some weights are not finite"):
        tunery.train(**job | {"model": model}, steps=2, save={"every": 1, "keep": 1}, callbacks=overflow)
    run = tunery.Run(job["out"])
    assert list(run.checkpoints) == [1]

    weights = load_file(run.checkpoints[1] / "model.safetensors")
    weights["model.embed_tokens.weight"][-1, 0] = 1e6
    save_file(weights, run.checkpoints[1] / "model.safetensors", {"format": "pt"})
    with pytest.raises(ModelError, match=r"not finite.*--dtype bf16"):
        tunery.export(run, tmp_path / "narrow", dtype="fp16")


@pytest.mark.parametrize("untrained", ["zero", "alike"])
def test_lora_learns_an_end_token_that_the_base_never_did(job, tiny, tmp_path, untrained, capsys):
    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    end, added = tokenizer.eos_token_id, list(tokenizer.added_tokens_decoder)

    def blank(weights):
        head = weights["lm_head.weight"]
        head[added] = 0 if untrained == "zero" else head.mean(0)

    model = edited(tiny(tie_word_embeddings=False), tmp_path / "base", blank)
    settings = job | {"model": model, "lora": {"rank": 2}, "lr": 1e-2, "steps": 4}
    run = tunery.train(**settings, callbacks=[stop_at(2)])
    assert "has never learned" in capsys.readouterr().err
    assert losses(tunery.resume(run)) == losses(tunery.train(**settings | {"out": tmp_path / "whole"}))
    before, after = (
        load_file(folder / "model.safetensors")["lm_head.weight"] for folder in (model, run.model)
    )
    assert (after[end] - before[end]).abs().max() > 1e-2
    assert torch.equal(after[max(added) + 1 :], before[max(added) + 1 :])


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_a_live_classifier_is_saved_with_its_labels(tiny, tmp_path, family):
    model = AutoModelForSequenceClassification.from_pretrained(tiny(family))
    rows = [{"text": f"red {name}", "label": name} for name in ("cat", "dog")] * 2
    run = tunery.train(model=model, data=rows, out=tmp_path / "run", steps=1, **EXACT)
    assert json.loads((run.model / "config.json").read_text())["id2label"] == {"0": "cat", "1": "dog"}


def test_a_live_model_of_the_users_own_class_is_published(job):
    class Doubled(LlamaForCausalLM):
        def forward(self, *arguments, **keywords):
            found = super().forward(*arguments, **keywords)
            found.logits = found.logits * 2
            return found

    for name, lora in (("full", None), ("lora", {"rank": 2})):
        settings = job | {"model": Doubled.from_pretrained(job["model"]), "out": job["out"] + name}
        assert tunery.train(**settings, steps=1, lora=lora).model.is_dir()


def test_a_tokenizer_whose_class_the_config_overrules_is_taken_so_or_refused_first(job, tmp_path):
    tokenizer = GPT2Tokenizer().train_new_from_iterator(["It's 12345.6, I'LL say"] * 9, 300)
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen2", **DECODER)).save_pretrained(base)
    model = AutoModelForCausalLM.from_pretrained(base)
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(adapter)
    for folder in (adapter, tmp_path / "tokenizer"):
        tokenizer.save_pretrained(folder)
    settings = job | {"lora": True, "steps": 1}
    with pytest.raises(ModelError, match="gives other ids"):
        tunery.train(**settings | {"model": base}, tokenizer=tmp_path / "tokenizer", callbacks=[never])
    assert tunery.train(**settings | {"model": adapter}).model.is_dir()
