"""Models that are not text generators."""

import pytest
import torch
import transformers
from tiny_models import WORDS, write_jsonl, write_prose

import tunery
from tunery.core.errors import ModelError

IDS = torch.arange(3, 300, 7)[None]
LORA = pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["full", "lora"])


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


def test_the_card_of_a_classifiers_adapter_has_code_that_loads_its_head(
    trained, base, labelled, tmp_path, monkeypatch
):
    run = trained(base("llama"), method="classify", data=labelled, lora={"rank": 2})
    card = (tunery.export(run, tmp_path / "out", format="adapter") / "README.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec(card.split("```python")[1].split("```")[0], names := {})
    expected = transformers.AutoModelForSequenceClassification.from_pretrained(run.model)
    assert names["model"].config.id2label == expected.config.id2label
    torch.testing.assert_close(names["model"](IDS).logits, expected(IDS).logits)


@LORA
def test_an_encoder_decoder_is_exported(trained, tiny, tmp_path, lora):
    t5 = tiny("t5")
    run = trained(t5, lora=lora)
    load = transformers.AutoModelForSeq2SeqLM.from_pretrained
    found, expected, before = (
        load(folder)(IDS, decoder_input_ids=IDS).logits
        for folder in (tunery.export(run, tmp_path / "out"), run.model, t5)
    )
    torch.testing.assert_close(found, expected)
    assert not torch.allclose(found, before, atol=1e-3)


def test_a_masked_model_is_exported_merged_and_as_an_adapter_that_its_card_loads(
    trained, tiny, tmp_path, monkeypatch
):
    run = trained(tiny("bert"), data=write_prose(tmp_path / "a.txt", 9), lora={"rank": 2})
    load = transformers.AutoModelForMaskedLM.from_pretrained
    expected = load(run.model)(IDS).logits
    assert not torch.allclose(expected, load(tiny("bert"))(IDS).logits, atol=1e-3)
    torch.testing.assert_close(load(tunery.export(run, tmp_path / "merged"))(IDS).logits, expected)
    card = (tunery.export(run, tmp_path / "out", format="adapter") / "README.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec(card.split("```python")[1].split("```")[0], names := {})
    torch.testing.assert_close(names["model"](IDS).logits, expected)


def test_a_qlora_adapter_is_merged_into_the_unquantized_base(trained, base, tmp_path, capsys):
    pytest.importorskip("bitsandbytes")
    run = trained(base("llama"), lora={"rank": 2}, quantize="4bit")
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(tunery.export(run, tmp_path / "out"))
    assert "4-bit base" in capsys.readouterr().err and not hasattr(model.config, "quantization_config")
    torch.testing.assert_close(model(IDS).logits, load(run.checkpoint())(IDS).logits, atol=1e-4, rtol=0)
