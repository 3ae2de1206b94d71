"""From a first plan to training on a model's own predictions, by the command line."""

import json

import pytest
from harness import DEVICE, losses
from tiny_models import chat_rows, write_jsonl

import tunery
from tunery.cli.main import main


@pytest.mark.slow
def test_plan_sweep_fork_predict_and_train_on_the_predictions(tiny, tmp_path, monkeypatch, capsys):
    def command(line):
        capsys.readouterr()
        assert main(f"{line} --device {DEVICE} --precision fp32".split()) == 0
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "chats.jsonl", chat_rows(16))
    questions = [{"prompt": row["prompt"], "id": number} for number, row in enumerate(chat_rows(6))]
    write_jsonl(tmp_path / "questions.jsonl", questions)
    (tmp_path / "recipe.yaml").write_text(
        f"model: {tiny()}\ndata: chats.jsonl\nbatch_size: 4\nepochs: 2\n"
        "save: {every: 3}\neval: {holdout: 0.25, samples: 0}\n"
    )

    plan = json.loads(command("plan recipe.yaml --json"))
    assert plan["fits"]

    first, second = json.loads(command("sweep recipe.yaml --vary lr=0,3e-3 --devices 2 --out sweep --json"))
    assert first["settings"] == {"lr": 3e-3} and first["score"] < second["score"]
    best = tunery.Run(first["run"])
    assert len(losses(best)) == plan["steps"] == 6

    command(f"resume {best.path} --checkpoint 3 --out fork --lr 1e-3")
    forked = losses(tunery.Run("fork"))
    assert forked[:4] == pytest.approx(losses(best)[:4]) and forked[4:] != losses(best)[4:]

    command("predict fork --data questions.jsonl --to answers.jsonl --max-new-tokens 5")
    answers = [json.loads(line) for line in (tmp_path / "answers.jsonl").read_text().splitlines()]
    assert [{key: row[key] for key in ("prompt", "id")} for row in answers] == questions

    shown = json.loads(command(f"inspect --model {tiny()} --data answers.jsonl --show all --json"))
    for row, example in zip(answers, shown["examples"], strict=True):
        assert row["prediction"].strip() in "".join(example["trained"])
    command(f"train --model {tiny()} --data answers.jsonl --steps 4 --lr 3e-3 --out student")
    learned = losses(tunery.Run("student"))
    assert learned[-1] < learned[0]
