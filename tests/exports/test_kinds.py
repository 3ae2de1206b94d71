"""Models and runs of other kinds than a causal model that is trained on chats."""

import contextlib

import pytest
import torch
import transformers
from tiny_models import DECODER, WORDS, make_tokenizer, write_jsonl, write_prose

import tunery
from tunery.core.errors import ModelError

IDS = torch.arange(3, 300, 7)[None]
LORA = pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["full", "lora"])


def run_card(folder):
    """The names that the code on an export's card defines."""
    with contextlib.chdir(folder.parent):
        exec((folder / "README.md").read_text().split("```python")[1].split("```")[0], names := {})
    return names


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    rows = [{"text": word, "label": ["low", "mid", "high"][i % 3]} for i, word in enumerate(WORDS)]
    return write_jsonl(tmp_path_factory.mktemp("labelled") / "rows.jsonl", rows)


@LORA
def test_a_classifier_keeps_its_labels(trained, base, labelled, tmp_path, lora):
    run = trained(base("llama"), method="classify", data=labelled, lora=lora)
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    model = load(tunery.export(run, tmp_path / "out"))
    assert set(model.config.id2label.values()) == {"low", "mid", "high"}
    torch.testing.assert_close(model(IDS).logits, load(run.model)(IDS).logits)
    with pytest.raises(ModelError, match="does not generate text"):
        tunery.export(run, tmp_path / "out.gguf")


def test_the_card_of_a_classifiers_adapter_has_code_that_loads_its_head(trained, base, labelled, tmp_path):
    run = trained(base("llama"), method="classify", data=labelled, lora={"rank": 2})
    names = run_card(tunery.export(run, tmp_path / "out", format="adapter"))
    expected = transformers.AutoModelForSequenceClassification.from_pretrained(run.model)
    assert names["model"].config.id2label == expected.config.id2label
    torch.testing.assert_close(names["model"](IDS).logits, expected(IDS).logits)


@LORA
def test_an_encoder_decoder_is_exported_with_the_prompt_of_its_training(trained, tiny, tmp_path, lora):
    t5 = tiny("t5")
    run = trained(t5, lora=lora, system="red:")
    load = transformers.AutoModelForSeq2SeqLM.from_pretrained
    found, expected, before = (
        load(folder)(IDS, decoder_input_ids=IDS).logits
        for folder in (tunery.export(run, tmp_path / "out"), run.model, t5)
    )
    torch.testing.assert_close(found, expected)
    assert not torch.allclose(found, before, atol=1e-3)
    names = run_card(tmp_path / "out")
    assert names["tokenizer"].decode(names["inputs"].input_ids[0]) == "red:\nHello</s>"


def test_a_masked_model_is_exported_merged_and_as_an_adapter_that_its_card_loads(trained, tiny, tmp_path):
    data = write_prose(tmp_path / "a.txt", 9)
    run = trained(tiny("bert"), data=data, lora={"rank": 2}, new_tokens=["<new>"])
    load = transformers.AutoModelForMaskedLM.from_pretrained
    expected = load(run.model)(IDS).logits
    assert not torch.allclose(expected[..., :-1], load(tiny("bert"))(IDS).logits, atol=1e-3)
    torch.testing.assert_close(load(tunery.export(run, tmp_path / "merged"))(IDS).logits, expected)
    names = run_card(tunery.export(run, tmp_path / "out", format="adapter"))
    torch.testing.assert_close(names["model"](IDS).logits, expected)


def test_the_cards_of_a_multimodal_model_name_a_class_that_loads_it_without_tunery(trained, tmp_path):
    tokenizer = make_tokenizer()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Mistral3Config(
        text_config={**DECODER, "model_type": "mistral", "head_dim": 8, "vocab_size": len(tokenizer)},
        vision_config={**vision, "model_type": "pixtral", "image_size": 16, "patch_size": 8},
    )
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    run = trained(tmp_path / "base", lora={"rank": 2}, new_tokens=["<new>"])
    merged, adapter = (run_card(tunery.export(run, tmp_path / f, format=f)) for f in ("hf", "adapter"))
    assert "AutoModelForImageTextToText" in merged.keys() & adapter.keys()
    torch.testing.assert_close(adapter["model"](input_ids=IDS).logits, merged["model"](input_ids=IDS).logits)


def test_a_run_is_exported_without_its_rewards(trained, base, tmp_path):
    rewards = [lambda completions: [len(text) for text in completions]]
    run = trained(base("llama"), method="ppo", rewards=rewards, steps=1, max_new_tokens=2)
    assert "lambda" in (tunery.export(run, tmp_path / "out") / "README.md").read_text()


def test_a_qlora_adapter_is_merged_into_the_unquantized_base(trained, base, tmp_path, capsys):
    pytest.importorskip("bitsandbytes")
    run = trained(base("llama"), lora={"rank": 2}, quantize="4bit")
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(tunery.export(run, tmp_path / "out"))
    assert "4-bit base" in capsys.readouterr().err and not hasattr(model.config, "quantization_config")
    torch.testing.assert_close(model(IDS).logits, load(run.checkpoint())(IDS).logits, atol=1e-4, rtol=0)
