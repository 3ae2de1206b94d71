"""Whole runs on two processes, all in one launch, against the same runs on one."""

import os
import signal
import time
from functools import partial

import pytest
import torch
from cases import CASES
from harness import assert_agree, losses, signal_in_pass, stop_at
from safetensors.torch import load_file
from teams import Step, launch, resume, train
from tiny_models import chat_rows, write_jsonl
from transformers import AutoModelForCausalLM

import tunery
from tunery.core.errors import DataError, StorageError, TrainingError
from tunery.devices.team import Team
from tunery.loop.steps import train_steps
from tunery.methods.supervised import sft

pytestmark = pytest.mark.slow

VARIANTS = {
    "whole": {"weight_decay": 0.1, "clip": 0.5},
    "lora": {"lora": {"rank": 4}, "new_tokens": ["<new>", "<newer>"]},
    "thawing": {"freeze": ["layers.*"], "unfreeze": {3: ["layers.1"]}},
    "ppo": None,
}
LAYOUTS = pytest.mark.parametrize("shard", [False, True], ids=["replicated", "sharded"])


def stopped_and_resumed(team, folder, shard, **settings):
    train(team, **settings, shard=shard, out=folder, callbacks=[stop_at(2)])
    return resume(team, folder, shard=shard)


def rank_one_meets(trouble, team, **settings):
    """Train, with `trouble()` called in the second process's second pass."""
    calls, objective = [], sft.CrossEntropy.__call__

    def troubled(*arguments):
        calls.append(None)
        if team.rank == 1 and len(calls) == 2:
            trouble()
        return objective(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sft.CrossEntropy, "__call__", troubled)
        return train(team, **settings)


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def run_out_of_memory():
    raise torch.OutOfMemoryError


def refuse():
    raise TrainingError("The reward failed.")


def abandoned(team, **settings):
    with pytest.MonkeyPatch.context() as patch:
        signal_in_pass(2, 1, patch, team)
        return train(team, **settings, micro_batch_tokens=1)


def signalled_while_waiting(team, **settings):
    """The second process gets the signal in an exchange, where no handler runs."""
    second = team.gather(os.getpid())[1]

    def hang(step):
        time.sleep(0.5)
        os.kill(second, signal.SIGUSR1)
        time.sleep(600)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tunery.run.signals._PATIENCE", 0.2)
        return train(team, **settings, callbacks=[hang])


def words_of_a_wait(team):
    said = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tunery.devices.distributed.heartbeat._QUIET_WAIT", 0.2)
        patch.setattr("tunery.devices.distributed.heartbeat.say_aloud", said.append)
        team.lead(lambda: time.sleep(3))
    return said


def in_small_buckets(trouble, team, **settings):
    """The gradient, and how many buckets had gone when the backward pass came to the first block.

    There, the second process meets `trouble` once.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tunery.models.weights.buckets._BUCKET", 1)
        step, sent = Step(team, settings), []

        def note(_):
            sent.append(len(step.executor._buckets._sent))
            if team.rank == 1 and len(sent) == 1:
                trouble()

        first = step.executor.network.blocks[0]
        first.register_forward_hook(lambda *seen: seen[-1].register_hook(note) and None)
        return step.gradient(step.examples), sent


def is_sharded_when_weights_take(share, team, **settings):
    with pytest.MonkeyPatch.context() as patch:
        room = 1e12 if team.leads else 1e10  # one small device is enough
        patch.setattr("tunery.run.learner.sharding.ceiling", lambda _, device: device.used_memory() + room)
        patch.setattr("tunery.run.learner.sharding.weight_bytes", lambda *_: share * 1e10)
        weights = Step(team, settings).weights
    return weights.held < weights.count


def backend_when_rank_one_doubts(team, **settings):
    """In bf16 a doubt is tried again, and sharded processes must make those passes together."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tunery.models.guard._relative", lambda *_: float(team.rank))
        return Step(team, settings | {"shard": True, "precision": "bf16"}).executor.network.backend.name


def trackers_opened(team, **settings):
    opened = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tunery.run.trainer.open_trackers", lambda *_: opened.append(None) or [])
        train(team, **settings)
    return len(opened)


def evaluated(team, **settings):
    step = Step(team, settings)
    examples = list(step.job.sets["train"]["chats"])
    return (
        step.executor.map(lambda _, batch: [example.tokens for example in batch.examples], examples),
        step.executor.spread(lambda items: [(item, team.rank) for item in items], range(7)),
        step.executor.spread(list, ["only"]),
        [example.tokens for example in examples],
    )


@pytest.fixture(scope="module")
def recipes(tiny, folder):
    """Seven rows in batches of three: every third step has one example, and leaves a process idle."""
    data = str(write_jsonl(folder / "chats.jsonl", chat_rows(7)))
    plain = {"model": str(tiny()), "data": data, "batch_size": 3, "lr": 1e-3, "steps": 5}
    watch = {"eval": {"data": data, "metrics": ["f1"], "samples": 7}, "max_new_tokens": 3}
    found = {name: plain | (more or CASES[name](tiny, folder)) for name, more in VARIANTS.items()}
    return found | {"plain": plain, "watched": plain | watch}


@pytest.fixture(scope="module")
def alone(recipes, folder):
    return {name: train(Team(), **keys, out=folder / f"alone-{name}") for name, keys in recipes.items()}


@pytest.fixture(scope="module")
def together(recipes, folder, tiny, alone):
    plain, works = recipes["plain"], {}

    def add(key, work, *arguments, **settings):
        works[key] = partial(work, *arguments, **settings, out=folder / "-".join(map(str, key)))

    for shard in (False, True):
        for name in VARIANTS:
            add((name, shard), train, **recipes[name], shard=shard, callbacks=[stop_at(2)])
        add(("watched", shard), train, **recipes["watched"], shard=shard)
        add(("terminated", shard), rank_one_meets, terminate, **plain, shard=shard)
        add(("abandoned", shard), abandoned, **plain | {"batch_size": 7}, shard=shard)
        add(("evaluated", shard), evaluated, **plain, shard=shard)
        add(("bf16", shard), train, **plain, shard=shard, precision="bf16")
        noisy = plain | {"model": str(tiny("gpt2")), "dropout": 0.1, "shard": shard}
        add(("noisy", shard), train, **noisy)
        works["noisy resumed", shard] = partial(stopped_and_resumed, folder=folder / f"noisy{shard}", **noisy)
    for name in VARIANTS:
        begun = train(Team(), **recipes[name], out=folder / f"begun-{name}", callbacks=[stop_at(2)])
        works["grown", name] = partial(resume, folder=begun.path, shard=True)
    add(("full",), rank_one_meets, run_out_of_memory, **plain)
    add(("refused",), rank_one_meets, refuse, **plain)
    add(("waiting",), signalled_while_waiting, **plain)
    for name, settings in buckets_jobs(plain, tiny).items():
        add(("buckets", name), in_small_buckets, bool, **settings)
    add(("buckets", "refused"), in_small_buckets, refuse, **plain)
    add(("buckets", "full"), in_small_buckets, run_out_of_memory, **plain)
    works["words"] = words_of_a_wait
    add(("doubted",), backend_when_rank_one_doubts, **plain)
    add(("tracked",), trackers_opened, **plain | {"steps": 1})
    add(("skipping",), train, **plain | {"model": str(tiny("bart", encoder_layerdrop=0.1))}, shard=True)
    for share in (0.5, 0.9):
        add(("automatic", share), is_sharded_when_weights_take, share, **plain)
    works["taken"] = partial(train, **plain, out=alone["plain"].path)
    works["unequal"] = lambda team: train(
        team, **plain | {"data": chat_rows(5 + team.rank)}, out=folder / "odd"
    )
    works["dropout"] = first_draws
    return launch(2, works)


def buckets_jobs(plain, tiny):
    return {
        "tied": plain,
        "untied": plain | {"model": str(tiny(tie_word_embeddings=False))},
        "frozen": plain | {"freeze": ["layers.1.mlp"]},
        "bf16": plain | {"precision": "bf16"},
    }


def first_draws(team):
    class Feed:
        steps_per_epoch = 1

        def examples(self, step):
            self.metrics = {"feed": float(torch.rand(()))}
            return []

    steps = train_steps(
        Feed(), lambda *_: {"update": float(torch.rand(()))}, seed=0, done=0, total=1, rank=team.rank
    )
    return next(steps).metrics


def assert_same_run(found, expected):
    assert losses(found) == pytest.approx(losses(expected), rel=1e-4, abs=1e-5)
    ours, theirs = (load_file(run.model / "model.safetensors") for run in (found, expected))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-4)


@LAYOUTS
@pytest.mark.parametrize("name", VARIANTS)
def test_a_run_saved_on_two_processes_goes_on_in_one(together, alone, name, shard):
    run = together[name, shard][0]
    assert list(run.checkpoints) == [2]
    assert_same_run(tunery.resume(run), alone[name])
    assert (run.recipe["devices"], run.recipe["shard"]) == (1, None)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_run_saved_in_one_process_goes_on_sharded(together, alone, name):
    assert_same_run(together["grown", name][0], alone[name])


@LAYOUTS
def test_stopped_and_resumed_equals_unbroken_bit_for_bit_with_dropout(together, shard):
    unbroken, resumed = together["noisy", shard][0], together["noisy resumed", shard][0]
    assert losses(resumed) == losses(unbroken)
    assert len({(run.model / "model.safetensors").read_bytes() for run in (unbroken, resumed)}) == 1


def test_processes_draw_the_same_examples_and_different_dropout(together):
    first, second = together["dropout"]
    assert first["feed"] == second["feed"] and first["update"] != second["update"]


@LAYOUTS
def test_seven_rows_on_two_processes_give_one_processs_steps_metrics_and_answers(together, alone, shard):
    found, expected = together["watched", shard][0].metrics, alone["watched"].metrics
    assert [(e["event"], e["step"], e.get("examples"), e.get("tokens"), e.get("samples")) for e in found] == [
        (e["event"], e["step"], e.get("examples"), e.get("tokens"), e.get("samples")) for e in expected
    ]
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.get("metrics", {}) == pytest.approx(theirs.get("metrics", {}), rel=1e-4)


@LAYOUTS
def test_every_process_gets_each_result_once_and_in_order(together, shard):
    for mapped, spread, single, expected in together["evaluated", shard]:
        assert mapped == expected and single == ["only"]
        assert spread == [(item, item // 4) for item in range(7)]


def test_a_sharded_runs_model_loads_in_a_plain_process(together, alone):
    runs, ids = (together["watched", True][0], alone["watched"]), torch.arange(5, 25)[None]
    found, expected = (AutoModelForCausalLM.from_pretrained(run.model) for run in runs)
    assert found.config.architectures == ["LlamaForCausalLM"]
    assert found.lm_head.weight is found.model.embed_tokens.weight
    torch.testing.assert_close(found(ids).logits, expected(ids).logits, rtol=0, atol=1e-3)


@LAYOUTS
def test_bf16_trains_float32_weights(together, alone, shard):
    run = together["bf16", shard][0]
    assert losses(run) == pytest.approx(losses(alone["plain"]), rel=2e-2)
    assert {t.dtype for t in load_file(run.model / "model.safetensors").values()} == {torch.float32}


@LAYOUTS
def test_sigterm_to_one_process_makes_all_save_the_same_step(together, alone, folder, shard):
    assert [stop.code for stop in together["terminated", shard]] == [143, 143]
    run = tunery.Run(folder / f"terminated-{shard}")
    assert list(run.checkpoints) == [2]
    assert_same_run(tunery.resume(run), alone["plain"])


@LAYOUTS
def test_all_abandon_a_step_that_outlasts_one_processs_signal(together, recipes, folder, shard):
    assert [stop.code for stop in together["abandoned", shard]] == [143, 143]
    run = tunery.Run(folder / f"abandoned-{shard}")
    assert list(run.checkpoints) == [1]
    unbroken = train(Team(), **recipes["plain"] | {"batch_size": 7}, out=folder / f"unabandoned-{shard}")
    assert_same_run(tunery.resume(run), unbroken)


def test_a_signal_to_a_process_that_waits_interrupts_anothers_callback(together, folder):
    assert [stop.code for stop in together["waiting",]] == [128 + signal.SIGUSR1] * 2
    assert list(tunery.Run(folder / "waiting").checkpoints) == [1]


def test_a_process_that_waits_says_for_whom(together):
    first, second = together["words"]
    assert not first and second[0].startswith("Process 1 has waited") and "for process 0 (on " in second[0]


@pytest.mark.parametrize("name", ["tied", "untied", "frozen", "bf16", "full"])
def test_the_gradient_is_summed_while_the_last_pass_runs(together, recipes, tiny, name):
    step = Step(Team(), buckets_jobs(recipes["plain"], tiny).get(name, recipes["plain"]))
    (found, sent), _ = together["buckets", name]
    assert_agree(found, step.gradient(step.examples), 2e-2 if name == "bf16" else 1e-5)
    assert sent[-1] > 0
    assert len(sent) == 1 + (name == "full")  # the other's lack of memory has spoiled this one's sums too


def test_an_error_after_some_buckets_have_gone_reaches_all(together):
    assert all("The reward failed" in str(error) for error in together["buckets", "refused"])


def test_one_process_runs_out_of_memory_and_tries_again_alone(together, alone):
    assert_same_run(together["full",][0], alone["plain"])


def test_an_error_in_one_process_reaches_all_and_the_finished_steps_are_saved(together, folder):
    first, second = together["refused",]
    assert isinstance(first, TrainingError)
    assert (str(first), str(second)) == ("Process 1: The reward failed.", "The reward failed.")
    assert list(tunery.Run(folder / "refused").checkpoints) == [1]


def test_a_refusal_by_the_first_process_is_every_processs(together):
    assert all(isinstance(e, StorageError) and "holds another run" in str(e) for e in together["taken"])


def test_processes_with_different_data_are_refused(together, folder):
    assert all(isinstance(e, DataError) and "Process 1 has other data" in str(e) for e in together["unequal"])
    assert not (folder / "odd").exists()


def test_one_processs_doubt_of_the_fast_path_is_every_processs(together):
    assert together["doubted",] == ["padded", "padded"]


def test_only_the_first_process_talks_to_trackers(together):
    assert together["tracked",] == [1, 0]


def test_a_model_that_cannot_be_sharded_is_refused_with_a_way_out(together):
    assert all("skips layers at random" in str(e) and "--no-shard" in str(e) for e in together["skipping",])


def test_all_shard_when_one_device_is_too_small(together):
    assert (together["automatic", 0.5], together["automatic", 0.9]) == ([False, False], [True, True])
