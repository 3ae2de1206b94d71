import asyncio
import json
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from cases import CASES
from cases.rl import letters
from harness import EXACT, Rig, losses
from pytest import approx
from tiny_models import WORDS, write_jsonl
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import tunery
from tunery.core.errors import SettingError, TrainingError
from tunery.core.types import Prompted
from tunery.devices.accelerators import open_device
from tunery.methods.rewards.models import ModelReward
from tunery.methods.rewards.rewards import Rewards
from tunery.run.job import new_job
from tunery.settings.loading import make_recipe, make_settings
from tunery.settings.rl import RewardSettings
from tunery.settings.tokenizing import Tokenizing

RECORDS = [
    {
        "given": f"Q{n}",
        "answer": answer,
        "reference": "4",
        "line": n,
        "source": "sums",
        "columns": {"level": n},
    }
    for n, answer in enumerate(["4", "five", " 4"], 1)
]


def rewards(*items):
    listed = make_settings(RewardSettings, {"rewards": list(items)}).rewards
    found = Rewards(listed, None, partial(ModelReward, trust_remote_code=False, settings=Tokenizing()))
    found.load(open_device(EXACT["device"], "fp32"))
    return found


def prompts(records):
    return [
        Prompted(
            prompt_length=1,
            line=1,
            continued=False,
            columns=record["columns"],
            reference=record.get("reference"),
        )
        for record in records
    ]


@pytest.fixture(scope="module")
def classifier(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    labels = {0: "SAD", 1: "GLAD"}
    AutoModelForSequenceClassification.from_pretrained(tiny("bert"), id2label=labels).save_pretrained(folder)
    AutoTokenizer.from_pretrained(tiny("bert")).save_pretrained(folder)
    return str(folder)


def test_a_function_gets_the_prompts_the_completions_and_the_other_columns():
    calls = []
    rewards(lambda prompts, completions, **columns: calls.append((prompts, completions, columns)) or [0] * 3)(
        RECORDS
    )
    assert calls == [(["Q1", "Q2", "Q3"], ["4", "five", " 4"], {"level": [1, 2, 3]})]


def test_a_function_sees_the_whole_rollout_and_a_model_only_this_processs_share(classifier):
    first_of_three = SimpleNamespace(
        team=SimpleNamespace(lead=lambda work: work()), spread=lambda work, items: [*work(items[:1]), 7, 7]
    )
    found = rewards(lambda level: np.divide(level, sum(level)), {"path": classifier, "label": "glad"})
    _, shares, glad = found(RECORDS, first_of_three).T
    assert shares == approx([1 / 6, 2 / 6, 3 / 6]) and glad.tolist()[1:] == [7, 7]


def test_a_function_may_change_its_arguments():
    def turns(prompts, completions):
        for prompt, completion in zip(prompts, completions, strict=True):
            prompt.append({"role": "assistant", "content": completion})
        return list(map(len, prompts))

    record = {**RECORDS[0], "given": [{"role": "user", "content": "Hi"}]}
    assert rewards(turns)([record, record])[:, 0].tolist() == [2, 2]


def test_a_function_in_a_file_is_logged_under_the_name_that_the_recipe_gives(tmp_path):
    (tmp_path / "r.py").write_text("short, long = (lambda completions: [], lambda completions: [])")
    assert rewards(f"{tmp_path}/r.py:short", f"{tmp_path}/r.py:long").names == ["short", "long"]


def test_a_column_of_references_serves_a_row_without_an_answer():
    record = {"given": "Q", "answer": "four", "columns": {"references": ["4", "four"]}}
    assert rewards("F1")([record])[0, 0] == 1


@pytest.mark.parametrize("metric", ["exact_match", "exact-match", "ExactMatch"])
def test_a_reward_is_refused_only_if_no_row_has_what_it_needs(metric, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / metric).mkdir()  # a folder does not hide the metric of its name
    found, bare = rewards(lambda level: 0, metric), [{"columns": {}}] * 500
    found.check(prompts(bare + RECORDS))
    with pytest.raises(SettingError, match=f"{metric} compares a completion with the row's reference"):
        found.check(prompts([*bare, {"columns": {"level": 1}}]))


def test_functions_and_metrics_add_up_by_weight_and_a_missing_one_is_left_out():
    async def hard(level):
        await asyncio.sleep(0)
        return [value if value > 1 else None for value in level]

    async def in_a_notebook():
        return found(RECORDS)

    found = rewards({"path": hard, "weight": 0.5}, "exact_match")
    assert found.keys == ["reward", "reward/hard", "reward/exact_match"]
    np.testing.assert_equal(asyncio.run(in_a_notebook()), [[1, np.nan, 1], [1, 2, 0], [2.5, 3, 1]])


def test_a_classifier_gives_its_labels_probability(classifier):
    records = [{**RECORDS[0], "continued": True}, RECORDS[1], {**RECORDS[2], "answer": "red cat " * 400}]
    found = rewards({"path": classifier, "label": "glad"})(records)[:, 0]
    inputs = AutoTokenizer.from_pretrained(classifier)(["Q14", "five"], padding=True, return_tensors="pt")
    logits = AutoModelForSequenceClassification.from_pretrained(classifier)(**inputs).logits
    assert found[:2] == approx(logits.softmax(1)[:, 1].tolist(), abs=1e-6)
    assert 0 < found[2] < 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda completions: [int(text[-1]) for text in completions],
            "raised ValueError.* on line 2 of sums",
        ),
        (lambda level: np.reshape(level, 3)[5], "raised IndexError.* on 3 completions"),
        (lambda completions: [1], "returned 1 values, on 3 completions, starting with line 1"),
        (lambda completions: 0.5, "returned 0.5, on 3 completions"),
        (lambda completions: [1, 1, "good"], "returned 'good', on line 3"),
        (lambda completions: torch.tensor([1, torch.inf, 1]), "returned inf, on line 2"),
    ],
)
def test_a_broken_reward_is_named_with_the_row(function, message):
    with pytest.raises(TrainingError, match=f"The reward mine {message}"):
        rewards({"path": function, "name": "mine"})(RECORDS)


def test_a_reward_that_cannot_work_is_refused_before_weights_load(tiny, tmp_path, classifier, no_weights):
    for wrong, message in [
        (["exact_mach"], "Did you mean exact_match"),
        ([classifier], "has the labels SAD, GLAD"),
        ([str(tiny())], "no head that scores"),
        ([letters, letters], "two are called 'letters'"),
        ([lambda completions, solution: 0], "takes 'solution', which the data does not have"),
    ]:
        with pytest.raises(SettingError, match=message):
            new_job(make_recipe({**CASES["grpo"](tiny, tmp_path), "batch_size": 4, "rewards": wrong}))


def test_a_run_whose_reward_failed_resumes_as_if_it_had_not(tiny, tmp_path):
    settings = {**EXACT, **CASES["nlpo"](tiny, tmp_path), "batch_size": 8, "steps": 4, "lr": 0.01}
    calls = []

    def flaky(completions):
        calls.append(completions)
        return letters(completions) if len(calls) == 1 else 1 / 0

    unbroken = tunery.train(**settings, out=tmp_path / "unbroken")
    with pytest.raises(TrainingError, match=r"flaky raised ZeroDivisionError.* line \d+ of prompts"):
        tunery.train(**settings | {"rewards": [flaky]}, out=tmp_path / "run")
    assert list(tunery.Run(tmp_path / "run").checkpoints) == [2]
    with pytest.raises(SettingError, match="Pass it again"):
        tunery.resume(tmp_path / "run")
    assert losses(tunery.resume(tmp_path / "run", rewards=[letters])) == losses(unbroken)


def test_every_checkpoint_is_scored_on_new_prompts_without_a_reference(tiny, tmp_path, monkeypatch):
    new = write_jsonl(tmp_path / "new.jsonl", [{"prompt": f"Say {word}"} for word in WORDS])
    more = {
        "batch_size": 8,
        "steps": 2,
        "lr": 0.02,
        "save": {"every": 1},
        "eval": {"data": {"new": str(new)}},
    }
    run = tunery.train(**EXACT | CASES["ppo-lora"](tiny, tmp_path) | more, out=tmp_path / "run")
    monkeypatch.setattr("tunery.methods.rl.policy.Reference", None)
    found = tunery.evaluate(run, checkpoint="all", data={"new": str(new)})
    assert [result["step"] for result in found] == [1, 2]
    assert found[1]["metrics"].keys() == {"new/reward", "new/reward/letters"}
    first = json.loads((run.path / "predictions" / "step-2-new.jsonl").read_text().split("\n")[0])
    assert " ".join(first) == "checkpoint set index line columns loss count prompt answer metrics"
    assert found[1]["metrics"] == approx(
        [event for event in run.metrics if event["event"] == "eval"][-1]["metrics"]
    )

    def stars(stars):  # the training rows have no such column
        return stars

    (found,) = tunery.evaluate(run, data={"new": [{"prompt": "Say red", "stars": 4}]}, rewards=[stars])
    assert found["metrics"]["new/reward"] == 4


@pytest.mark.parametrize(("family", "lora"), [("llama", None), ("llama", {"rank": 8}), ("bert", None)])
def test_a_reward_model_learns_from_pairs_and_rewards_ppo(tiny, tmp_path, family, lora):
    rows = [{"prompt": f"Say {word}", "chosen": f"{word} cat", "rejected": f"{word} dog"} for word in WORDS]
    pairs = str(write_jsonl(tmp_path / "pairs.jsonl", rows))
    settings = {"method": "reward", "model": str(tiny(family)), "data": pairs, "steps": 12, "lr": 0.003}
    run = tunery.train(**EXACT, **settings, lora=lora, eval={"data": pairs}, out=tmp_path / "judge")
    final = json.loads((run.path / "metrics.jsonl").read_text().splitlines()[-1])["metrics"]
    assert final["eval/accuracy"] == 1

    rig = Rig(**CASES["ppo"](tiny, tmp_path) | {"rewards": [str(run.path)]})
    assert np.isfinite(rig.feed.metrics["reward/judge"])
    assert rig.update(1, rig.examples)["grad_norm"] > 0
    chosen, rejected = (
        rig.job.rewards([{"given": row["prompt"], "answer": row[side], "columns": {}} for row in rows])
        for side in ("chosen", "rejected")
    )
    assert (chosen - rejected).mean() == approx(final["eval/margin"], abs=1e-4)
