"""Layers that carry state: gated DeltaNet, Mamba 2 and short convolutions on the tree, and others on rows."""

import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch
import transformers
from harness import EXACT, Rig, assert_agree, losses
from hybrid_models import HYBRIDS, ROWS, SYSTEM, hybrid
from stock import stock_gradient

import tunery
from tunery.core.types import Example, Tokens
from tunery.models.backends import PADDED, Varlen
from tunery.models.batch import Batch
from tunery.models.recurrent.pieces import Pieces
from tunery.models.recurrent.tree import CHUNK, Tree
from tunery.sampling import slots, waves
from tunery.sampling.sampler import sample

pytestmark = pytest.mark.slow

DATA = {"data": ROWS, "system": SYSTEM}
KINDS = ["qwen3_5", "granite4", "lfm2"]


@pytest.fixture
def model(tiny):
    return partial(hybrid, tiny)


def labelled(example, part):
    return {"input_ids": part.ids, "labels": np.where(part.weights > 0, part.ids, -100)}, part.weights.sum()


def examples(*rows):
    return [Example((Tokens(np.array(ids, np.int32), np.minimum(np.arange(len(ids)), 1.0)),)) for ids in rows]


def test_a_scan_that_we_lack_runs_on_rows_gathered_from_the_tree(model, capsys):
    """The other families are among the cases of the laws."""
    rig = Rig(model=model("jamba"), **DATA)
    assert rig.network.sharing and rig.network.backend.scan == "rows"
    assert "without shared prefixes in the recurrent layers" in capsys.readouterr().err
    batch = rig.network.lay_out(rig.examples)
    assert min(branch.shared or 999 for branch in batch.branches) > CHUNK
    expected = stock_gradient(rig, labelled)
    assert_agree(rig.gradient(micro_batch_tokens=10**6), expected)
    assert_agree(rig.gradient(room=0), expected)


@pytest.mark.parametrize("family", [*KINDS, "jamba"])
def test_nothing_leaks_between_neighbours_in_16_bits(model, family):
    network = Rig(model=model(family), **DATA, precision="bf16").network
    assert network.backend.packed
    start, own = [*range(20, 60)], [*range(100, 150)]

    def scores(token):
        """The neighbours lie just before and after the two rows: other documents, and other branches."""
        others = [5, *[token] * 40], [*start, *[token] * 9], [*start, 300, token], [30, *[token] * 5]
        with torch.no_grad():
            return network(type(network).probe, network.lay_out(examples(start + own, own, *others)))

    first, second = scores(7), scores(8)
    assert torch.equal(first[:2], second[:2])
    assert (first[2:] != second[2:]).all()


@pytest.mark.parametrize("family", [*HYBRIDS, "mamba"])
def test_an_adapter_trains_and_loads_in_plain_transformers_and_peft(model, family, tmp_path):
    settings = {"model": model(family), "steps": 2, "batch_size": 6, "lr": 0.03, "schedule": "constant"}
    run = tunery.train(**EXACT, **DATA, **settings, lora={"rank": 2}, out=tmp_path / "run")
    assert losses(run)[1] < losses(run)[0]
    load, ids = transformers.AutoModelForCausalLM.from_pretrained, torch.arange(10, 90)[None]
    adapted = peft.PeftModel.from_pretrained(load(model(family)), run.path / "checkpoints" / "step-2")
    with torch.no_grad():
        merged = load(run.model)(ids).logits
        torch.testing.assert_close(adapted(ids).logits, merged, atol=1e-4, rtol=1e-4)
        assert (load(model(family))(ids).logits - merged).abs().max() > 0.01


def test_a_shared_prefix_is_scanned_once_and_short_rows_are_not_padded_to_long_ones():
    start = [*range(1, 129)]
    batch = Batch(examples(*([*start, 200 + i] for i in range(8)), [300] * 5), lambda x: x, share=True)
    assert [level.lengths for level in Pieces(batch, 64).levels] == [[64, 5], [64], [1] * 8]
    assert sum(map(torch.numel, Tree(batch, "rows").rows[0])) == 8 * 129 + 5


def token_by_token(
    q, k, v, g, initial_state, output_final_state, cu_seqlens, cu_seqlens_cpu, beta=None, scale=None,
    use_qk_l2norm_in_kernel=False,
):  # fmt: skip
    """What flash-linear-attention documents for its two kernels."""
    if use_qk_l2norm_in_kernel:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    outputs, finals = [], []
    for row in range(len(cu_seqlens) - 1):
        state = q.new_zeros(*k.shape[2:], v.shape[3]) if initial_state is None else initial_state[row]
        for at in range(cu_seqlens[row], cu_seqlens[row + 1]):
            state, key, value = state * g[0, at, :, None, None].exp(), k[0, at, :, None], v[0, at, :, None]
            value = value if beta is None else (value - key @ state) * beta[0, at, :, None, None]
            state = state + key.mT @ value
            outputs.append((q[0, at, :, None] @ state)[:, 0] * (scale or k.shape[3] ** -0.5))
        finals.append(state)
    return torch.stack(outputs)[None], torch.stack(finals)


def convolved(x, weight):
    return torch.conv1d(x.mT, weight[:, None], padding=weight.shape[1] - 1, groups=len(weight)).mT[
        :, : x.shape[1]
    ], None


FLA = {
    "fla.ops.gated_delta_rule": {"chunk_gated_delta_rule": token_by_token},
    "fla.ops.simple_gla": {"chunk_simple_gla": token_by_token},
    "fla.modules.convolution": {"causal_conv1d": convolved},
}


def assert_samples_as_the_stock_model_scores(network):
    start = [*range(20, 90)]
    distinct = [*start, 7, 8, 9], [50], start, [60, 61], [*start[:40], 3]
    prompts = [np.array(ids, np.int32) for ids in distinct] * 3
    found = sample(network, prompts, max_new_tokens=12, stop_ids=range(50), temperature=1, seeds=range(15))
    assert len({len(answer.ids) for answer in found}) > 2
    with torch.no_grad(), network.taking(PADDED):
        for prompt, answer in zip(prompts, found, strict=True):
            ids = torch.tensor(np.r_[prompt, answer.ids][None], device=network.device.torch).long()
            expected = network.stock(ids).logits[0, len(prompt) - 1 : -1].log_softmax(-1).cpu()
            np.testing.assert_allclose(answer.logprobs, expected[range(len(expected)), answer.ids], atol=1e-4)


@pytest.mark.parametrize("family", [*KINDS, "qwen3_next", "nemotron_h", "jamba"])
def test_sampling_hands_a_prompts_state_to_its_rows(model, family, monkeypatch):
    network = Rig(model=model(family), **DATA).network
    if family != "jamba":
        monkeypatch.delattr(waves, "StockDecoder")
    assert_samples_as_the_stock_model_scores(network)


@pytest.mark.parametrize("family", KINDS)
def test_the_gpus_code_trains_and_samples_in_slots(model, family, gpu_code, monkeypatch):
    # While a graph is captured, `transformers` knows not to read its mask back.
    monkeypatch.setattr("transformers.masking_utils.is_tracing", lambda *_: True)
    rig = Rig(model=model(family), **DATA, eval={"data": ROWS[:1], "metrics": ["exact_match"]})
    network, expected = rig.network, stock_gradient(rig, labelled)
    assert isinstance(network.backend, Varlen) and network.decoder.captured and not network.refused
    assert_agree(rig.gradient(), expected)
    for name, functions in FLA.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(**functions))
    monkeypatch.setattr(slots, "MOST_SLOTS", 4)  # so that rows take the places of others
    assert_samples_as_the_stock_model_scores(network)
    network.take(replace(network.backend, scan="fla"))
    network.decoder = replace(network.decoder, scan="fla")
    assert_agree(rig.gradient(), expected)
    assert_samples_as_the_stock_model_scores(network)


def test_a_compiled_block_leaves_its_scan_outside_the_graph(model, monkeypatch):
    monkeypatch.setattr("tunery.models.kernels.compiling.build", lambda graph, inputs: graph)
    rig = Rig(model=model("qwen3_5"), **DATA, compile=True)
    assert rig.network.backend.compiled and not rig.network.refused
    assert_agree(rig.gradient(room=0), stock_gradient(rig, labelled))
    torch._dynamo.reset()


def test_layers_that_no_adapter_can_reach_or_merge_with_are_left_out_or_refused(model, tmp_path):
    settings = {**EXACT, **DATA, "model": model("jamba"), "steps": 1, "out": tmp_path / "run"}
    for target in ("dt_proj", "conv1d"):
        with pytest.raises(tunery.TuneryError, match=f"adapter on '{target}' could not be merged"):
            tunery.train(**settings, lora={"targets": [target]})
    run = tunery.train(**settings, lora={"rank": 2}, quantize="4bit")
    assert b"dt_proj" not in (run.checkpoints[1] / "adapter_model.safetensors").read_bytes()
    assert tunery.resume(run, steps=2).model.is_dir()
