import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from harness import EXACT, Rig, stop_at
from tiny_models import chat_rows

import tunery
from tunery.core.errors import SettingError
from tunery.core.metric import Metric, ratio
from tunery.core.types import Labelled
from tunery.evaluation import answering
from tunery.evaluation.evaluator import Evaluator
from tunery.run.job import new_job
from tunery.sampling.sampler import sample
from tunery.settings.loading import make_recipe


def rig_of(tiny, rows, **evaluation):
    settings = {"model": str(tiny()), "data": chat_rows(6), "max_new_tokens": 4}
    return Rig(**settings, eval={"data": {"set": rows}, **evaluation})


def run(rig, examples=None, **options):
    sets = rig.job.sets["eval"] if examples is None else {"set": examples}
    return Evaluator(rig.job, sets).run(rig.learner, lambda done, total: None, **options)


@pytest.fixture
def sampled(monkeypatch):
    """The prompts that reach the sampler."""
    seen = []

    def spy(network, prompts, **options):
        seen.extend(prompts)
        return sample(network, prompts, **options)

    monkeypatch.setattr(answering, "sample", spy)
    return seen


def test_rows_with_one_prompt_are_one_input_with_several_references(tiny, sampled):
    rows, predictions = chat_rows(70), []

    def count(all_references):
        return map(len, all_references)

    run(rig_of(tiny, rows[:1], metrics="f1"), predicted=lambda _, found: predictions.extend(found))
    rows.append({**rows[0], "completion": predictions[0]["answer"]})
    sampled.clear()
    predictions.clear()
    rig = rig_of(tiny, rows, metrics=["exact_match", count], samples=2)
    event, samples = run(rig, predicted=lambda _, found: predictions.extend(found))
    assert len(sampled) == 70
    assert event["metrics"]["set/exact_match"] == pytest.approx(1 / 70)
    assert event["metrics"]["set/count"] == pytest.approx(73 / 71)
    assert sorted(found["index"] for found in predictions) == list(range(71))
    assert [shown["reference"] for shown in samples["samples"]] == [row["completion"] for row in rows[:2]]
    assert rows[1]["prompt"] in samples["samples"][1]["prompt"]


@pytest.mark.parametrize(("samples", "count"), [(None, 4), (0, 0), (6, 6)])
def test_without_a_generating_metric_only_the_samples_are_generated(tiny, sampled, samples, count):
    event, *others = run(rig_of(tiny, chat_rows(1) + chat_rows(9), samples=samples))
    assert list(event["metrics"]) == ["set/loss", "set/perplexity", "set/token_accuracy"]
    assert len({prompt.tobytes() for prompt in sampled}) == len(sampled) == count
    assert sum(len(other["samples"]) for other in others) == count


def test_a_methods_own_metrics_may_generate_keep_rows_and_add_details(tiny):
    rig = rig_of(tiny, chat_rows(5), samples=0)
    metrics = {
        "loss": ratio("loss", "count"),
        "length": Metric(
            lambda records: [[len(r["answer"]), 1] for r in records], lambda s: s[0], generates=True
        ),
        "median": Metric(
            lambda records: [[r["count"]] for r in records],
            np.median,
            additive=False,
            details=lambda rows: {"seen": len(rows)},
        ),
    }
    scores = replace(rig.job.method.scores(rig.job), metrics=metrics, temperature=1.0)
    rig.job = replace(rig.job, method=replace(rig.job.method, scores=lambda job: scores))
    examples = list(rig.job.sets["eval"]["set"])
    hidden = [replace(example, info=Labelled(label=None)) for example in examples]
    predictions = []
    (event,) = run(rig, examples[:3] + hidden[3:], predicted=lambda _, found: predictions.extend(found))
    assert len(predictions) == 5
    assert event["metrics"]["set/median"] == np.median([example.weight for example in examples[:3]])
    assert event["metrics"]["set/length"] == sum(len(found["answer"]) for found in predictions[:3])
    assert event["seen"] == {"set": 3}
    assert run(rig, examples[:3])[0]["metrics"] == pytest.approx(event["metrics"])
    assert run(rig, hidden) == [{"event": "eval", "metrics": {}}]


@pytest.mark.parametrize("key", ["metrics", "rewards"])
def test_a_function_is_called_on_the_same_rows_whatever_the_hardware(tiny, key):
    calls = []

    def share(number):
        calls.append(number)
        return np.divide(number, sum(number))

    rows = [{"prompt": f"Say {n % 130}", "completion": "red", "number": n} for n in range(131)]
    settings = {"metrics": {"eval.metrics": [share]}, "rewards": {"method": "a2c", "rewards": [share]}}[key]
    rig = Rig(model=str(tiny()), data=rows[:6], max_new_tokens=1, **{"eval.data": {"set": rows}, **settings})
    name = "set/share" if key == "metrics" else "set/reward/share"
    told = []
    first = SimpleNamespace(size=3, lead=lambda work: told.append(work()) or told[-1])
    second = SimpleNamespace(size=3, lead=lambda work: told.pop(0))
    expected = [[0, 130, *range(1, 64)], [*range(64, 128)], [128, 129]]
    for team, tokens in [(rig.executor.team, 1024), (rig.executor.team, 400), (first, 500), (second, 500)]:
        rig.executor.team, rig.network.device.micro_batch_tokens = team, tokens
        calls.clear()
        assert run(rig)[0]["metrics"][name] == pytest.approx(3 / 131)
        assert calls == ([] if team is second else expected)


def test_a_set_without_a_functions_column_is_skipped_by_a_metric_and_named_for_a_reward(tiny, capsys):
    def hard(level):
        return level

    rows = [*chat_rows(2), {"prompt": "Say red", "completion": "red", "level": 1}]
    evaluation = {"data": {"a": rows, "b": rows[:2]}, "metrics": [hard]}
    recipe = {"method": "a2c", "model": str(tiny()), "data": rows, "rewards": [hard], "eval": evaluation}
    job = new_job(make_recipe(recipe))
    names = Evaluator(job, job.sets["eval"]).names
    assert [name for name in names if "hard" in name] == ["a/reward/hard", "a/hard", "b/reward/hard"]
    said = capsys.readouterr().err
    assert "The reward hard takes 'level', which no row of b has" in said and "no row of a" not in said


def test_memory_does_not_grow_with_the_set(tiny):
    def peaks(count):
        rig = rig_of(tiny, [{**row, "notes": "x" * 4000} for row in chat_rows(count)], metrics="exact_match")
        tokens = []
        rig.network.stock.lm_head.register_forward_hook(lambda _, given, out: tokens.append(len(out)))
        evaluator = Evaluator(rig.job, rig.job.sets["eval"])
        tracemalloc.start()
        evaluator.run(rig.learner, lambda done, total: None, intervals=True)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return np.array([peak, max(tokens)])

    assert (peaks(640) < 1.3 * peaks(128)).all()


@pytest.mark.parametrize(
    ("evaluation", "message"),
    [
        ({"metrics": "blue"}, "Choose from exact_match"),
        ({"best": "f1", "metrics": "f1"}, "several sets. Choose one of: a/loss, .* b/f1"),
        ({"best": "a/f1"}, "not measured.* b/loss"),
        ({"metrics": "f1", "data": [{"text": "red cat sings"}]}, "f1 needs rows with a prompt"),
        ({"metrics": [lambda level: 0]}, "takes 'level', which no row of a has.* all_references, prompt, "),
    ],
)
def test_a_wrong_metric_is_refused_before_weights_load(tiny, tmp_path, monkeypatch, evaluation, message):
    monkeypatch.setattr(
        "tunery.methods.method.Resolved.load", lambda *_, **__: pytest.fail("weights were loaded")
    )
    sets = {"a": chat_rows(2), "b": chat_rows(3)}
    with pytest.raises(SettingError, match=message):
        tunery.train(model=tiny(), data=chat_rows(4), out=tmp_path / "run", eval={"data": sets, **evaluation})


def test_the_best_model_and_patience_survive_a_resume(tiny, tmp_path):
    scores = iter([9, 1, 5, 2, 3, 4])

    def scripted(completions):
        return [next(scores)] * len(completions)

    evaluation = {
        "data": chat_rows(2),
        "every": "epoch",
        "metrics": [scripted],
        "best": "scripted",
        "patience": 3,
    }
    settings = {
        "model": tiny(),
        "data": chat_rows(6),
        "batch_size": 3,
        "epochs": 20,
        "max_new_tokens": 2,
        **EXACT,
    }
    run = tunery.train(
        **settings, out=tmp_path / "run", eval=evaluation, save={"keep": 1}, callbacks=stop_at(7)
    )
    tunery.resume(run, eval={"metrics": [scripted]})
    assert [event["step"] for event in run.metrics if event["event"] == "eval"] == [0, 2, 4, 6, 8, 10]
    assert list(run.checkpoints) == [4, 7, 10]
    final, best, last = (
        (f / "model.safetensors").read_bytes() for f in (run.model, run.checkpoint(4), run.checkpoint(10))
    )
    assert final == best != last
