"""Every tool call of a chat is scored, and a metric without a value decides nothing."""

import json
import math
import re

import pytest
from cases.preferences import pair_rows
from harness import EXACT, Rig
from tiny_models import TEMPLATE, chat_rows

import tunery
from tunery.core.errors import SettingError
from tunery.evaluation import evaluator
from tunery.evaluation.best import Best
from tunery.settings.evaluating import Eval

CALLS = "{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|im_end|>"


def call(number, **more):
    function = {"name": "f", "arguments": {"n": number}}
    return {"role": "assistant", "tool_calls": [{"type": "function", "function": function}], **more}


def chat(*answers):
    """Before each answer, the user or the tool says its place."""
    asked = [{"role": "tool" if n else "user", "content": f"at {n}"} for n in range(len(answers))]
    return {"messages": [message for pair in zip(asked, answers, strict=True) for message in pair]}


DONE = {"role": "assistant", "content": "red"}
ROWS = [chat(call(0), call(1), DONE), chat(call(0, weight=0), call(7), call(2)), chat(DONE)]


@pytest.fixture
def scored(tiny, tmp_path, monkeypatch):
    """The metric and the predictions, for a model that calls `f` with the last number that it was told."""

    def answer(job, scores, executor, prompts, most):
        told = {key: re.findall(r"at (\d)", job.tokenizer.decode(ids))[-1] for key, ids in prompts.items()}
        return {key: (json.dumps({"name": "f", "arguments": {"n": int(n)}}), None) for key, n in told.items()}

    def scored(**settings):
        evaluation = {"data": ROWS, "metrics": "tool_call_match", "best": "tool_call_match"}
        rig, lines = Rig(model=tiny(), data=chat_rows(2), template=file, eval=evaluation, **settings), []
        scoring = evaluator.Evaluator(rig.job, rig.job.sets["eval"])
        assert scoring.settings.best == "eval/tool_call_match"
        event, *_ = scoring.run(rig.learner, lambda *_: None, lambda _, found: lines.extend(found))
        return event["metrics"]["eval/tool_call_match"], lines

    (file := tmp_path / "calls.jinja").write_text(TEMPLATE.replace("<|im_end|>", CALLS))
    monkeypatch.setattr("tunery.evaluation.answering._sampled", answer)
    return scored


@pytest.mark.parametrize("train_on", ["answers", "last", "all"])
def test_every_call_is_scored_once_unless_it_has_weight_0(scored, train_on):
    value, lines = scored(train_on=train_on)
    found = [(p["index"], p.get("turn"), p["metrics"]["tool_call_match"]) for p in lines if "metrics" in p]
    assert found == [(1, None, 1), (0, 1, 1), (0, 3, 1), (1, 3, 0)]
    assert value == 3 / 4 and not any("chat" in line for line in lines)


def test_calls_past_max_length_are_left_out(scored):
    value, lines = scored(max_length=30)
    assert value == 1 and [line["index"] for line in lines if "metrics" in line] == [0]


@pytest.mark.parametrize(
    ("family", "data", "evaluation"),
    [
        ("llama", chat_rows(4), {"metrics": "tool_call_match"}),
        ("llama", pair_rows(4), {"metrics": "tool_call_match", "best": "tool_call_match"}),
        ("bert", [{"text": f"red {n}", "label": n / 8} for n in range(4)], {"best": "pearson"}),
    ],
)
def test_a_metric_that_can_have_no_value_is_refused(tiny, tmp_path, no_weights, family, data, evaluation):
    with pytest.raises(SettingError, match="can have no value on holdout"):
        tunery.train(
            model=tiny(family), data=data, eval={"holdout": 0.25, **evaluation}, out=tmp_path / "run"
        )


def test_fewer_tool_errors_are_better():
    assert Best(Eval(best="eval/tool_errors")).sign == -1


def test_an_evaluation_without_a_value_neither_wins_nor_uses_up_patience():
    best, seen = Best(Eval(best="loss", patience=2)), []
    for step, value in enumerate([math.nan, math.inf, math.nan, 3, math.nan, math.inf, math.nan, 4], 1):
        best.update(step, {"loss": value})
        seen.append(best.out_of_patience)
    assert best.step == 4 and seen == [False] * 7 + [True]
    best = Best(Eval(best="loss", patience=2))
    best.load_state_dict({"step": None, "value": None, "misses": 2})  # as an old run may have it
    assert not best.out_of_patience


def test_a_function_that_never_has_a_value_is_named_once_and_the_run_ends(job, capsys):
    def shy(completions):
        return [None] * len(completions)

    evaluation = {"holdout": 0.2, "every": 1, "metrics": [shy], "best": "shy", "patience": 1}
    run = tunery.train(**job, steps=3, eval=evaluation, max_new_tokens=1)
    said = capsys.readouterr().err
    assert list(run.checkpoints) == [3] and said.count("holdout/shy has no value") == 1
    # An existing run is not refused for a metric that its examples cannot give.
    (found,) = tunery.evaluate(run, metrics="tool_call_match", **EXACT)
    assert found["metrics"]["holdout/tool_call_match"] is None
