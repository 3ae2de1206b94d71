"""One adapter goes on through several runs, and DoRA and rsLoRA stay PEFT's."""

import json
import math
import shutil

import peft
import pytest
import torch
from cases import CASES
from cases.preferences import pair_rows
from cases.rl import letters
from foreign_adapters import load, logits, save_adapter
from harness import EXACT, Rig, losses
from tiny_models import chat_rows, labelled_rows, write_jsonl

import tunery
from tunery.core.errors import ModelError, SettingError
from tunery.models.backends import PADDED
from tunery.models.kernels.dora import dora, is_dora
from tunery.models.networks.frozen import Reference
from tunery.run.job import new_job
from tunery.sampling.merging import merged
from tunery.settings.loading import make_recipe

USUAL = {**EXACT, "steps": 2, "batch_size": 4, "lr": 1e-2}


def assert_same(found, expected):
    torch.testing.assert_close(logits(found), logits(expected), atol=1e-4, rtol=1e-4)


def by_peft(folder):
    return peft.AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def config_of(folder):
    return json.loads((folder / "adapter_config.json").read_text())


@pytest.fixture(scope="module")
def sft(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sft")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNERY_CACHE", str(folder / "cache"))
        lora = {"rank": 2, "dora": True, "rslora": True}
        settings = {"lora": lora, "new_tokens": ["<new>"], "system": "red <new>", **USUAL}
        return tunery.train(model=tiny(), data=chat_rows(4), out=folder / "run", **settings)


def test_plain_peft_loads_dora_and_rslora(sft):
    config = config_of(sft.checkpoint())
    assert config["use_dora"] and config["use_rslora"]
    assert_same(by_peft(sft.checkpoint()), load(sft.model))


def test_dora_refuses_a_row_of_zeros(job):
    with pytest.raises(SettingError, match="lm_head has a row of zeros"):  # that of the padding token
        Rig(**job, lora={"dora": True, "targets": "lm_head"})


@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_the_lean_dora_layer_is_pefts_with_a_bias_and_dropout(rate):
    config = peft.LoraConfig(
        r=2, use_dora=True, lora_dropout=rate, target_modules=["0"], init_lora_weights=False
    )
    layer = peft.inject_adapter_in_model(config, torch.nn.Sequential(torch.nn.Linear(8, 6)))[0].train()
    layer.lora_magnitude_vector["default"].weight.data *= 1.3
    states, results = torch.randn(2, 5, 8, requires_grad=True), []
    for forward in (type(layer).forward, dora):
        torch.manual_seed(0)
        output, trained = forward(layer, states), [p for p in layer.parameters() if p.requires_grad]
        results.append([output, *torch.autograd.grad(output.square().sum(), [states, *trained])])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert is_dora(layer)


@pytest.mark.parametrize("kind", ["dora", "rslora"])
def test_the_sampler_and_the_reference_compute_them_rightly(tiny, tmp_path, kind):
    rig = Rig(**CASES["dpo"](tiny, tmp_path), lora={"rank": 4, kind: True})
    network, reference = rig.network, Reference(rig.network, rig.job.base, rig.job.tokenizer)
    for name, master in rig.weights.masters.items():
        master.data *= 1.2 if "magnitude" in name else 1

    def scores():
        return network.predict(network.lay_out(rig.examples)).logprobs()

    with network.taking(PADDED):
        expected = scores()
    torch.testing.assert_close(scores(), expected, atol=1e-4, rtol=1e-4)
    with merged(network):
        torch.testing.assert_close(scores(), expected, atol=1e-4, rtol=1e-4)
    bare = Rig(**CASES["dpo"](tiny, tmp_path)).network
    torch.testing.assert_close(
        reference.logprobs(network, network.lay_out(rig.examples)),
        bare.predict(bare.lay_out(rig.examples)).logprobs(),
    )


def test_the_reference_is_the_adapter_as_the_run_found_it(sft):
    rig = Rig(model=sft.checkpoint(), data=pair_rows(6), lora=True)  # which then changes the adapter
    network, start = rig.network, Rig(model=sft.model, data=pair_rows(6)).network
    batch, expected = network.lay_out(rig.examples), start.predict(start.lay_out(rig.examples)).logprobs()
    own = network.predict(batch).logprobs()
    found = Reference(network, rig.job.base, rig.job.tokenizer).logprobs(network, batch)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(network.predict(batch).logprobs(), own) and not torch.allclose(own, found, atol=1e-2)


def test_one_adapter_goes_through_three_methods_and_needs_only_its_base(sft, tiny, tmp_path):
    first = shutil.copytree(sft.path, tmp_path / "sft")
    pairs = write_jsonl(tmp_path / "pairs.jsonl", pair_rows(4))
    dpo = tunery.train(model=first / "checkpoints/best", data=pairs, lora=True, out=tmp_path / "dpo", **USUAL)
    assert losses(dpo)[0] == pytest.approx(math.log(2), abs=1e-5)
    assert (dpo.recipe["lora"]["rank"], dpo.recipe["lora"]["dora"], dpo.recipe["system"]) == (
        2,
        True,
        "red <new>",
    )
    shutil.rmtree(first)
    untrained, trained = (tunery.evaluate(dpo, data=pairs, checkpoint=step, **EXACT)[0] for step in (0, 2))
    assert untrained["metrics"]["pairs/loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert trained["metrics"]["pairs/loss"] < math.log(2) - 1e-3

    settings = {"method": "grpo", "rewards": [letters], "max_new_tokens": 4, "rollout": {"group": 2}, **USUAL}
    grpo = tunery.train(model=dpo.checkpoint(), data=chat_rows(4), lora=True, out=tmp_path / "rl", **settings)
    assert next(event["kl"] for event in grpo.metrics if "kl" in event) == pytest.approx(0, abs=1e-8)
    shutil.rmtree(dpo.path)
    folder = tunery.export(grpo, tmp_path / "adapter", format="adapter")
    assert (config_of(folder)["base_model_name_or_path"], config_of(folder)["r"]) == (str(tiny()), 2)
    assert_same(by_peft(folder), load(grpo.model))
    assert_same(by_peft(grpo.checkpoint()), load(grpo.model))
    assert "1. sft with LoRA" in (card := (folder / "README.md").read_text()) and "2. dpo with LoRA" in card


def test_the_base_under_a_continued_adapter_is_pinned_and_may_move(tiny, job, tmp_path):
    base = shutil.copytree(tiny(), tmp_path / "base")
    save_adapter(load(base), tmp_path / "adapter", trainable_token_indices=[7, 8])
    run = tunery.train(**job | {"model": tmp_path / "adapter"}, lora=True, steps=1)
    moved = base.rename(tmp_path / "moved")
    shutil.copytree(tiny(initializer_range=0.2), base)
    for model in (run.checkpoint(), run.path / "base"):
        with pytest.raises(ModelError, match="holds another model"):
            new_job(make_recipe(job | {"model": model}))
    with pytest.raises(ModelError, match="holds another model"):
        tunery.resume(run, steps=2)
    with pytest.raises(SettingError, match="is not the one that it started from"):
        tunery.resume(run, steps=2, model=base)
    tunery.resume(run, steps=2, model=moved)
    assert_same(by_peft(tunery.export(run, tmp_path / "out", format="adapter")), load(run.model))


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"lora": {"rank": 2, "targets": "all-linear"}, "new_tokens": ["<new>"]}, None),
        ({"lora": {"rank": 4}}, "lora.rank is 4 and the adapter's is 2"),
        ({"lora": {"dora": False}}, "lora.dora is False"),
        ({"lora": {"targets": "q_proj"}}, "lora.targets names other layers"),
        ({"lora": {"train": "norm"}}, "lora.train names other layers"),
        ({"new_tokens": ["<newer>"]}, "it has no embeddings for the new tokens"),
        ({"data": labelled_rows(6)}, "--method classify needs a head of its own"),
    ],
)
def test_a_recipe_that_asks_for_another_adapter_gets_a_new_one(sft, capsys, settings, why):
    job = new_job(make_recipe({"model": sft.checkpoint(), "data": chat_rows(4), "lora": True} | settings))
    assert job.base.continued == (why is None)
    assert (
        f"a new one on top, as {why}" if why else "Continuing with the adapter"
    ) in capsys.readouterr().err


@pytest.mark.parametrize("lora", [{"bias": "all"}, {"saving": {"save_embedding_layers": True}}])
def test_so_does_an_adapter_that_changes_its_base(tiny, job, tmp_path, lora):
    save_adapter(load(tiny(attention_bias=True)), tmp_path / "adapter", **lora)
    assert not new_job(make_recipe(job | {"model": tmp_path / "adapter", "lora": True})).base.continued


def test_a_runs_folder_still_stands_for_its_merged_model(sft, capsys):
    job = new_job(make_recipe({"model": sft.path, "data": chat_rows(4), "lora": True}))
    assert (job.base.name, job.base.continued, job.recipe.lora.rank) == (str(sft.model), False, 16)
    assert f"give --model {sft.path / 'checkpoints/best'}" in capsys.readouterr().err


def test_the_default_learning_rate_follows_the_continued_adapters_scale(tiny, tmp_path):
    usual = {"data": chat_rows(4), "steps": 1, **EXACT}
    first = tunery.train(model=tiny(), lora={"rank": 2, "alpha": 128}, out=tmp_path / "run", **usual)
    continued = new_job(make_recipe({"model": str(first.checkpoint()), "lora": True, **usual}))
    assert continued.recipe.lr == first.recipe["lr"] == 3e-4
