import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from harness import EXACT
from small_runs import FLAGS, ROWS, SYSTEM, assert_as_in_training, train
from tiny_models import chat_rows, labelled_rows, write_jsonl, write_prose

import tunery
from tunery.cli.main import main
from tunery.cli.tables import show_results
from tunery.commands import evaluate as evaluating


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_every_checkpoint_scores_as_it_did_in_training_and_nothing_changes(run, capsys):
    def contents():
        return {
            f: f.read_bytes() for f in run.path.rglob("*") if f.is_file() and "predictions" not in f.parts
        }

    before = contents()
    assert main(["eval", str(run.path), "--checkpoint", "all", "--json", *FLAGS]) == 0
    found = json.loads(capsys.readouterr().out)
    assert_as_in_training(found, run, [2, 4])
    assert list(found[0]) == ["checkpoint", "step", "metrics"]
    assert contents() == before
    predictions = read_jsonl(run.path / "predictions" / "step-2-eval.jsonl")
    assert [line["reference"] for line in predictions] == [row["tell"] for row in ROWS[8:]]
    assert {"prompt", "answer", "loss", "metrics"} <= predictions[0].keys()


def test_the_table_has_the_untrained_model_and_intervals(run, capsys):
    assert main(["eval", str(run.path), "--metrics", "distinct-1", "--data.limit", "3", *FLAGS]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    name, model, value, low, _, high = lines[2]
    assert (name, model, lines[3][0]) == ("eval/loss", "untrained", "step-4")
    assert float(low) < float(value) < float(high)
    assert lines[-2][0] == "eval/distinct-1"
    assert len(read_jsonl(run.path / "predictions" / "untrained-eval.jsonl")) == 3


def test_new_data_is_read_with_the_runs_columns_template_and_system_prompt(run, tmp_path, monkeypatch):
    learners, assemble = [], evaluating.assemble_for_scoring
    monkeypatch.setattr(
        evaluating, "assemble_for_scoring", lambda *a: learners.append(assemble(*a)) or learners[-1]
    )
    data = {"eval": write_jsonl(tmp_path / "new.jsonl", ROWS[8:])}
    assert_as_in_training(tunery.evaluate(run.checkpoint(2), data=data, to=tmp_path / "all.jsonl"), run, [2])
    assert read_jsonl(tmp_path / "all.jsonl")[0]["prompt"].startswith(f"blue<|im_start|>system\n{SYSTEM}")
    assert all(p.grad is None and not p.requires_grad for p in learners[0].executor.network.parameters())
    assert not learners[0].executor.weights.gradient.numel()


def test_new_data_of_another_shape_is_refused_with_the_runs_way_of_reading(run):
    with pytest.raises(tunery.TuneryError, match=r"read as the run's were \(columns: .*'ask'"):
        tunery.evaluate(run, data=chat_rows(2))


def test_any_model_is_scored_on_given_data(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "new.jsonl", ROWS)
    (tmp_path / "mine.py").write_text(
        "def asked(ask):\n    print('noise')\n    return [len(ask)] * len(ask)\n"
    )
    flags = (
        "--data new.jsonl --data.limit 5 --columns.prompt ask --columns.completion tell --max-new-tokens 2"
    )
    assert main(["eval", str(tiny()), *flags.split(), "--metrics", "mine.py:asked", "--json", *FLAGS]) == 0
    (found,) = json.loads(capsys.readouterr().out)
    assert (found["step"], found["metrics"]["new/asked"]) == (None, 5)
    assert len(list((tmp_path / "predictions").iterdir())) == 1


def test_a_lora_run_from_live_objects_is_scored_from_its_folder(tiny, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny())
    evaluation = {"holdout": 0.3, "every": 2, "metrics": [lambda completions: [1] * len(completions)]}
    settings = {"lora": {"rank": 2}, "new_tokens": ["<new>"], "format": lambda row: row, "eval": evaluation}
    run = tunery.Run(shutil.move(train(model, tmp_path, **settings).path, tmp_path / "moved"))
    found = tunery.evaluate(run, checkpoint="all", untrained=True, seed=5)
    for entry in found:
        entry["metrics"]["holdout/lambda"] = 1
    assert_as_in_training(found, run, [0, 2, 4])
    with pytest.raises(tunery.TuneryError, match="--format"):
        tunery.evaluate(run, data=ROWS)
    assert tunery.evaluate(run, data=ROWS, format=None)[0]["step"] == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("eval RUN --checkpoint 3", "It has steps [2, 4]"),
        ("eval RUN --metrics blue", "Did you mean bleu"),
        ("eval RUN --system other", "Give --data"),
        ("eval RUN --lora.rank 3", "fixed by the run"),
        ("eval RUN --labels b a", "fixed by the run"),
        ("eval RUN --eval.holdout 0.5", "fixed by the run"),
        ("eval RUN --documents line", "Give --data"),
        ("eval RUN --to RUN/model/answers", "into the model"),
        ("eval RUN --to RUN/metrics.jsonl", "would be replaced"),
        ("eval RUN --data.limit none", "data.limit"),
        ("eval RUN --max-new-token 3", "max_new_tokens"),
        ("eval MODEL", "Give one with --data"),
        ("eval MODEL --checkpoint last", "is for a run folder"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_mistakes_are_refused_with_a_way_out(run, tiny, capsys, arguments, message):
    words = [word.replace("RUN", str(run.path)).replace("MODEL", str(tiny())) for word in arguments.split()]
    assert main(words) == 2
    assert message in capsys.readouterr().err


def test_bare_prompts_suit_named_templates_and_say_where_they_do_not_hold(tiny, tmp_path, capsys):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny())
    tokenizer.chat_template = dict.fromkeys(["default", "tool_use"], tokenizer.chat_template)
    settings = {"tokenizer": tokenizer, "bare_prompts": True, "out": tmp_path / "run", **EXACT}
    run = tunery.train(model=tiny(), data=[{"prompt": "red", "completion": "cat"}], **settings)
    assert transformers.AutoTokenizer.from_pretrained(run.model).chat_template == tokenizer.chat_template
    assert "bare_prompts" not in capsys.readouterr().err
    tunery.evaluate(run, data=[{"question": "red", "answer": "cat"}])
    assert "bare_prompts" in capsys.readouterr().err
    plain = {"prompt": "red", "completion": "cat"}
    tunery.evaluate(run, data=[plain | {"system": ""}, plain | {"system": "sing"}])
    assert "some joined as they are and some in" in " ".join(capsys.readouterr().err.split())


def test_a_classifier_is_scored_as_a_run_and_as_a_model_but_cannot_chat(tiny, tmp_path, capsys):
    rows = [{"text": row["ask"], "label": "ab"[index % 2]} for index, row in enumerate(ROWS)]
    run = train(tiny(), tmp_path, method="classify", data=rows, columns=None, eval={"data": rows[:5]})
    assert_as_in_training(tunery.evaluate(run, untrained=True, **EXACT), run, [0, 4])
    model = shutil.copytree(run.model, tmp_path / "elsewhere" / "model")
    (found,) = tunery.evaluate(model, data={"eval": rows[:5]}, to=tmp_path / "found.jsonl", **EXACT)
    assert_as_in_training([found | {"step": 4}], run, [4])
    assert {line["prediction"] for line in read_jsonl(tmp_path / "found.jsonl")} <= {"a", "b"}
    assert main(["chat", str(model), "--prompt", "red"]) == 2
    assert "cannot chat" in capsys.readouterr().err

    # Bare texts are predicted as the labelled rows were, and by the trained model alone.
    expected = [pytest.approx(line["probability"], 1e-4) for line in read_jsonl(tmp_path / "found.jsonl")]
    (tmp_path / "bare.txt").write_text("".join(f"{row['text']}\n" for row in rows[:5]))
    for target in (run, model):
        (found,) = tunery.evaluate(
            target, data=tmp_path / "bare.txt", untrained=True, to=tmp_path / "bare.jsonl", **EXACT
        )
        assert found["metrics"] == {}
        assert [line["probability"] for line in read_jsonl(tmp_path / "bare.jsonl")] == expected


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_a_run_on_running_text_is_scored_within_the_models_limit(family, tiny, tmp_path, capsys):
    data = write_prose(tmp_path / "a.txt", 40)
    run = train(tiny(family), tmp_path, data=data, columns=None, eval={"data": data})
    assert_as_in_training(tunery.evaluate(run, untrained=True, **EXACT), run, [0, 4])
    assert_as_in_training(tunery.evaluate(run, data={"eval": data}, max_length=999, **EXACT), run, [4])
    assert "the model has 256 positions" in capsys.readouterr().err


def test_the_e2e_example_scores_sixty_inputs_against_all_their_references(
    tiny, hub_datasets, tmp_path, monkeypatch
):
    pytest.importorskip("sacrebleu")
    monkeypatch.chdir(Path(__file__).resolve().parents[2])
    small = {"data.limit": 8, "steps": 1, "max_new_tokens": 2, "max_length": 512, "eval.metrics": "bleu"}
    model = tiny(max_position_embeddings=512)
    run = tunery.train("examples/e2e.yaml", model=model, out=tmp_path / "run", **small, **EXACT)
    assert "test/bleu" in tunery.evaluate(run)[0]["metrics"]
    predictions = read_jsonl(run.path / "predictions" / "step-1-test.jsonl")
    assert (len(predictions), sum("metrics" in line for line in predictions)) == (421, 60)


@pytest.mark.parametrize("adapter", [False, True])
def test_a_live_model_is_scored_and_left_as_it_was(adapter, tiny, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny())
    if adapter:
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False))
    model.train()(torch.tensor([[1, 2]])).logits.sum().backward()
    torch.nn.init.normal_(next(p for p in model.parameters() if p.requires_grad))  # unlike its folder

    def state():
        weights = [(p.dtype, p.requires_grad, p.tolist(), p.grad is None) for p in model.parameters()]
        layers = [(layer.training, sorted(vars(layer))) for layer in model.modules()]
        configs = model.config.to_dict(), model.config._attn_implementation, model.generation_config.to_dict()
        return weights, layers, configs

    before, settings = state(), {"data": chat_rows(4), "metrics": "f1", "max_new_tokens": 3, **EXACT}
    (found,) = tunery.evaluate(model, to=tmp_path / "a", **settings)
    pairs = [{"prompt": "red", "chosen": "cat", "rejected": "dog"}]
    tunery.evaluate(
        model, data=pairs, to=tmp_path / "a", new_tokens=["<new>"], **EXACT | {"precision": "bf16"}
    )
    assert state() == before
    (model.merge_and_unload() if adapter else model).save_pretrained(tmp_path / "saved")
    (saved,) = tunery.evaluate(tmp_path / "saved", tokenizer=tiny(), to=tmp_path / "a", **settings)
    assert found["metrics"] == pytest.approx(saved["metrics"], rel=1e-4)


def test_a_classifier_gets_a_csv_and_a_table_by_class(tiny, tmp_path, capsys):
    kind = transformers.AutoModelForSequenceClassification
    model = kind.from_pretrained(tiny("bert"), id2label=dict(enumerate(["cat", "dog", "bird", "=fish"])))
    model.classifier.bias.data = torch.tensor([9.0, 0, 0, 0])
    rows, to = labelled_rows(5), tmp_path / "found.csv"
    rows[0]["text"] = "=cat"
    for _ in range(2):  # it replaces its own file
        show_results(evaluating.results(model, None, False, to, {"data": rows, **EXACT}))
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[-3:] == [
        ["cat", "0.400", "1.000", "0.571", "2"],
        ["dog", "–", "0.000", "0.000", "2"],
        ["bird", "–", "0.000", "0.000", "1"],
    ]
    assert lines[3][-4:] == ["0.4000", "0.1176", "to", "0.7693"]
    with to.open(encoding="utf-8-sig", newline="") as file:
        found = list(csv.DictReader(file))
    assert [row["columns.text"] for row in found] == ["'=cat", *(row["text"] for row in rows[1:])]
    assert {row["prediction"] for row in found} == {"cat"}
    to.write_text("checkpoint,set\n")
    with pytest.raises(tunery.TuneryError, match="would be replaced"):
        tunery.evaluate(model, data=rows, to=to)
