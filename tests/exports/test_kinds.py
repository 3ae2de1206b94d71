"""Models that are not text generators."""

import pytest
import torch
import transformers
from tiny_models import WORDS, make_tokenizer, write_jsonl

import tunery
from tunery.core.errors import ModelError

IDS = torch.arange(3, 300, 7)[None]
LORA = pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["full", "lora"])


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    rows = [{"text": word, "label": ["low", "mid", "high"][i % 3]} for i, word in enumerate(WORDS)]
    return write_jsonl(tmp_path_factory.mktemp("labelled") / "rows.jsonl", rows)


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("t5"), make_tokenizer()
    ids = {"decoder_start_token_id": 0, "pad_token_id": 0, "eos_token_id": tokenizer.eos_token_id}
    sizes = {
        "vocab_size": len(tokenizer),
        "d_model": 16,
        "d_kv": 8,
        "d_ff": 16,
        "num_layers": 1,
        "num_heads": 2,
    }
    transformers.T5ForConditionalGeneration(transformers.T5Config(**ids, **sizes)).save_pretrained(folder)
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    return folder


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
def test_an_encoder_decoder_is_exported(trained, t5, tmp_path, lora):
    run = trained(t5, lora=lora)
    load = transformers.AutoModelForSeq2SeqLM.from_pretrained
    found, expected, before = (
        load(folder)(IDS, decoder_input_ids=IDS).logits
        for folder in (tunery.export(run, tmp_path / "out"), run.model, t5)
    )
    torch.testing.assert_close(found, expected)
    assert not torch.allclose(found, before, atol=1e-3)
