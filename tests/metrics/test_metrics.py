import json
import sys

import numpy as np
import pytest

from tunery.core.errors import SettingError, TrainingError
from tunery.core.metric import Metric, ratio
from tunery.evaluation.tally import Tally
from tunery.metrics import find_metrics, scorer

ANSWERS = ["the cat sat on the mat today", "a dog runs in the park", "birds sing"]
REFERENCES = [
    ["the cat sat on a mat", "a cat sat on the mat today"],
    ["the dog runs in the green park"],
    ["small birds sing loudly", "birds are singing"],
]


def measure(wanted, records):
    found = {}
    for name, metric in find_metrics([wanted]).items():
        tally = Tally(metric)
        for index, record in enumerate(records):
            tally.add(np.asarray(metric.statistics([record]), np.float64), [index])
        found[name] = tally.value()
    return found


def records_of(answers, references):
    return [{"answer": a, "references": r} for a, r in zip(answers, references, strict=True)]


@pytest.mark.parametrize(
    ("answer", "reference", "pattern", "right"),
    [
        ("So 5 + 5.\n#### 1000", "It is so.\n#### 1,000", None, 1),
        ("#### $1,000.00.", "#### 1000", None, 1),
        ("#### -3 degrees\nQuestion: more\n#### 9", "#### -3", None, 1),
        ("#### 3.5", "#### 3", None, 0),
        ("#### 3.5x", "#### 3", None, 0),
        ("#### 1/2", "#### 1", None, 0),
        ("#### 1,2", "#### 12", None, 0),
        ("It is 72", "#### 72", None, 0),
        ("#### Paris", "#### Paris ", None, 1),
        ("<think>hm</think> Paris\n", "Paris", None, 1),
        ("7", "007", None, 0),
        ("2 and 3 make 5", "5", r"\d+", 1),
        ("Answer: B", "So, Answer: B.", r"Answer: (\w)", 1),
        ("B", "B", r"Answer: (\w)", 0),
    ],
)
def test_exact_match_compares_final_answers(answer, reference, pattern, right):
    assert scorer("exact_match", pattern)([answer], [reference]) == [right]


def test_bleu_and_chrf_summed_by_input_equal_sacrebleus_corpus_scores():
    sacrebleu = pytest.importorskip("sacrebleu")
    streams = [[r[i] if i < len(r) else None for r in REFERENCES] for i in range(2)]
    records = records_of(ANSWERS, REFERENCES)
    records.append({**records[0], "repeat": True})
    assert measure("bleu", records)["bleu"] == pytest.approx(sacrebleu.corpus_bleu(ANSWERS, streams).score)
    assert measure("chrf", records)["chrf"] == pytest.approx(sacrebleu.corpus_chrf(ANSWERS, streams).score)
    alone = [sacrebleu.sentence_bleu(a, r).score for a, r in zip(ANSWERS, REFERENCES, strict=True)]
    assert scorer("bleu")(ANSWERS, REFERENCES) == pytest.approx(alone)


def test_rouge_equals_the_packages_and_reads_other_scripts():
    package = pytest.importorskip("rouge_score.rouge_scorer")
    judge = package.RougeScorer(["rouge1", "rouge2", "rougeL"])
    scores = [judge.score_multi(r, a) for a, r in zip(ANSWERS, REFERENCES, strict=True)]
    expected = {name: np.mean([score[name].fmeasure for score in scores]) for name in scores[0]}
    assert measure("rouge", records_of(ANSWERS, REFERENCES)) == pytest.approx(expected)
    assert scorer("rouge1")(["Кот спит", "猫が寝る"], ["кот ест", "猫が寝る"]) == [0.5, 1.0]
    assert scorer("rouge1")(["दिन अच्छा।", "a_b ❤️"], ["दान अच्छा", "a b"]) == [0.5, 1.0]


def test_token_f1_takes_the_best_reference_and_is_missing_without_one():
    found = scorer("f1")(["The red cat!", "cat", "cat"], [["dog", "a red cat sleeps"], "dog", None])
    assert found == [pytest.approx(0.8), 0, None]


def test_distinct_counts_over_the_set_and_as_a_reward_within_one_answer():
    assert measure("distinct-2", records_of(["a b c", "a b d"], [[], []])) == {"distinct-2": 3 / 4}
    assert scorer("distinct-1")(["a a b b", "a b", ""]) == [0.5, 1, 0]


def test_valid_json_is_strict():
    assert scorer("valid_json")([' {"a": [1]} ', '{"a": 1} more', "NaN", "[" * 10**5]) == [1, 0, 0, 0]


def test_tool_calls_match_by_name_and_arguments_in_any_order():
    calls = [{"name": "add", "arguments": {"a": 1, "b": {"c": "2"}}}, {"name": "now", "arguments": {}}]
    answers = {
        '<c>{"name":"now","parameters":{}}</c> {"arguments": {"b": {"c": "2"}, "a": 1.0}, "name": "add"}': 1,
        json.dumps([{"function": {**call, "arguments": json.dumps(call["arguments"])}} for call in calls]): 1,
        json.dumps(calls).replace('"2"', "2"): 0,
        json.dumps(calls[:1]): 0,
        "<function=add>": 1,
        "{ no": 0,
    }
    for answer, right in answers.items():
        called = {"answer": answer, "references": ["<function=add>"], "tool_calls": calls}
        no_call = {"answer": "Hello", "references": ["Hello"]}
        assert measure("tool_call_match", [called, no_call]) == {"tool_call_match": right}, answer


def test_a_function_gets_only_the_arguments_that_it_takes_and_may_skip_rows():
    def level_of(completions, level):
        return [None if text == "skip" else value for text, value in zip(completions, level, strict=True)]

    rows = [("a", 1), ("skip", 9), ("b", 3)]
    records = [{"answer": text, "columns": {"level": level, "other": 0}} for text, level in rows]
    assert measure(level_of, records) == {"level_of": 2}


def test_a_function_may_be_async_and_gets_none_for_what_a_row_lacks():
    async def hard(level, **others):
        assert others == {"prompts": ["Q"], "completions": ["a"], "references": [None]}
        return (value is None for value in level)

    assert measure(hard, [{"prompt": "Q", "answer": "a", "references": []}]) == {"hard": 1}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completions: 0.5, "returned 0.5, on 2 completions"),
        (lambda completions: {0: 1, 1: 1}, "returned {0: 1, 1: 1}"),
        (
            lambda completions: map(int, completions),
            "raised ValueError.* example 1 of dev.* can take prompts",
        ),
    ],
)
def test_a_broken_function_is_named(function, message):
    records = [{"index": index, "source": "dev", "answer": text} for index, text in enumerate("7a")]
    with pytest.raises(TrainingError, match=f"metric lambda {message}"):
        find_metrics([function])["lambda"].statistics(records)


def test_unknown_names_and_broken_patterns_are_refused():
    with pytest.raises(SettingError, match=r"Did you mean bleu\? Choose from exact_match, .*loss"):
        find_metrics(["blue"], reported=["loss"])
    with pytest.raises(SettingError, match="answer_pattern"):
        find_metrics(["exact_match"], "(")
    assert list(find_metrics(["loss", "distinct_2"], reported=["loss"])) == ["distinct-2"]


def test_no_metric_takes_the_place_of_another_of_its_name():
    def f1(completions):
        return []

    assert find_metrics(["F1"], reported=["f1"]) == {}  # a classifier's own
    for wanted in ([f1, "f1"], ["f1", f1]):
        with pytest.raises(SettingError, match="two metrics are called 'f1'"):
            find_metrics(wanted)


def test_a_functions_file_keeps_what_it_adds_to_the_import_path(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", before := list(sys.path))
    expected = ["lib", *before]
    (tmp_path / "mine.py").write_text("import sys\nsys.path.insert(0, 'lib')\nscore = lambda: []")
    find_metrics([f"{tmp_path}/mine.py:score"])
    assert sys.path == expected


@pytest.mark.parametrize("metric", [ratio("x"), Metric(list, lambda rows: rows[:, 0].mean(), additive=False)])
def test_intervals_are_as_wide_as_the_standard_error_says_whatever_the_chunks(metric):
    rows = np.stack([np.arange(400) % 2, np.ones(400)], 1)
    intervals = []
    for size in (400, 7):
        tally = Tally(metric, seed=0)
        for start in range(0, 400, size):
            tally.add(rows[start : start + size], list(range(400))[start : start + size])
        intervals.append(tally.interval())
    assert intervals[0] == pytest.approx(intervals[1])
    assert intervals[0] == pytest.approx([0.5 - 1.96 * 0.025, 0.5 + 1.96 * 0.025], abs=0.012)


@pytest.mark.parametrize(("right", "expected"), [(0, [0, 0.5615]), (1, [0.0615, 0.7923]), (3, [0.4385, 1])])
def test_a_share_of_a_few_rows_has_wilsons_interval(right, expected):
    tally = Tally(find_metrics(["exact_match"])["exact_match"])
    tally.add(np.array([[n < right, 1] for n in range(3)] + [[0, 0]], float), [0, 1, 2, 3])
    assert tally.interval() == pytest.approx(expected, abs=1e-4)


def test_equal_scores_that_are_no_share_have_no_interval():
    tally = Tally(find_metrics(["f1"])["f1"], seed=0)
    tally.add(np.array([[0.3, 1]] * 3), [0, 1, 2])
    assert tally.interval() is None
