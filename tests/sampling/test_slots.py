"""Decoding with a fixed cache, beyond what test_sampler.py asks of every generator."""

import numpy as np
import pytest
import torch
from cases import CASES
from cases.rl import case
from gpu_code import Recorder, Recording
from harness import DEVICE, EXACT, Rig

import tunery
from tunery.models.backends import PADDED
from tunery.models.kernels import compiling
from tunery.sampling import cache, merging, slots
from tunery.sampling.sampler import sample
from tunery.storage.folder import read_json

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("gpu_code")]
OPTIONS = {"max_new_tokens": 40, "stop_ids": range(20), "temperature": 1.0}


@pytest.fixture
def rig(tiny, tmp_path):
    return lambda family="llama", **settings: Rig(**case("grpo", family, **settings)(tiny, tmp_path))


def groups(count, size, seed=0):
    random = np.random.default_rng(seed)
    prompts = [random.integers(20, 300, random.integers(1, 30)).astype(np.int32) for _ in range(count)]
    return [prompt for prompt in prompts for _ in range(size)]


def assert_as_the_stock_model(network, prompts, **options):
    options = OPTIONS | {"seeds": range(len(prompts))} | options
    found = sample(network, prompts, **options)
    with network.taking(PADDED):
        expected = sample(network, prompts, **options)
    assert [(x.ids.tolist(), x.stopped) for x in found] == [(x.ids.tolist(), x.stopped) for x in expected]
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-4)
    return found


@pytest.mark.parametrize(("family", "lora"), [("llama", None), ("gemma3", None), ("qwen", {"rank": 4})])
def test_rows_that_end_give_their_slots_to_waiting_ones(rig, family, lora, monkeypatch):
    network, read, fill = rig(family, lora=lora).network, [], cache.Cache.fill
    assert network.decoder.captured
    monkeypatch.setattr(slots, "MOST_SLOTS", 12)
    monkeypatch.setattr(cache.Cache, "fill", lambda *given: read.append(len(given[1])) or fill(*given))
    found = assert_as_the_stock_model(network, groups(3, 11) + groups(5, 1, seed=1))
    assert len({len(answer.ids) for answer in found}) > 8
    assert sum(read) == 8 and len(read) > 2  # each prompt once
    assert not any(hasattr(layer, "decoding_cache") for layer in network.modules())


def test_the_cache_keeps_to_the_plan_and_shrinks_if_memory_still_runs_out(rig, monkeypatch):
    job, sizes, fill = rig(), [], cache.Cache.fill
    assert 0 < job.executor.plan.sampling <= job.executor.plan.room
    job.network.sampling_bytes = slots.decoding_bytes(job.network, 6, 4, 30, 40)

    def cramped(self, *given):
        sizes.append(self.size)
        if len(sizes) == 2:
            raise torch.OutOfMemoryError
        fill(self, *given)

    monkeypatch.setattr(cache.Cache, "fill", cramped)
    assert_as_the_stock_model(job.network, groups(4, 5))
    assert 6 * 40 + 4 * 30 >= sizes[0] > sizes[-1]


@pytest.mark.skipif(DEVICE != "cpu", reason="looks at what the CPU's stand-in records")
@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_decoding_steps_of_one_shape_launch_the_same_and_read_nothing_back(rig, family, monkeypatch):
    network, launches = rig(family).network, []

    def record(self, work):
        with Recording() as recording:
            work()
        launches.append(recording.launches())
        return None, recording.replay

    monkeypatch.setattr(Recorder, "record", record)
    for lengths in ([30, 30, 4, 9], [1, 30, 17, 17]):
        assert_as_the_stock_model(network, [np.full(length, 20 + length, np.int32) for length in lengths])
    assert launches[0] == launches[1] and len(launches[0]) > 100


def test_compiled_decoding_serves_any_number_of_rows_and_places(rig, monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(compiling, "build", torch._dynamo.lookup_backend("aot_eager"))
        monkeypatch.setattr(Recorder, "record", lambda _, work: (None, work))
        monkeypatch.setattr("tunery.run.learner.memory._STEPS_THAT_REPAY_CAPTURE", 10**6)
    network = rig("qwen", lora={"rank": 4}, compile=True).network
    assert network.decoder.compiled and not network.refused
    assert_as_the_stock_model(network, groups(2, 3))
    built = compiling.graphs_built
    for count, room in ((1, 33), (5, 50), (9, 35)):
        assert_as_the_stock_model(network, groups(count, count, seed=count), max_new_tokens=room)
    assert compiling.graphs_built == built
    torch._dynamo.reset()


def test_a_merged_adapter_survives_bf16_on_average_and_leaves_the_weights_alone(rig):
    job = rig(lora={"rank": 4}, precision="bf16")
    layers = merging.mergeable(job.network)
    for layer in layers:
        layer.lora_B["default"].weight.data *= 1e-4  # far under one step of bf16
    before = [layer.base_layer.weight.detach().clone() for layer in layers]
    wanted = torch.cat([layer.get_delta_weight("default").detach().flatten().float() for layer in layers])
    with torch.no_grad(), merging.merged(job.network):
        moved = torch.cat(
            [(x.base_layer.weight - old).flatten() for x, old in zip(layers, before, strict=True)]
        )
    assert float(moved.float() @ wanted / wanted.square().sum()) == pytest.approx(1, abs=0.4)
    assert all(torch.equal(x.base_layer.weight, old) for x, old in zip(layers, before, strict=True))
    assert not any(layer.disable_adapters for layer in layers)


def test_merging_leaves_alone_what_shares_a_weight(tiny, tmp_path, monkeypatch):
    """The head's weight is the embeddings' too, and NLPO's delayed policy has all the frozen ones."""
    monkeypatch.setattr(slots, "_MERGING_REPAID_AT", 0)
    job = Rig(**CASES["nlpo"](tiny, tmp_path), lora={"rank": 4, "targets": ["lm_head", "v_proj"]})
    mask, prompts = job.objective.mask, groups(2, 2)
    mask.take(job.weights)
    options = OPTIONS | {"seeds": range(4), "guide": mask.guide, "max_new_tokens": 8}
    merged = []
    monkeypatch.setattr(slots, "merged", lambda network: merged.append(network) or merging.merged(network))
    found = sample(job.network, prompts, **options)
    assert merged == [job.network, mask.guide[0]]
    monkeypatch.setattr(slots, "_MERGING_REPAID_AT", 99)
    for ours, unmerged in zip(found, sample(job.network, prompts, **options), strict=True):
        np.testing.assert_allclose(ours.logprobs, unmerged.logprobs, atol=1e-4)
    assert len(merged) == 2


def test_a_reward_model_is_not_asked_to_decode(tiny, tmp_path):
    network = Rig(**CASES["reward"](tiny, tmp_path), eval={"holdout": 0.3}).network
    assert network.causal and network.backend.captured and not network.refused


def test_a_decoder_that_disagrees_is_left_out(rig, monkeypatch):
    monkeypatch.setattr(cache.Cache, "_buffers", _forgetful(cache.Cache._buffers))
    network = rig().network
    assert network.decoder is None and "differ" in network.refused["decoding with a fixed cache"]
    assert_as_the_stock_model(network, groups(2, 2))


def _forgetful(buffers):
    return lambda *given: [buffer.clone() for buffer in buffers(*given)]


@pytest.mark.parametrize("name", ["grpo", "nlpo", "ppo-lora"])
@pytest.mark.parametrize("passes", [1, 2])
def test_rl_logs_the_gap_between_sampler_and_trainer(name, passes, tiny, tmp_path):
    settings = CASES[name](tiny, tmp_path) | {"rollout": {"size": 8, "group": 2, "passes": passes}}
    run = tunery.train(**EXACT, **settings, batch_size=8, steps=3, lr=0.01, out=tmp_path / "run")
    assert read_json(run.path / "run.json")["backend"]["fixed_cache"]["captured"]
    gaps = [event["sampler_gap"] for event in run.metrics if event["event"] == "train"]
    assert len(gaps) == 3 and all(0 <= gap < 1e-4 for gap in gaps)
