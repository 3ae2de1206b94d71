"""Which rows are learned how, which teachers are refused, and what evaluation says of a student."""

import shutil

import pytest
from cases.distill import CASES, WIDER
from harness import EXACT, Rig, losses, stop_at
from tiny_models import chat_rows, make_tokenizer, write_jsonl

import tunery
from tunery.core.errors import DataError, ModelError, SettingError, TrainingError, TuneryError
from tunery.core.types import Prompted
from tunery.models.loading import locating
from tunery.run.job import new_job
from tunery.settings.loading import make_recipe


@pytest.fixture
def settings(tiny, tmp_path):
    return {**EXACT, **CASES["distill"](tiny, tmp_path), "batch_size": 4}


def said(role, text):
    return {"role": role, "content": text}


ASKED = [said("user", "Say red"), said("assistant", "red"), said("user", "Say blue")]


@pytest.mark.parametrize(
    ("rows", "more", "bare"),
    [
        (
            [{"prompt": "a", "completion": "b"}, {"prompt": "c"}, {"prompt": "d", "completion": ""}],
            {},
            [0, 1, 1],
        ),
        ([{"messages": ASKED}, {"messages": ASKED[:2]}], {}, [1, 0]),
        ([{"q": "a"}, {"q": "c", "ref": "d"}], {"columns": {"prompt": "q", "completion": "ref"}}, [1, 0]),
        ([{"q": "a", "a": "b", "why": "c"}], {"columns": {"reasoning": "why"}}, [0]),
        ([{"text": "red cat"}], {}, [0]),
        ([{"messages": ASKED, "prediction": "blue"}], {}, [0]),
        ([{"question": "a", "answer": 0}], {}, [0]),
        ([{"question": "a", "answer": "b"}], {"on_policy": True}, [1]),
    ],
)
def test_a_teacher_chooses_the_method_and_each_row_its_form(settings, rows, more, bare, no_weights):
    job = new_job(make_recipe(settings | {"data": rows} | more))
    (examples,) = job.sets["train"].values()
    assert job.recipe.method == "distill" and job.feed.generates == any(bare)
    assert [isinstance(example.info, Prompted) for example in examples] == bare


def test_a_misspelt_answer_column_does_not_make_the_rows_bare(settings, no_weights):
    with pytest.raises(DataError, match="'anser', which is not there"):
        new_job(make_recipe(settings | {"columns": {"completion": "anser"}}))


def test_what_cannot_work_is_refused_before_weights_load(settings, tiny, tmp_path, no_weights):
    other = shutil.copytree(tiny(), tmp_path / "other")
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained(other)
    for changes, message in [
        (
            {"teacher": other},
            "(?s)'<think>' for the teacher.*tunery predict .*other --data .* --to answers.jsonl",
        ),
        ({"new_tokens": ["<mine>"]}, "Leave out new_tokens"),
        ({"teacher": tiny("t5")}, "not a decoder"),
        ({"model": tiny("t5")}, "needs a causal LM"),
        ({"teacher": tmp_path / "nowhere"}, "^teacher: .*nowhere is not a folder"),
        ({"method": "sft"}, "sft does not use one"),
        ({"method": "distill", "teacher": None}, "add --teacher"),
        ({"rollout": {"group": 4}}, "rollout.group"),
    ]:
        with pytest.raises(TuneryError, match=message):
            tunery.train(**settings | changes, out=tmp_path / "run")
    with pytest.raises(TrainingError, match="teacher: its weights take"):
        tunery.train(**settings, memory="1MB", out=tmp_path / "run")


def test_rows_fit_the_teachers_positions(settings, tiny, no_weights):
    job = new_job(make_recipe(settings | {"teacher": tiny("gpt2", n_positions=40)}))
    assert job.recipe.max_length == 40 >= job.longest.tokens


def test_a_hub_teacher_is_pinned_to_its_commit(settings, monkeypatch, no_weights):
    asked, folder = [], settings["teacher"]
    monkeypatch.setattr(locating, "pin", lambda *given: asked.append(given) or ("c" * 40, folder))
    job = new_job(make_recipe(settings | {"teacher": "some/teacher", "teacher_revision": "v1"}))
    assert (job.recipe.teacher_revision, asked) == ("c" * 40, [("some/teacher", "v1")])


@pytest.mark.slow
def test_a_resume_takes_a_moved_teacher_and_refuses_a_changed_one(settings, tiny, tmp_path):
    teacher = shutil.copytree(settings["teacher"], tmp_path / "teacher")
    settings |= {"teacher": teacher, "steps": 2}
    run = tunery.train(**settings, callbacks=[stop_at(1)], out=tmp_path / "run")
    moved = teacher.rename(tmp_path / "moved")
    assert tunery.export(run.path, to=tmp_path / "export").is_dir()
    assert tunery.predict(run.path, chat_rows(1), tmp_path / "answers.jsonl").is_file()
    shutil.copytree(tiny("gemma", **WIDER, initializer_range=0.2), teacher)
    with pytest.raises(ModelError, match="has changed or is another"):
        tunery.resume(run.path)
    with pytest.raises(SettingError, match="teacher_revision cannot change"):
        tunery.resume(run.path, teacher_revision=None)
    assert len(losses(tunery.resume(run.path, teacher=moved))) == 2
    assert tunery.train(**settings | {"teacher": moved}, out=run.path, resume=True).model.is_dir()


def test_a_teacher_that_fails_the_guard_runs_padded_and_its_pass_is_planned_for(settings, tiny):
    rig, wide = (
        Rig(**settings | {"teacher": tiny("mamba")}),
        Rig(**settings | {"teacher": tiny(intermediate_size=4096)}),
    )
    assert rig.network.backend.packed and not rig.objective.teacher.network.backend.packed
    assert wide.objective.teacher.network.backend.packed
    assert wide.executor.plan.other_bytes > 3 * 4096 * 4 > rig.executor.plan.other_bytes


@pytest.mark.slow
def test_a_forecast_counts_the_teacher_and_the_sampling(settings, tiny, tmp_path):
    mixed = settings | CASES["distill-mixed-lora"](tiny, tmp_path) | {"teacher": tiny(intermediate_size=4096)}
    found = tunery.plan(**mixed)
    assert found["memory"]["frozen models"] > 2 * 3 * 4096 * 32 * 4 and "sampling" in found["time"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distill", "distill-on-policy"])
def test_a_student_comes_closer_to_a_run_that_teaches_it(name, tiny, tmp_path):
    common = {**EXACT, "batch_size": 8, "lr": 3e-3, "steps": 20, "system": "red cat sings"}
    teacher = tunery.train(**common, model=tiny("qwen"), data=chat_rows(40), out=tmp_path / "teacher")
    settings = CASES[name](tiny, tmp_path) | common | {"teacher": teacher.path}
    run = tunery.train(**settings, eval={"holdout": 0.3, "best": "reverse_kl"}, out=tmp_path / "run")
    before, after = (event["metrics"] for event in run.metrics if event["event"] == "eval")
    assert after["holdout/loss"] < 0.6 * before["holdout/loss"]
    assert after["holdout/loss"] == after["holdout/forward_kl" if name == "distill" else "holdout/reverse_kl"]
    assert tunery.evaluate(run.path)[0]["metrics"] == pytest.approx(after, rel=1e-4)


@pytest.mark.slow
def test_any_run_or_model_can_be_compared_with_a_teacher(settings, tmp_path):
    teacher, model = settings.pop("teacher"), settings["model"]
    prompts = write_jsonl(tmp_path / "new.jsonl", [{"prompt": f"Say {n}"} for n in range(4)])
    own = {"lora": {"rank": 2}, "loss": lambda logprobs: -logprobs, "eval": {"holdout": 0.3}}
    run = tunery.train(**settings, **own, steps=1, out=tmp_path / "sft")
    assert tunery.evaluate(run.path, teacher=teacher)[0]["metrics"]["holdout/forward_kl"] > 0.01
    untrained, _ = tunery.evaluate(run.path, data=prompts, teacher=teacher, untrained=True)
    same = {key: settings[key] for key in ("system", "max_new_tokens", *EXACT)} | {"to": tmp_path / "to"}
    (alone,) = tunery.evaluate(model, data=prompts, teacher=teacher, **same)
    assert alone["metrics"] == pytest.approx(untrained["metrics"], rel=1e-4)
    (itself,) = tunery.evaluate(model, data=prompts, teacher=model, **same)
    assert itself["metrics"]["new/agreement"] == 1 and abs(itself["metrics"]["new/reverse_kl"]) < 1e-6
