import math
from functools import partial

import pytest
import torch
from cases.preferences import pair_rows, rated_rows
from harness import EXACT, Rig, assert_agree, flat, losses
from teams import Step, launch
from tiny_models import chat_rows, labelled_rows, make_tokenizer, write_jsonl
from transformers import AutoModelForCausalLM

import tunery
from tunery.core.errors import DataError
from tunery.devices.team import Team
from tunery.methods.preference import dpo
from tunery.methods.supervised.sft import CrossEntropy
from tunery.run.job import new_job
from tunery.settings.loading import make_recipe


def job(tiny, data, family="llama", **settings):
    return new_job(make_recipe({"model": str(tiny(family)), "data": data, **settings}))


def labels(found):
    return [example.info.desirable for example in found.sets["train"][next(iter(found.sets["train"]))]]


def test_kto_has_trls_loss_and_gradient_however_the_step_is_cut(tiny, tmp_path, monkeypatch):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    tokenizer = make_tokenizer()
    tokenizer.chat_template = None
    rows = [{**row, "completion": " " + row["completion"]} for row in rated_rows(6)]
    keys = {"beta": 0.3, "desirable_weight": 0.8, "undesirable_weight": 1.7}
    rig = Rig(model=str(tiny()), tokenizer=tokenizer, data=rows, shuffle=False, device="cpu", **keys)
    policy, reference = (AutoModelForCausalLM.from_pretrained(tiny()) for _ in range(2))
    rig.executor.backward(CrossEntropy(), rig.examples)  # a step of imitation lifts the baseline above 0
    with torch.no_grad():
        for ours, theirs in zip(rig.weights.masters.values(), policy.parameters(), strict=True):
            theirs.copy_(ours.sub_(ours.grad / 4))
    config = trl.KTOConfig(
        str(tmp_path),
        per_device_train_batch_size=6,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        **keys,
    )
    data = datasets.Dataset.from_list(rows)
    monkeypatch.setattr(datasets.Dataset, "shuffle", lambda self, **_: self)  # the order decides the baseline
    trainer = trl.KTOTrainer(policy, reference, config, train_dataset=data, processing_class=tokenizer)
    loss = trainer.compute_loss(policy, trainer.data_collator(list(trainer.train_dataset)))
    expected = loss.item(), flat(torch.autograd.grad(loss, list(policy.parameters())))
    assert rig.objective.for_step(rig.examples, rig.executor.map).baseline > 0.05
    assert_agree(rig.gradient(), expected)
    assert_agree(rig.gradient(micro_batch_tokens=1), expected)


@pytest.mark.parametrize(("mismatched", "baseline"), [([0.1, 0.5], 0.3), ([0.1, -0.5], 0)])
def test_worked_values(tiny, monkeypatch, mismatched, baseline):
    rig = Rig(model=str(tiny()), data=rated_rows(2), shuffle=False, undesirable_weight=2)
    objective = rig.objective.for_step(rig.examples, lambda *_: mismatched)
    monkeypatch.setattr(dpo, "rewards", lambda *_: torch.tensor([1.0, -2.0]))
    found = objective(rig.network, rig.network.lay_out(rig.examples)).sums.tolist()
    assert found == pytest.approx([1 / (1 + math.exp(1 - baseline)), 2 / (1 + math.exp(baseline + 2))])


def after_imitation(settings, team):
    step = Step(team, settings)
    step.executor.backward(CrossEntropy(), step.examples)
    for piece in step.weights.pieces.values():
        piece.data.sub_(piece.grad / 2)
    step.weights.refresh()
    baseline = step.objective.for_step(step.examples, step.executor.map).baseline
    return baseline, step.gradient(step.examples, micro_batch_tokens=2 * step.examples[0].tokens)


@pytest.mark.slow
def test_the_baseline_is_the_whole_steps_on_several_processes(tiny, tmp_path):
    settings = {"model": str(tiny()), "data": str(write_jsonl(tmp_path / "rated.jsonl", rated_rows(6)))}
    baseline, expected = after_imitation(settings, Team())
    assert baseline > 0.02
    works = {shard: partial(after_imitation, settings | {"shard": shard}) for shard in (False, True)}
    for first, second in launch(2, works).values():
        assert first[0] == second[0] == pytest.approx(baseline, rel=1e-4)
        assert_agree(first[1], expected)


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_kto_starts_at_a_half_and_comes_to_tell_good_from_bad(tiny, tmp_path, family):
    data = str(write_jsonl(tmp_path / "rated.jsonl", rated_rows(6)))
    evaluation = {"data": data, "samples": 0}
    run = tunery.train(
        **EXACT, model=tiny(family), data=data, eval=evaluation, steps=5, lr=3e-3, out=tmp_path / "run"
    )
    before, after = (event["metrics"] for event in run.metrics if event["event"] == "eval")
    assert losses(run)[0] == pytest.approx(0.5)
    assert (before["eval/loss"], before["eval/margin"]) == pytest.approx((0.5, 0), abs=1e-5)
    assert after["eval/margin"] == pytest.approx(
        after["eval/desirable_reward"] - after["eval/undesirable_reward"]
    )
    assert after["eval/margin"] > 0.1 and after["eval/loss"] < 0.49


ASKED = [{"role": "user", "content": "red cat"}]
ANSWER = [{"role": "assistant", "content": "dog sings"}]
SHAREGPT = [{"from": "human", "value": "red cat"}, {"from": "gpt", "value": "dog sings"}]


@pytest.mark.parametrize(
    ("row", "column", "columns"),
    [
        ({"prompt": ASKED, "completion": ANSWER}, "label", None),
        ({"messages": ASKED + ANSWER}, "label", None),
        ({"messages": ASKED, "completion": "dog sings"}, "thumbs", None),
        ({"conversations": SHAREGPT}, "kto_tag", None),
        ({"instruction": "red cat", "input": "", "output": "dog sings"}, "kto_tag", None),
        ({"instruction": "red cat", "completion": "dog sings"}, "label", None),
        ({"completion": ASKED + ANSWER}, "label", None),
        ({"prompt": "red cat", "completion": "dog sings"}, "liked", {"label": "liked"}),
        (
            {"ask": "red cat", "tell": "dog sings"},
            "ok",
            {"prompt": "ask", "completion": "tell", "desirable": "ok"},
        ),
    ],
)
def test_each_layout_chooses_kto_and_gives_the_same_example(tiny, row, column, columns):
    found = job(tiny, [row | {column: flag} for flag in (True, False)], columns=columns)
    assert found.recipe.method == "kto" and labels(found) == [True, False]
    (part,) = found.longest.parts
    assert found.tokenizer.decode(part.ids[part.weights > 0], skip_special_tokens=True) == "dog sings"
    assert found.tokenizer.decode(part.ids).count("red cat") == 1


def test_only_a_chats_last_answer_is_rated_and_a_bad_one_is_no_reference(tiny):
    found = job(tiny, [{"messages": (ASKED + ANSWER) * 2, "label": flag} for flag in (True, False)])
    good, bad = next(iter(found.sets["train"].values()))
    assert good.weight == len(found.tokenizer.encode("dog sings")) + 1
    assert (good.info.reference, bad.info.reference) == ("dog sings", None)


def table(tmp_path, marks):
    path = tmp_path / "rated.csv"
    path.write_text("Prompt,Completion,Label\n" + "".join(f"cat,dog,{mark}\n" for mark in marks), "utf-8")
    return str(path)


def test_labels_as_people_type_them(tiny, tmp_path):
    marks = "TRUE,False, yes,No ,1,0,1.0,-1,Y,n,Good,bad,👍,👎,thumbs up,down"
    found = job(tiny, table(tmp_path, [*marks.split(","), ""]))
    assert labels(found) == [True, False] * 8
    (dropped,) = found.stores["train"]["rated"].account.dropped
    assert dropped["line"] == 18 and "'Label' is empty" in dropped["reason"]


def test_a_slip_among_the_labels_is_reported_and_not_imitated(tiny, tmp_path):
    with pytest.raises(DataError, match=r"rated.csv:7: 'Label' is 'flase'. Write true or false"):
        job(tiny, table(tmp_path, ["true", "false"] * 2 + ["true", "flase"]))


@pytest.mark.parametrize(
    ("family", "rows", "settings", "method"),
    [
        ("llama", [row | {"label": n % 2 == 0} for n, row in enumerate(labelled_rows(4))], {}, "classify"),
        ("bert", rated_rows(4), {"columns": {"text": "prompt"}}, "classify"),
        ("llama", rated_rows(4), {"columns": {"text": "prompt", "label": "label"}}, "classify"),
        ("llama", [row | {"label": n % 2 + (n == 9)} for n, row in enumerate(chat_rows(10))], {}, "sft"),
        ("llama", [row | {"label": "animals"} for row in chat_rows(2)], {}, "sft"),
        ("llama", [row | {"label": True} for row in pair_rows(2)], {}, "dpo"),
    ],
)
def test_other_labels_do_not_choose_kto(tiny, family, rows, settings, method):
    assert job(tiny, rows, family, **settings).recipe.method == method


def test_a_plain_model_is_evaluated_on_the_good_answers(tiny, tmp_path):
    (found,) = tunery.evaluate(tiny(), data=rated_rows(3), to=tmp_path / "predictions", **EXACT)
    assert any(name.endswith("/perplexity") for name in found["metrics"])


def test_sft_still_leaves_out_the_bad_answers(tiny):
    assert [len(kept) for kept in job(tiny, rated_rows(6), method="sft").sets["train"].values()] == [4]


@pytest.mark.parametrize(("rows", "way_out"), [(chat_rows(2), "--columns.desirable"), (pair_rows(2), "dpo")])
def test_rows_without_labels_are_refused(tiny, rows, way_out):
    with pytest.raises(DataError, match=way_out):
        job(tiny, rows, method="kto")


@pytest.mark.parametrize(
    ("marks", "settings", "words"),
    [
        ("1100", {}, None),
        ("1110", {}, "--undesirable-weight 3."),
        ("1110", {"undesirable_weight": 3}, None),
        ("10000", {"desirable_weight": 2}, "--desirable-weight 4."),
        ("11", {}, "Every response is desirable"),
        ("00", {}, "Every response is undesirable"),
        ("10", {"batch_size": 1}, "it is always 0"),
    ],
)
def test_lopsided_data_gets_a_word(tiny, tmp_path, capsys, marks, settings, words):
    job(tiny, table(tmp_path, marks), **settings)
    said = " ".join(capsys.readouterr().err.split())
    assert words in said if words else "Warning" not in said
