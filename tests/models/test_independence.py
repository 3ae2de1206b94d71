"""Models in which an example's result would depend on its neighbours, or on chance with dropout off."""

import json

import numpy as np
import pytest
import torch
import transformers
from harness import EXACT, Rig, assert_agree, flat
from stock import last_eval
from tiny_models import DECODER, FAMILIES, chat_rows

import tunery
from tunery.core.types import Example, Tokens
from tunery.models.backends import PADDED
from tunery.models.kernels import compiling
from tunery.sampling.sampler import sample

LIMIT = 32
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
    "original_max_position_embeddings": LIMIT,
    "factor": 8.0,
}
EXPERTS = {**DECODER, "num_local_experts": 4}
BART = FAMILIES["bart"][1]
MODELS = {
    "phi3": {**DECODER, "original_max_position_embeddings": LIMIT, "rope_parameters": LONGROPE},
    "phimoe": {
        **EXPERTS,
        "router_jitter_noise": 0.3,
        "input_jitter_noise": 0.1,
        "rope_parameters": {**LONGROPE, "short_mscale": 1.0, "long_mscale": 1.3},
    },
    "mixtral": {**EXPERTS, "router_jitter_noise": 0.1},
    "moshi": {**DECODER, "ffn_dim": 32, "rope_parameters": LONGROPE},
    "rwkv": {"hidden_size": 32, "num_hidden_layers": 2},
    "mbart": BART,
    "gemma4_text": {**DECODER, "head_dim": 8, "global_head_dim": 16, "hidden_size_per_layer_input": 0},
}
# All start alike, and lie on both sides of the limit and on it.
ROWS = [
    {"input_ids": [*range(3, 15), *range(length, 2 * length - 12)]} for length in (20, 32, 33, 60, 14, 45)
]


@pytest.fixture
def model(tiny, monkeypatch):
    def folder(kind):
        monkeypatch.setitem(FAMILIES, kind, (kind, json.loads(json.dumps(MODELS[kind]))))
        return tiny(kind)

    return folder


def one_at_a_time(folder, rows):
    """The loss and gradient of a model that tunery has never touched."""
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder)
    rows = [torch.tensor([row["input_ids"]]) for row in rows]
    total = sum(stock(input_ids=ids, labels=ids, use_cache=False).loss * (ids.numel() - 1) for ids in rows)
    loss = total / sum(ids.numel() - 1 for ids in rows)
    return loss.item(), flat(torch.autograd.grad(loss, [*stock.parameters()], materialize_grads=True))


def assert_laws(rig, expected):
    for plan in ({"micro_batch_tokens": 1}, {"micro_batch_tokens": 10**6}, {"room": 0}):
        assert_agree(rig.gradient(**plan), expected)


@pytest.mark.parametrize("packing", [True, False])
@pytest.mark.parametrize("kind", ["phi3", "phimoe", "mixtral"])
def test_long_rows_and_noisy_routers_keep_the_laws(model, kind, packing, capsys):
    rig = Rig(model=model(kind), data=ROWS, packing=packing, dropout=None)
    assert rig.network.sharing == packing and not rig.network.alone
    assert ("so is the training noise of" in capsys.readouterr().err) == (kind != "phi3")
    assert_laws(rig, one_at_a_time(model(kind), ROWS))


@pytest.mark.parametrize("compiled", [None, True])
def test_long_rows_keep_the_laws_when_captured_or_compiled(model, gpu_code, monkeypatch, compiled):
    if compiled:  # the tests' recorder cannot record compiled code
        torch.compiler.reset()
        monkeypatch.setattr(compiling, "build", lambda graph, inputs: graph)
        monkeypatch.setattr("tunery.run.learner.memory._repays_capture", lambda *_: False)
    rig = Rig(model=model("phi3"), data=ROWS, compile=compiled)
    assert_laws(rig, one_at_a_time(model("phi3"), ROWS))
    assert rig.network.backend.compiled if compiled else rig.network.graphs.passes


@pytest.mark.parametrize("backend", [None, PADDED])
def test_the_parts_of_one_example_have_their_own_dynamic_scale_and_leave_none_behind(tiny, backend):
    rope = {"rope_type": "dynamic", "rope_theta": 10000.0, "factor": 4.0}
    folder = tiny(max_position_embeddings=LIMIT, rope_parameters=rope)
    network = Rig(model=folder, data=ROWS).network
    network.take(backend or network.backend)
    rows = [np.array(row["input_ids"], np.int32) for row in ROWS]
    parts = [Tokens(ids, np.sign(np.arange(len(ids), dtype=np.float32))) for ids in rows]
    expected = [one_at_a_time(folder, [row])[0] * (len(ids) - 1) for row, ids in zip(ROWS, rows, strict=True)]
    for some in (slice(None), slice(1, 2)):
        found = network.probe(network.lay_out([Example(tuple(parts[some]))]))
        assert found.tolist() == pytest.approx(expected[some], rel=1e-5)


def test_evaluation_scales_each_row_by_itself_and_the_saved_model_keeps_its_jitter(model, tmp_path):
    evaluated = {"data": ROWS, "samples": 0}
    run = tunery.train(
        **EXACT, model=model("phimoe"), data=ROWS, eval=evaluated, dropout=0, steps=1, out=tmp_path / "run"
    )
    assert last_eval(run)["eval/loss"] == pytest.approx(one_at_a_time(run.model, ROWS)[0], rel=1e-5)
    assert json.loads((run.model / "config.json").read_text())["router_jitter_noise"] == 0.3


def test_noise_is_on_while_the_models_dropout_is_and_an_adapters_dropout_stays(model):
    network = Rig(model=model("mixtral"), data=ROWS, dropout=0.1).network
    assert all(layer.training for layer in network.modules())
    network = Rig(model=model("mixtral"), data=ROWS, lora={"dropout": 0.1, "targets": ["q_proj"]}).network
    assert {type(m).__name__ for m in network.modules() if not m.training} == {"MixtralSparseMoeBlock"}


def test_rotary_layers_out_of_reach_get_one_example_in_a_pass(model, capsys):
    rows = ROWS[3:]
    rig = Rig(model=model("moshi"), data=rows, batch_size=3)
    assert "a row of over 32 tokens rescales" in capsys.readouterr().err
    assert len(list(rig.executor.batches(rig.examples))) == 3
    assert not Rig(model=model("moshi"), data=rows, max_length=LIMIT).network.alone


def with_mlp(monkeypatch, change):
    kind = transformers.models.gemma2.modeling_gemma2.Gemma2MLP
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, states: change(forward(self, states)))


def test_an_unknown_layer_that_mixes_examples_is_found_and_they_go_alone(tiny, monkeypatch, capsys):
    with_mlp(monkeypatch, lambda states: states - states.mean((0, 1)))
    rig = Rig(model=tiny("gemma"), data=ROWS)
    assert "without passes of several examples" in capsys.readouterr().err
    assert_laws(rig, rig.gradient(micro_batch_tokens=1))


def test_noise_that_evaluation_mode_does_not_stop_is_named(tiny, monkeypatch, capsys):
    with_mlp(monkeypatch, lambda states: states + 1e-9 * torch.randn_like(states))
    assert not Rig(model=tiny("gemma"), data=ROWS).network.sharing
    assert "Nothing turns off the random numbers in Gemma2MLP" in capsys.readouterr().err


def test_experts_are_not_filled_up_by_other_examples(tiny, monkeypatch, capsys):
    sparse = {"num_experts": 4, "expert_capacity": 24, "encoder_sparse_step": 1, "decoder_sparse_step": 1}
    monkeypatch.setitem(FAMILIES, "bart", ("nllb-moe", BART))
    rig = Rig(model=tiny("bart", **sparse), data=chat_rows(6))
    assert "NllbMoeTop2Router in evaluation mode" in capsys.readouterr().err and not rig.network.alone
    assert_agree(rig.gradient(micro_batch_tokens=10**6), rig.gradient(micro_batch_tokens=1))


@pytest.mark.parametrize(
    ("kind", "way"),
    [
        *(("phi3", way) for way in ("tree", "padded", "slots")),
        ("rwkv", ""),
        ("mbart", ""),
        ("gemma4_text", ""),
    ],
)
def test_each_sampled_token_is_drawn_as_the_stock_model_would_for_that_row_alone(model, kind, way, request):
    if way == "slots":
        request.getfixturevalue("gpu_code")
    evaluated = {"data": ROWS} if way == "slots" else {}
    network = Rig(model=model(kind), data=ROWS, packing=way != "padded", eval=evaluated).network
    assert bool(network.decoder) == (way == "slots")
    stock = transformers.AutoModelForCausalLM.from_pretrained(model(kind), attn_implementation="eager")
    prompts = [ROWS[3]["input_ids"][:length] for length in (9, 29, 32, 33, 40)]
    answers = sample(network, prompts, max_new_tokens=6, stop_ids=[], temperature=1, seeds=range(5))
    for seed, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        assert len(answer.ids) == 6
        for at, uniform in enumerate(np.random.default_rng(seed).random(6, np.float32)):
            ids, token = torch.tensor([[*prompt, *answer.ids[:at]]]), answer.ids[at]
            logprobs = stock(input_ids=ids, use_cache=False).logits[0, -1].detach().log_softmax(0)
            assert answer.logprobs[at] == pytest.approx(logprobs[token].item(), abs=1e-4)
            assert logprobs[:token].exp().sum() - 1e-4 < uniform < logprobs[: token + 1].exp().sum() + 1e-4
