"""Merged folders and adapters, loaded as their users would load them."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import tunery
from tunery.cli.main import main
from tunery.core.errors import SettingError

pytestmark = pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")

IDS = torch.arange(3, 300, 7)[None]


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def with_peft(base, adapter):
    return peft.PeftModel.from_pretrained(load(base), adapter)


def assert_close(found, expected):
    torch.testing.assert_close(logits(found), logits(expected), atol=1e-4, rtol=0)


def test_a_merged_model_matches_the_adapter_and_not_the_base(lora_run, base, tmp_path, capsys):
    merged = load(tunery.export(lora_run, tmp_path / "out"))
    assert "the same prompt ids, and logits that differ by" in capsys.readouterr().err
    assert_close(merged, with_peft(base("llama"), lora_run.checkpoint()))
    assert (logits(merged) - logits(load(base("llama")))).abs().max() > 0.1
    assert merged.lm_head.weight is merged.model.embed_tokens.weight
    assert not list((tmp_path / "out").glob("adapter*"))


def test_a_checkpoint_loads_with_plain_peft_and_with_transformers(lora_run):
    expected = load(lora_run.model)
    assert_close(peft.AutoPeftModelForCausalLM.from_pretrained(lora_run.checkpoint()), expected)
    assert_close(load(lora_run.checkpoint()), expected)


@pytest.mark.parametrize("layers", [["embed_tokens", "lm_head"], ["embed_tokens"], ["lm_head"]], ids="+".join)
def test_embeddings_that_were_trained_apart_are_not_tied_again(trained, base, tmp_path, layers):
    run = trained(base("llama"), lora={"rank": 4, "train": layers})
    merged = load(tunery.export(run, tmp_path / "out"))
    assert not torch.equal(merged.lm_head.weight, merged.model.embed_tokens.weight)
    assert_close(merged, with_peft(base("llama"), run.checkpoint()))


@pytest.mark.parametrize(
    ("family", "layers"),
    [("llama", []), ("llama3", []), ("qwen2", []), ("llama", ["embed_tokens"]), ("llama", ["lm_head"])],
    ids=["tied", "untied", "spare-rows", "own-embeddings", "own-head"],
)
def test_a_new_end_token_is_emitted_and_stops_generate(trained, base, new_end, tmp_path, family, layers):
    run = trained(base(family), lora={"rank": 8, "train": layers}, **new_end)
    merged = tunery.export(run, tmp_path / "merged")
    adapter = tunery.export(run, tmp_path / "adapter", format="adapter")
    tokenizer = AutoTokenizer.from_pretrained(merged)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Say one"}], add_generation_prompt=True, return_tensors="pt"
    )
    answer = load(merged).generate(**inputs, max_new_tokens=30)[0, inputs.input_ids.shape[1] :]
    assert tokenizer.decode(answer) == "cat<|done|>"
    assert_close(peft.AutoPeftModelForCausalLM.from_pretrained(adapter), load(merged))


def test_any_checkpoint_of_a_moved_run_is_exported_without_its_base(trained, base, tmp_path):
    own = shutil.copytree(base("llama"), tmp_path / "base")
    moved = shutil.copytree(trained(own, save={"every": 1}).path, tmp_path / "moved")
    shutil.rmtree(own)
    assert main(["export", str(moved), "--to", str(tmp_path / "out"), "--checkpoint", "1"]) == 0
    assert_close(load(tmp_path / "out"), load(moved / "checkpoints" / "step-1"))
    assert not torch.equal(logits(load(tmp_path / "out")), logits(load(moved / "model")))
    assert not (tmp_path / "out" / "state").exists()


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_weights_are_written_in_the_chosen_type(lora_run, tmp_path, name, dtype):
    folder = tunery.export(lora_run, tmp_path / "out", dtype=name)
    assert {tensor.dtype for tensor in load_file(folder / "model.safetensors").values()} == {dtype}
    assert load(folder).dtype == dtype


def test_a_model_too_big_for_float32_is_merged_in_bfloat16(lora_run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("tunery.devices.host.free_memory", lambda: 1000)
    assert load(tunery.export(lora_run, tmp_path / "out")).dtype == torch.bfloat16
    assert "too little memory" in capsys.readouterr().err


def test_an_adapter_follows_the_base_that_moved_with_its_run(trained, base, tmp_path):
    run = trained(load(base("llama")), lora={"rank": 2})
    moved = shutil.move(run.path, tmp_path / "moved")
    adapter = tunery.export(moved, tmp_path / "out", format="adapter")
    config = json.loads((adapter / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(moved / "base")
    assert_close(load(adapter), load(moved / "model"))


def test_a_run_without_lora_has_no_adapter(trained, base, tmp_path):
    with pytest.raises(SettingError, match="did not use LoRA"):
        tunery.export(trained(base("llama")), tmp_path / "out", format="adapter")
