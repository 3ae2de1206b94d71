import csv
import datetime
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from harness import EXACT
from small_runs import FLAGS, ROWS
from tiny_models import chat_rows, labelled_rows, write_jsonl
from vision_models import image_rows, write_image_rows

import tunery
from tunery.cli.main import main
from tunery.commands import predict as predicting
from tunery.commands.inspect import describe
from tunery.run.inference.predict_output import PartialFile
from tunery.run.job import new_job
from tunery.settings.loading import make_recipe

NOTE = "prediction_note"
SHORT = {**EXACT, "max_new_tokens": 3}
MANY = [{"prompt": row["prompt"]} for row in chat_rows(70)]
IN_CHUNKS = {**SHORT, "micro_batch_tokens": 1024, "temperature": 1.0}
"""Chunks of 64 rows, and answers that depend on each row's seed."""


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def read_csv(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def column(path, name="prediction"):
    return [row.get(name) for row in read_jsonl(path)]


def trained_on(model, data, **settings):
    job = new_job(make_recipe({"model": model, "data": data, **settings}))
    return job, [example["trained"] for example in describe(job, None)["examples"]]


@pytest.fixture(scope="module")
def head(tiny, tmp_path_factory):
    """The folder of a random model with a classification head."""

    def folder(family="bert", **config):
        made = shutil.copytree(tiny(family), tmp_path_factory.mktemp("head") / "model")
        torch.manual_seed(0)
        kind = transformers.AutoModelForSequenceClassification
        kind.from_pretrained(made, **config).save_pretrained(made)
        return made

    return folder


def stock_logits(folder, texts):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return torch.cat([model(**tokenizer(text, return_tensors="pt")).logits for text in texts]).detach()


def test_a_run_answers_as_it_does_in_evaluation_with_or_without_the_rows_answers(run, tmp_path, capsys):
    untrained = {"checkpoint": 0, **EXACT}  # whose answers depend the most on the prompt
    tunery.evaluate(run, data=ROWS, to=tmp_path / "eval.jsonl", **untrained)
    expected = column(tmp_path / "eval.jsonl", "answer")
    data, to = write_jsonl(tmp_path / "in.jsonl", ROWS), tmp_path / "out.jsonl"
    assert (
        main(["predict", str(run.path), "--data", str(data), "--to", str(to), "--checkpoint", "0", *FLAGS])
        == 0
    )
    assert "row 12/12" in capsys.readouterr().err
    assert column(to) == expected and len(set(expected)) > 1
    assert [{key: row[key] for key in ("ask", "tell")} for row in read_jsonl(to)] == ROWS
    for name in ("ask", "question", "text"):  # the run's own column, or a usual one
        assert column(tunery.predict(run, [{name: row["ask"]} for row in ROWS], to, **untrained)) == expected
    assert sorted(path.name for path in tmp_path.iterdir()) == ["eval.jsonl", "in.jsonl", "out.jsonl"]


def test_each_row_comes_out_in_its_place_and_the_file_trains(tiny, tmp_path, capsys):
    rows = [
        {"prompt": "", "id": "007"},
        {"prompt": "red cat", "category": {"deep": [1, None, "é\u2028"]}},
        {"prompt": "dog " * 400},
        {"id": 4},
        {"prompt": "\ud800"},
        {"prompt": "red cat", "prediction": "old", "input_prediction": "older"},
    ]
    data = write_jsonl(tmp_path / "in.jsonl", rows)
    data.write_text(data.read_text() + '{"prompt": torn\n{"prompt": "blue"}\n')
    found = read_jsonl(to := tunery.predict(tiny(), data, tmp_path / "out.jsonl", long_rows="fail", **SHORT))
    assert [row["prediction"] is not None for row in found] == [0, 1, 0, 0, 0, 1, 0, 1]
    assert all(row.items() <= out.items() for row, out in zip(rows[:4], found, strict=False))
    assert (found[5]["input_input_prediction"], found[5]["input_prediction"]) == ("old", "older")
    assert found[5]["prediction"] == found[1]["prediction"]
    for line, words in {1: "is empty", 3: "max_length", 4: "missing", 5: "half a", 7: "JSON"}.items():
        assert found[line - 1][NOTE].startswith(f"{data}:{line}: ")
        assert words.split()[0] in found[line - 1][NOTE]
    assert "max_new_tokens (3)" in found[1][NOTE]
    assert "5 of 8 rows have no prediction" in capsys.readouterr().err
    job, _ = trained_on(tiny(), to)
    (store,) = job.stores["train"].values()
    assert (job.recipe.method, store.account.kept, len(store.account.dropped)) == ("sft", 3, 5)


ASKED = {"role": "user", "content": "red"}
ANSWERED = [ASKED, {"role": "assistant", "content": "dog"}]


@pytest.mark.parametrize(
    ("row", "columns", "answer"),
    [
        ({"text": "red", "id": 1}, None, "cat"),
        ({"ask": "red"}, None, "cat"),
        ({"messages": [ASKED]}, None, "cat"),
        ({"conversations": [{"from": "human", "value": "red"}]}, None, "cat"),
        ({"question": "red", "answer": "dog"}, None, "dog"),
        ({"question": "red", "answer": "dog"}, {"completion": "prediction"}, "cat"),
        ({"messages": ANSWERED}, None, "dog"),
        ({"messages": ANSWERED}, {"completion": "prediction"}, "cat"),
    ],
)
def test_a_prediction_is_trained_unless_the_row_has_its_own_answer(tiny, row, columns, answer):
    failed = {"prediction": None, NOTE: "a reason"}
    found = trained_on(tiny(), [failed, row | {"prediction": "cat"}], columns=columns)[1]
    assert found == trained_on(tiny(), [{"prompt": "red", "completion": answer}])[1]


@pytest.mark.parametrize("answer_column", ["completion", "answer"])
def test_a_base_models_prompts_are_framed_as_its_training_rows_were(tiny, tmp_path, answer_column):
    rows = [{"prompt": row["prompt"], answer_column: row["completion"]} for row in chat_rows(4)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny())
    tokenizer.chat_template = None
    run = tunery.train(model=tiny(), tokenizer=tokenizer, data=rows, steps=1, out=tmp_path / "run", **SHORT)
    tunery.evaluate(run, data=rows, metrics="f1", to=tmp_path / "eval.jsonl", **EXACT)
    to = tunery.predict(run, [{"prompt": row["prompt"]} for row in rows], tmp_path / "out.jsonl", **EXACT)
    assert [text.strip() for text in column(to)] == column(tmp_path / "eval.jsonl", "answer")


def test_it_goes_on_after_a_kill_unless_something_has_changed(tiny, tmp_path, monkeypatch):
    model, data = shutil.copytree(tiny(), tmp_path / "model"), write_jsonl(tmp_path / "in.jsonl", MANY)
    whole = tunery.predict(model, data, tmp_path / "whole.jsonl", **IN_CHUNKS).read_bytes()
    to, starts, predicted = tmp_path / "out.jsonl", [], predicting._predicted

    def interrupted(predictor, executor, store, rows):
        starts.append(rows[0].example)
        if starts == [0, 64]:
            raise KeyboardInterrupt
        return predicted(predictor, executor, store, rows)

    monkeypatch.setattr(predicting, "_predicted", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tunery.predict(model, data, to, **IN_CHUNKS)
    partial = tmp_path / "out.jsonl.partial"
    partial.write_bytes(partial.read_bytes()[:-1])  # the last row has lost only its line break
    assert not to.exists()

    other = write_jsonl(tmp_path / "other.jsonl", MANY[::-1])
    for words, arguments, changes in [
        ("the data", (model, other), {}),
        ("the model", (tiny("gpt2"), data), {}),
        ("max_new_tokens", (model, data), {"max_new_tokens": 4}),
        ("system", (model, data), {"system": "sing"}),
        ("temperature", (model, data), {"temperature": 0}),
    ]:
        with pytest.raises(tunery.TuneryError, match=f"holds 63 rows .* since: .*{words}"):
            tunery.predict(*arguments, to, **IN_CHUNKS | changes)
    monkeypatch.setattr("tunery.run.resolving.today", lambda: "2999-01-01")
    moved = model.rename(tmp_path / "moved")
    assert tunery.predict(moved, data, to, **IN_CHUNKS | {"packing": False}).read_bytes() == whole
    assert starts == [0, 64, 63] and not partial.exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("MODEL --data in.jsonl --to in.jsonl", "is the data"),
        ("MODEL --data in.jsonl --to link.jsonl", "is the data"),
        ("MODEL --data in.jsonl --to mine.jsonl", "is not replaced"),
        ("MODEL --data in.jsonl --to taken.csv", "is in the way"),
        ("MODEL --data in.jsonl --to out.txt", "neither a .jsonl"),
        ("MODEL --data in.jsonl --to MODEL/out.csv", "into the model"),
        ("MODEL --to out.csv", "--data"),
        ("MODEL --data in.jsonl --to out.csv --top-k 0", "--top-k"),
        ("MODEL --data.path in.jsonl --to out.csv --top_k 0", "--top-k"),
        ("MODEL --data in.jsonl --to out.csv --columns.prompt ask", "'ask', which is not there"),
        ("MODEL --data in.jsonl --to out.csv --columns.promt prompt", "Did you mean prompt"),
        ("MODEL --data in.jsonl --to out.csv --max-length 2", "No example is left"),
        ("MODEL --data in.jsonl mine.jsonl --to out.csv", "give a glob"),
        ("RUN --data in.jsonl --to out.csv --checkpoint all", "one model's"),
        ("MASKED --data in.jsonl --to out.csv", "neither generates"),
    ],
    ids=lambda value: ascii(value[-30:]),
)
def test_mistakes_cost_no_file(run, tiny, tmp_path, monkeypatch, capsys, arguments, message, request):
    names = {"MODEL": tiny(), "RUN": run.path, "MASKED": tiny("bert")}
    request.getfixturevalue("no_weights")
    monkeypatch.chdir(tmp_path)
    for name in ("in.jsonl", "mine.jsonl", "taken.csv.partial"):
        write_jsonl(tmp_path / name, [{"prompt": "red cat", "prediction": "dog"}])
    Path("link.jsonl").symlink_to("in.jsonl")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for name, path in names.items():
        arguments = arguments.replace(name, str(path))
    assert main(["predict", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_rows_that_are_edited_meanwhile_get_no_answers_of_others(tiny, tmp_path, monkeypatch):
    data, load = write_jsonl(tmp_path / "in.jsonl", MANY[:3]), predicting.assemble_for_scoring

    def edit_and_load(*arguments):
        write_jsonl(data, MANY[1:3])
        return load(*arguments)

    monkeypatch.setattr(predicting, "assemble_for_scoring", edit_and_load)
    with pytest.raises(tunery.TuneryError, match="was written to"):
        tunery.predict(tiny(), data, tmp_path / "out.jsonl", **SHORT)
    assert not list(tmp_path.glob("out*"))


def test_a_result_that_was_edited_is_not_replaced(tiny, tmp_path):
    to = tunery.predict(tiny(), MANY[:1], tmp_path / "out.jsonl", **SHORT)
    to.write_text(to.read_text().replace("Say", "Sing"))
    with pytest.raises(tunery.TuneryError, match="not replaced"):
        tunery.predict(tiny(), MANY[:1], to, **SHORT)


def test_a_classifier_gives_the_stock_models_probabilities_whatever_the_rows_labels(head, tiny, tmp_path):
    model = head(id2label=dict(enumerate(["cat", "dog", "=bird"])))
    rows = [*labelled_rows(3), {"text": "red", "label": ["x", "x"]}, {"text": "red " * 400}, {"text": " "}]
    found = read_jsonl(to := tunery.predict(model, rows, tmp_path / "out.jsonl", top_k=2, **EXACT))
    expected = stock_logits(model, [row["text"] for row in rows[:4]]).softmax(1).tolist()
    for row, chances in zip(found, expected, strict=False):
        assert list(row["probabilities"].values()) == pytest.approx(chances, abs=1e-6)
        ranked = sorted(row["probabilities"].items(), key=lambda item: -item[1])
        assert [tuple(entry.values()) for entry in row["top_k"]] == ranked[:2]
        assert (row["prediction"], row["probability"]) == ranked[0]
    assert "over max_length by" in found[4][NOTE] and found[4]["prediction"]
    assert found[5]["prediction"] is None

    unlabelled = [{key: row[key] for key in row if key != "label"} for row in read_jsonl(to)]
    job, _ = trained_on(tiny(), unlabelled, labels=["cat", "dog", "=bird"])
    assert [e.info.label for e in job.sets["train"]["data"]] == column(to)[:5]

    (first,) = read_csv(tunery.predict(model, rows[:1], tmp_path / "out.csv", top_k=1, **EXACT))
    assert list(first) == [
        *("text", "label", "prediction", "probability", "top_k.1.label", "top_k.1.probability"),
        *("probabilities.cat", "probabilities.dog", "probabilities.=bird"),
    ]


def test_several_labels_and_numbers_are_predicted(head, tmp_path):
    (data := tmp_path / "in.txt").write_text("red cat\n\nblue dog sings\n")
    model = head(num_labels=5, problem_type="multi_label_classification")
    found = read_jsonl(tunery.predict(model, data, tmp_path / "out.jsonl", **EXACT))
    assert [row["text"] for row in found] == ["red cat", "", "blue dog sings"]
    chances = stock_logits(model, ["red cat"])[0].sigmoid().tolist()
    assert list(found[0]["probabilities"].values()) == pytest.approx(chances, abs=1e-6)
    assert found[0]["prediction"] == [f"LABEL_{n}" for n, chance in enumerate(chances) if chance > 0.5]
    model = head(num_labels=1)
    (found,) = read_jsonl(tunery.predict(model, [{"text": "red"}], tmp_path / "out.jsonl", **EXACT))
    assert found == {"text": "red", "prediction": pytest.approx(stock_logits(model, ["red"]).item(), 1e-4)}


def test_a_reward_model_scores_pairs_and_single_answers_alike(head, tmp_path):
    model = head("llama", num_labels=1)
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "no"} for row in chat_rows(3)]
    tunery.evaluate(model, data=pairs, to=tmp_path / "eval.jsonl", **EXACT)
    scores = column(tunery.predict(model, pairs, tmp_path / "out.jsonl", **EXACT))
    margins = column(tmp_path / "eval.jsonl", "margin")
    assert [pair["chosen"] - pair["rejected"] for pair in scores] == pytest.approx(margins, abs=1e-6)
    single = column(tunery.predict(model, [*chat_rows(3), MANY[0]], tmp_path / "out.jsonl", **EXACT))
    assert single == [*(pytest.approx(pair["chosen"], abs=1e-6) for pair in scores), None]


def test_rows_on_one_line_or_under_another_name_keep_their_places(head, tmp_path):
    model, rows = head(), [{"text": text} for text in ("red", "", "cat", "")]
    for name in ("first.json", "second.json"):  # the second comes from the cache
        (tmp_path / name).write_text(json.dumps(rows))
        to = tunery.predict(model, tmp_path / name, tmp_path / "out.jsonl", **EXACT)
        assert list(map(bool, column(to))) == [True, False, True, False]


def test_a_second_command_cannot_write_the_same_file(tiny, tmp_path):
    with PartialFile(tmp_path / "out.csv", []).opened({}), pytest.raises(tunery.TuneryError, match="Another"):
        tunery.predict(tiny(), MANY[:1], tmp_path / "out.csv", **SHORT)


def test_a_table_keeps_its_blank_rows(head, tmp_path):
    openpyxl, model = pytest.importorskip("openpyxl"), head()
    (tmp_path / "one.csv").write_text('text\nred\n\ncat\n""\n')
    (tmp_path / "two.csv").write_text("id,text\n1,red\n,\n\n3,cat\n4,\n")
    book = openpyxl.Workbook()
    for cells in (["text"], ["red"], [], ["cat"], [" "], ["dog"]):
        book.active.append(cells)
    book.save(tmp_path / "three.xlsx")
    for name, more in {"one.csv": [], "two.csv": [], "three.xlsx": ["dog"]}.items():
        to = tunery.predict(model, tmp_path / name, tmp_path / "out.csv", **EXACT)
        assert [row["text"] for row in read_csv(to)] == ["red", "", "cat", "", *more]


def test_no_cell_or_header_is_a_formula(tiny, tmp_path, capsys):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", " \n=1", "\uff1d1", "-1\n"]
    plain = ["-3.5", 'a,"b"\n;c', "Привет 😀", "007", ""]
    rows = [{"prompt": "red", "=name": cell} for cell in (*formulas, *plain, -2, [1], "😀" * 20_000)]
    rows[-1]["day"] = datetime.date(2001, 2, 3)
    to = tunery.predict(tiny(), rows, tmp_path / "out.CSV", **SHORT)
    assert to.read_bytes().startswith('\ufeff"prompt","\'=name","day","prediction",'.encode())
    cells = [row["'=name"] for row in read_csv(to)]
    assert cells == [*(f"'{cell}" for cell in formulas), *plain, "-2", "[1]", "😀" * 16_383 + "…"]
    assert read_csv(to)[-1]["day"] == "2001-02-03"
    assert "In 1 of the rows, a cell is truncated" in capsys.readouterr().err


def test_a_live_model_and_a_generator_of_rows(tiny, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny())
    expected = read_jsonl(tunery.predict(tiny(), MANY[:3], tmp_path / "out.jsonl", **SHORT))
    assert read_jsonl(tunery.predict(model, iter(MANY[:3]), tmp_path / "out.jsonl", **SHORT)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dpo", "ppo", "text", "t5"])
def test_other_methods_answer_without_what_only_training_needed(method, tiny, tmp_path):
    settings = {
        "dpo": {"data": [row | {"chosen": "yes", "rejected": "no"} for row in MANY[:4]], "lora": True},
        "ppo": {"method": "ppo", "rewards": [lambda completions: [len(text) for text in completions]]},
        "text": {"method": "text", "data": [{"text": row["prompt"]} for row in MANY]},
        "t5": {"model": tiny("t5")},
    }[method]
    usual = {"model": tiny(), "data": chat_rows(8), "steps": 1, "batch_size": 2, "out": tmp_path / "run"}
    run = tunery.train(**SHORT | usual | settings)
    found = column(tunery.predict(run, MANY[:3], tmp_path / "out.jsonl", **EXACT))
    assert [type(text) for text in found] == [str] * 3


@pytest.mark.slow
def test_images_are_seen_as_in_evaluation(tiny, tmp_path):
    data, model = write_image_rows(tmp_path / "rows.jsonl", image_rows(4)), tiny("smolvlm")
    tunery.evaluate(model, data=data, metrics="f1", to=tmp_path / "eval.jsonl", **SHORT)
    expected = column(tmp_path / "eval.jsonl", "answer")
    to = tunery.predict(model, data, tmp_path / "out.jsonl", **SHORT)
    assert column(to) == expected
    job, _ = trained_on(model, to, columns={"completion": "prediction"})
    assert job.album
    (tmp_path / "1.png").unlink()
    assert None in column(tunery.predict(model, data, to, **SHORT))


@pytest.mark.slow
def test_two_processes_write_what_one_does(tiny, tmp_path):
    data = write_jsonl(tmp_path / "in.jsonl", [*MANY, {"prompt": ""}, *MANY[:58]])
    one = tunery.predict(tiny(), data, tmp_path / "one.jsonl", **IN_CHUNKS)
    two = tunery.predict(tiny(), data, tmp_path / "two.jsonl", **IN_CHUNKS, devices=2)
    assert one.read_bytes() == two.read_bytes()


@pytest.mark.slow
def test_a_killed_process_leaves_its_rows_and_no_lock(tiny, tmp_path):
    script = (
        "import os, sys, tunery, tunery.run.inference.predict_output as p; add = p.PartialFile.add\n"
        "p.PartialFile.add = lambda *given: (add(*given), os._exit(9))\n"
        f"tunery.predict(*sys.argv[1:], **{IN_CHUNKS})"
    )
    arguments = tiny(), write_jsonl(tmp_path / "in.jsonl", MANY), tmp_path / "out.csv"
    assert subprocess.run([sys.executable, "-c", script, *arguments]).returncode == 9
    assert len(read_jsonl(tmp_path / "out.csv.partial")) == 1 + 64
    resumed = tunery.predict(*arguments, **IN_CHUNKS).read_bytes()
    assert resumed == tunery.predict(*arguments, **IN_CHUNKS).read_bytes()


def test_the_slots_of_a_gpu_give_the_same_answers(tiny, tmp_path, request):
    expected = column(tunery.predict(tiny(), MANY[:5], tmp_path / "out.jsonl", **SHORT))
    request.getfixturevalue("gpu_code")
    assert column(tunery.predict(tiny(), MANY[:5], tmp_path / "out.jsonl", **SHORT)) == expected
