import json
import math
from pathlib import Path

import pytest
import torch
from harness import Rig, losses
from tiny_models import chat_rows, make_tokenizer, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import tunery
from tunery.core.errors import DataError, ModelError, SettingError, TrainingError
from tunery.loop.update import learning_rate
from tunery.run.resolving import resolve
from tunery.settings.loading import make_recipe


def events(run, kind="train"):
    return [event for event in run.metrics if event["event"] == kind]


def answer(folder, prompt):
    """What plain transformers generates, special tokens and all."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    )
    return tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0, inputs["input_ids"].shape[1] :])


def test_plain_transformers_gets_the_trained_answers_and_stops(job):
    rows = [{"prompt": "cat", "completion": "sleeps"}, {"prompt": "bird", "completion": "sings red"}]
    run = tunery.train(**job | {"data": rows, "steps": 40, "lr": 1e-2})
    assert answer(run.model, "cat") == "sleeps<|im_end|>"
    assert answer(run.model, "bird") == "sings red<|im_end|>"


def test_a_base_model_without_template_or_pad_token_learns_to_answer_and_stop(job):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = tokenizer.pad_token = None
    rows = [{"prompt": "cat", "completion": " sleeps"}]
    run = tunery.train(**job | {"data": rows, "tokenizer": tokenizer, "steps": 30, "lr": 1e-2})
    assert answer(run.model, "cat") == " sleeps<|im_end|>"


def test_the_run_folder_holds_what_the_contract_lists(job):
    run = tunery.train(**job, steps=2)
    assert {"recipe.yaml", "run.json", "data.json", "metrics.jsonl"} <= {p.name for p in run.path.iterdir()}
    assert (run.recipe["max_length"], run.recipe["method"]) == (256, "sft")
    assert json.loads((run.path / "data.json").read_text())["kept"] == 12
    assert json.loads((run.path / "run.json").read_text())["format"] == 1
    assert {"step", "loss", "grad_norm", "tokens", "seconds"} <= events(run)[0].keys()
    assert not (run.model / "state").exists()


def test_a_resolved_recipe_repeats_its_run_from_another_directory(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = tunery.train(**job | {"data": "chats.jsonl", "lora": {"rank": 2}}, steps=2)
    monkeypatch.chdir(first.path)
    assert losses(tunery.train(first.path / "recipe.yaml", out=tmp_path / "again")) == losses(first)


@pytest.mark.parametrize("packing", [True, False])
def test_an_epoch_has_the_same_steps_packed_or_not(job, packing):
    run = tunery.train(**job | {"data": chat_rows(100), "batch_size": 8, "packing": packing})
    assert [event["examples"] for event in events(run)] == [8] * 12 + [4]
    assert events(run)[-1]["epoch"] == 1


def test_the_last_short_batch_is_divided_by_its_own_count(job, tmp_path):
    rows, frozen = chat_rows(5), job | {"lr": 0, "shuffle": False}
    both = events(tunery.train(**frozen | {"data": rows}))
    (alone,) = events(tunery.train(**frozen | {"data": rows[4:], "out": tmp_path / "alone"}))
    assert len(both) == 2
    assert (both[1]["loss"], both[1]["grad_norm"]) == pytest.approx((alone["loss"], alone["grad_norm"]))


@pytest.mark.parametrize("clip", [0.5, 0])
def test_updates_equal_a_plain_torch_loop(job, clip):
    settings = job | {"steps": 3, "weight_decay": 0.1, "clip": clip, "eps": 1e-3, "schedule": "linear"}
    run = tunery.train(**settings)
    feed, model = Rig(**settings).job.data, AutoModelForCausalLM.from_pretrained(job["model"])
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == matrix], "weight_decay": 0.1 * matrix}
        for matrix in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, eps=1e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 3)
    for step in (1, 2, 3):
        parts = [example.parts[0] for example in feed.examples(step)]
        for part in parts:
            ids = torch.tensor(part.ids).long()[None]
            labels = ids.masked_fill(torch.tensor(part.weights == 0), -100)
            count = sum(other.weights.sum() for other in parts)
            model(ids, labels=labels, num_items_in_batch=count).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip or math.inf)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    trained = AutoModelForCausalLM.from_pretrained(run.model)
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), atol=2e-6, rtol=0)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"schedule": "constant", "warmup": 2}, [0.5, 1, 1, 1]),
        ({"schedule": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"schedule": "cosine", "warmup": 0.5}, [0.5, 1, 1, 0.5]),
        ({"schedule": "linear", "warmup": 8}, [0.125, 0.25, 0.375, 0.5]),
    ],
)
def test_schedules(settings, expected):
    recipe = make_recipe({"model": "m", "data": "d", "lr": 1, **settings})
    assert [learning_rate(recipe, step, 4) for step in (1, 2, 3, 4)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("width", "lora", "rate"),
    [(576, None, 2e-4), (4096, None, 2.9e-5), (576, True, 6e-4), (4096, True, 2.9e-4)],
)
def test_the_default_rate_falls_with_the_models_width(job, width, lora, rate):
    LlamaConfig(hidden_size=width, num_attention_heads=8).save_pretrained(job["out"])
    recipe = make_recipe(job | {"model": job["out"], "tokenizer": job["model"], "lora": lora, "lr": None})
    assert resolve(recipe).recipe.lr == rate


def test_mixed_sources_each_report_a_loss(job, tmp_path):
    other = write_jsonl(tmp_path / "other.jsonl", chat_rows(3))
    data = [{"path": job["data"], "weight": 1}, {"path": str(other), "weight": 1}]
    first, second = events(tunery.train(**job | {"data": data}, steps=2))
    for event in (first, second):
        low, high = sorted([event["loss/chats"], event["loss/other"]])
        assert low < event["loss"] < high


def test_evaluation_loss_is_the_same_packed_or_not_on_named_and_held_out_sets(job, tmp_path):
    sets = {"data": {"a": chat_rows(3), "b": chat_rows(7)}, "holdout": 0.25, "samples": 0}
    packed, padded = (
        events(tunery.train(**job | {"out": tmp_path / str(p)}, steps=1, eval={**sets, "packing": p}), "eval")
        for p in (True, False)
    )
    assert {"a/loss", "b/loss", "holdout/loss"} <= packed[-1]["metrics"].keys()
    assert packed[-1]["metrics"] == pytest.approx(padded[-1]["metrics"], rel=1e-5)


def test_callbacks_save_evaluate_and_stop(job):
    def callback(step):
        assert step.total == 9 and step.metrics["loss"] > 0
        return {1: "save", 2: "evaluate", 3: ["stop", "evaluate"]}[step.number]

    run = tunery.train(**job, steps=9, callbacks=[callback], eval={"holdout": 0.2, "samples": 0})
    assert list(run.checkpoints) == [1, 3]
    assert [event["step"] for event in events(run, "eval")] == [0, 2, 3]
    assert run.model.is_dir()


def test_a_failing_callback_is_named_and_loses_nothing(job):
    def broken(step):
        return 1 / (step.number - 2) and None

    with pytest.raises(TrainingError, match="callback broken failed at step 2"):
        tunery.train(**job, steps=4, callbacks=[broken])
    assert list(tunery.Run(job["out"]).checkpoints) == [2]


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_a_live_model_is_trained_and_left_a_plain_model(job, lora):
    model = AutoModelForCausalLM.from_pretrained(job["model"])
    ids = torch.arange(10, 20)[None]
    before = model(ids).logits
    run = tunery.train(**job | {"model": model, "lora": lora}, steps=2)
    after = model.cpu()(ids).logits
    assert not torch.allclose(after, before)
    torch.testing.assert_close(after, AutoModelForCausalLM.from_pretrained(run.model)(ids).logits)
    assert len(losses(tunery.resume(run.path.rename(run.path.with_name("moved")), steps=3))) == 3


def test_a_run_folder_is_a_model_to_start_from(job, tmp_path):
    first = tunery.train(**job | {"lora": {"rank": 2}, "batch_size": 12, "lr": 1e-2}, steps=3)
    second = tunery.train(**job | {"model": first, "out": tmp_path / "second", "batch_size": 12}, steps=1)
    assert losses(second)[0] < losses(first)[-1] < losses(first)[0]


def test_a_lasting_nan_stops_the_run_with_the_step_and_a_remedy(job):
    model = AutoModelForCausalLM.from_pretrained(job["model"])

    def spoil(step):
        if step.number == 2:
            model.model.norm.register_forward_hook(lambda _, __, output: output * math.nan)

    with pytest.raises(TrainingError, match=r"step 3 the loss is nan.*bf16 or fp32"):
        tunery.train(**job | {"model": model, "precision": "fp16"}, steps=5, callbacks=[spoil])
    saved = AutoModelForCausalLM.from_pretrained(tunery.Run(job["out"]).checkpoints[2])
    assert all(parameter.isfinite().all() for parameter in saved.parameters())


def test_no_input_exceeds_the_models_positions_when_the_tokenizer_sets_no_limit(job, tiny):
    rows = [{"prompt": "cat", "completion": "red " * 200}]
    assert AutoTokenizer.from_pretrained(job["model"]).model_max_length > 1e20
    run = tunery.train(**job | {"model": tiny("gpt2", n_positions=64), "data": rows, "max_length": 999})
    assert events(run)[0]["tokens"] == 64


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"max_length": 3}, DataError, "max_length"),
        ({"eval": {"best": "loss"}}, SettingError, "eval.best needs"),
        ({"callbacks": ["missing.py:f"]}, SettingError, "callbacks: cannot load missing.py"),
        ({"model": "no/such/folder"}, ModelError, "not a folder"),
        ({"tokenizer": True}, SettingError, "tokenizer: True is not"),
        ({"eval": {"holdout": 0.2, "data": {"holdout": chat_rows(2)}}}, SettingError, "Rename yours"),
        ({"data": "missing.jsonl"}, DataError, "missing.jsonl"),
    ],
)
def test_mistakes_are_refused_before_weights_load_and_leave_no_folder(
    job, no_weights, settings, error, message
):
    with pytest.raises(error, match=message):
        tunery.train(**job | settings)
    assert not Path(job["out"]).exists()


def test_an_unknown_lora_target_lists_the_layers(job):
    with pytest.raises(SettingError, match=r"no layer 'qproj'.*q_proj"):
        tunery.train(**job, lora={"targets": ["qproj"]})


def test_a_live_model_with_an_adapter_is_refused_and_taken_once_it_is_merged(job):
    import peft

    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(job["model"]), peft.LoraConfig(r=2))
    with pytest.raises(SettingError, match=r"has an adapter.*merge_and_unload"):
        tunery.train(**job | {"model": model})
    merged = job | {"model": model.merge_and_unload(), "steps": 1}
    with pytest.raises(SettingError, match=r"parameters are frozen. Call model.requires_grad_\(\)"):
        tunery.train(**merged)
    merged["model"].requires_grad_()
    assert tunery.train(**merged).model.is_dir()
