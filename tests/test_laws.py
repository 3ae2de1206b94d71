"""A recipe decides what is learned; the hardware decides only how fast."""

import pytest
import torch
from cases import CASES
from harness import DEVICE, EXACT, Rig, assert_agree, flat, losses, stop_at
from safetensors.torch import load_file

import tunery
from tunery.models.backends import PADDED, Varlen


@pytest.fixture(params=["usual", pytest.param("gpu_code", marks=pytest.mark.slow)])
def engine(request):
    """On a GPU, the second differs in capturing graphs however short the run."""
    if request.param == "gpu_code":
        if DEVICE not in ("cpu", "cuda"):
            pytest.skip(f"{DEVICE} has no graphs")
        request.getfixturevalue("gpu_code")
    return request.param


def _param(name):
    """A name without a hyphen is a method. The others vary its model or its settings."""
    usual = "-" not in name or name in ("sft-llama", "sft-lora", "images-smolvlm")
    return pytest.param(name, marks=() if usual else pytest.mark.slow)


@pytest.fixture(params=list(map(_param, CASES)))
def settings(request, tiny, tmp_path):
    return CASES[request.param](tiny, tmp_path)


def test_any_split_into_micro_batches_gives_one_batchs_gradient(engine, settings):
    rig = Rig(**settings)
    whole = rig.gradient(micro_batch_tokens=10**6)
    assert len(list(rig.executor.batches(rig.examples))) == 1
    assert_agree(rig.gradient(micro_batch_tokens=2 * rig.examples[0].tokens), whole)
    assert_agree(rig.gradient(micro_batch_tokens=1), whole)
    assert len(list(rig.executor.batches(rig.examples))) > 2


def test_checkpointed_layers_give_the_same_gradient(engine, settings):
    rig = Rig(**settings)
    kept = rig.gradient()
    assert_agree(rig.gradient(room=0), kept)
    assert {block.gradient_checkpointing for block in rig.network.blocks} == {True}


def test_packed_equals_one_example_at_a_time_through_the_stock_model(engine, settings):
    rig = Rig(**settings)
    network, backend = rig.network, rig.network.backend
    kind = network.stock.config.model_type
    assert backend.packed == (network.fast and kind != "mamba" and not network.device.fixed_shapes)
    two_way = network.vision and network.vision.two_way
    if backend.packed and kind != "gemma2" and not two_way:  # no fused kernel has a soft cap, or that mask
        assert isinstance(backend, Varlen) == (engine == "gpu_code" or DEVICE == "cuda")
        capturable = network.causal and not (rig.job.balanced or network.mixers or network.vision)
        assert backend.captured == (engine == "gpu_code" and capturable)
        assert not network.refused
    packed = rig.gradient(micro_batch_tokens=10**6)
    with rig.network.taking(PADDED):
        assert_agree(packed, rig.gradient(micro_batch_tokens=1))


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("sft-")])
def test_supervised_gradient_is_that_of_the_stock_models_own_loss(name, tiny, tmp_path):
    rig = Rig(**CASES[name](tiny, tmp_path))
    assert (rig.network.backend == PADDED) == (name == "sft-mamba")
    found = rig.gradient(micro_batch_tokens=10**6)
    rig.network.take(PADDED)
    total = count = 0
    for example in rig.examples:
        ids = torch.tensor(example.parts[0].ids, device=rig.network.device.torch).long()[None]
        labels = ids.masked_fill(torch.tensor(example.parts[0].weights == 0, device=ids.device), -100)
        total += rig.network.model(input_ids=ids, labels=labels).loss * (labels != -100).sum()
        count += (labels != -100).sum()
    gradients = torch.autograd.grad(total / count, list(rig.weights.parameters.values()))
    assert_agree(found, ((total / count).item(), flat(gradients)))


def test_stopped_and_resumed_equals_unbroken(settings, tmp_path):
    assert_resumes({"dropout": 0.1, **settings}, tmp_path)


@pytest.mark.parametrize("name", ["sft-llama", "sft-lora", "grpo"])
def test_stopped_and_resumed_equals_unbroken_with_graphs(gpu_code, name, tiny, tmp_path):
    assert_resumes(CASES[name](tiny, tmp_path), tmp_path)


def assert_resumes(settings, tmp_path):
    """To the bit on a CPU. A GPU adds in an order that varies, and AdamW turns that into whole steps."""
    settings = {**EXACT, "batch_size": 4, "lr": 1e-3, "warmup": 2, **settings, "steps": 7}
    unbroken = tunery.train(**settings, out=tmp_path / "unbroken")
    stopped = tunery.train(**settings, out=tmp_path / "stopped", callbacks=[stop_at(5)])
    assert len(losses(stopped)) == 5
    resumed = tunery.resume(stopped.path.rename(tmp_path / "moved"))
    if DEVICE == "cuda":
        assert losses(resumed) == pytest.approx(losses(unbroken), rel=1e-3, abs=1e-4)
        return
    assert losses(resumed) == losses(unbroken)
    expected, found = (load_file(run.model / "model.safetensors") for run in (unbroken, resumed))
    assert expected.keys() == found.keys()
    assert all(torch.equal(found[name], expected[name]) for name in expected)
