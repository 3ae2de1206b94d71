"""A recipe decides what is learned; the hardware decides only how fast."""

import pytest
import torch
from cases import CASES
from harness import EXACT, Rig, assert_agree, flat, losses, stop_at
from safetensors.torch import load_file

import tunery


@pytest.fixture(params=CASES)
def settings(request, tiny, tmp_path):
    return CASES[request.param](tiny, tmp_path)


def test_any_split_into_micro_batches_gives_one_batchs_gradient(settings):
    rig = Rig(**settings)
    whole = rig.gradient(micro_batch_tokens=10**6)
    assert len(list(rig.executor.batches(rig.examples))) == 1
    assert_agree(rig.gradient(micro_batch_tokens=2 * rig.examples[0].tokens), whole)
    assert_agree(rig.gradient(micro_batch_tokens=1), whole)
    assert len(list(rig.executor.batches(rig.examples))) > 2


def test_checkpointed_layers_give_the_same_gradient(settings):
    rig = Rig(**settings)
    kept = rig.gradient()
    assert_agree(rig.gradient(room=0), kept)
    assert all(block.gradient_checkpointing for block in rig.network.blocks)


def test_packed_equals_one_example_at_a_time_through_the_stock_model(settings):
    rig = Rig(**settings)
    packed = rig.gradient(micro_batch_tokens=10**6)
    with rig.network.taking("plain"):
        assert_agree(packed, rig.gradient(micro_batch_tokens=1))


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("sft-")])
def test_supervised_gradient_is_that_of_the_stock_models_own_loss(name, tiny, tmp_path):
    rig = Rig(**CASES[name](tiny, tmp_path))
    assert (rig.network.path == "plain") == (name == "sft-mamba")
    found = rig.gradient(micro_batch_tokens=10**6)
    rig.network.take("plain")
    total = count = 0
    for example in rig.examples:
        ids = torch.tensor(example.parts[0].ids, device=rig.network.device.torch).long()[None]
        labels = ids.masked_fill(torch.tensor(example.parts[0].weights == 0, device=ids.device), -100)
        total += rig.network.model(input_ids=ids, labels=labels).loss * (labels != -100).sum()
        count += (labels != -100).sum()
    gradients = torch.autograd.grad(total / count, list(rig.weights.parameters.values()))
    assert_agree(found, ((total / count).item(), flat(gradients)))


def test_stopped_and_resumed_equals_unbroken(settings, tmp_path):
    settings = {**EXACT, "dropout": 0.1, "batch_size": 4, "lr": 1e-3, "warmup": 2, **settings, "steps": 7}
    unbroken = tunery.train(**settings, out=tmp_path / "unbroken")
    stopped = tunery.train(**settings, out=tmp_path / "stopped", callbacks=[stop_at(5)])
    assert len(losses(stopped)) == 5
    resumed = tunery.resume(stopped.path.rename(tmp_path / "moved"))
    assert losses(resumed) == losses(unbroken)
    expected, found = (load_file(run.model / "model.safetensors") for run in (unbroken, resumed))
    assert expected.keys() == found.keys()
    assert all(torch.equal(found[name], expected[name]) for name in expected)
