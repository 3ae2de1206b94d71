"""LoRA on fused experts: what it reaches, what it computes, and what others make of its checkpoints."""

import json
from contextlib import nullcontext

import peft
import pytest
import torch
from cases import CASES
from harness import EXACT, Rig, assert_agree, losses, stop_at
from safetensors.torch import load_file
from stock import stock_gradient
from tiny_experts import EXPERTS
from tiny_models import chat_rows
from transformers import AutoModelForCausalLM

import tunery
from tunery.core.errors import SettingError
from tunery.loop.plan import measure_saved
from tunery.models.kernels import experts
from tunery.models.loading import experts as aiming
from tunery.models.loading.locating import ModelRef
from tunery.models.loading.lora import add_lora
from tunery.settings.model import Lora

ROWS = chat_rows(8)
IDS = torch.arange(20, 60)[None]


@pytest.fixture
def model(tiny):
    return lambda kind, **config: str(tiny(f"experts-{kind}", **config))


def labelled(example, part):
    trained = part.weights > 0
    return {"input_ids": part.ids, "labels": part.ids * trained - 100 * ~trained}, trained.sum()


def adapted(folder, **lora):
    """The first block's layers and stacks that get an adapter."""
    base = AutoModelForCausalLM.from_pretrained(folder)
    wrapped = add_lora(base, Lora(alpha=8, **lora), "CAUSAL_LM", ModelRef(folder), [])
    names = wrapped.targeted_module_names + wrapped.targeted_parameter_names
    return {name.partition(".0.")[2].partition(".")[2] for name in names if ".0." in name}


@pytest.mark.parametrize("kind", EXPERTS)
def test_grouped_lora_has_pefts_gradient_and_builds_no_delta(model, kind, monkeypatch):
    rig = Rig(model=model(kind), data=ROWS, system="red cat sings", lora={"rank": 3})
    assert sum("experts" in name for name in rig.weights.masters) == 8
    assert "grouped matmuls for experts" not in rig.network.refused
    assert rig.network.backend.packed or kind in ("gpt_oss", "llama4_text")
    with monkeypatch.context() as patch:
        patch.delattr(peft.tuners.lora.ParamWrapper, "_activate_lora")
        found = rig.gradient()
        assert_agree(rig.gradient(room=0, micro_batch_tokens=1), found)
        patch.setattr(experts.moe, "get_best_experts_implementation", lambda *_: "batched_mm")
        assert_agree(rig.gradient(), found)
    for layer in experts.grouped_forwards(rig.network):
        layer.__class__ = type(layer).__base__
    assert_agree(found, stock_gradient(rig, labelled))


@pytest.mark.parametrize("kind", ["qwen2_moe", "mixtral", "gpt_oss", "llama4_text"])
def test_plain_peft_loads_the_checkpoint_and_the_model_is_its_merge(model, kind, tmp_path):
    base = model(kind, **{"mlp_only_layers": [1]} if kind == "qwen2_moe" else {})
    lora = {"rank": 4, "dropout": 0.1}
    run = tunery.train(**EXACT, model=base, data=ROWS, lora=lora, steps=2, lr=0.01, out=tmp_path / "run")
    (checkpoint,) = (file.parent for file in run.path.glob("checkpoints/*/adapter_config.json"))
    stock, merged = map(AutoModelForCausalLM.from_pretrained, (base, run.model))
    assert all((stock.get_parameter(s) != merged.get_parameter(s)).any() for s in aiming.stacks(stock))
    loaded = peft.PeftModel.from_pretrained(stock, checkpoint, strict_adapter_check="error")
    torch.testing.assert_close(loaded(IDS).logits, merged(IDS).logits, atol=1e-4, rtol=1e-4)


def test_the_usual_names_reach_the_experts(model, capsys):
    both = {"experts.gate_up_proj", "experts.down_proj"}
    usual = ["q_proj", "gate_proj", "up_proj", "down_proj"]
    shared = {f"shared_expert.{name}" for name in usual[1:]}
    assert adapted(model("qwen3_moe"), targets=usual) == {"q_proj", *both}
    assert adapted(model("gpt_oss"), targets=usual) == {"q_proj", *both}
    assert adapted(model("qwen2_moe"), targets=usual) == {"q_proj", *both, *shared}
    assert adapted(model("qwen2_moe"), targets=sorted(shared)) == shared
    assert adapted(model("mixtral"), targets=["w1", "w2", "w3"]) == both
    assert adapted(model("mixtral"), targets=["experts", "gate"]) == {*both, "gate.weight"}
    assert adapted(model("gpt_oss"), targets=["gate_up_proj", "router"]) == {
        "experts.gate_up_proj",
        "router.weight",
    }
    assert adapted(model("qwen3_moe"), train=["experts"]) == {f"{x}_proj" for x in "qkvo"}
    assert "one matrix" not in capsys.readouterr().err
    assert adapted(model("qwen2_moe"), targets=["up_proj"]) == {
        "experts.gate_up_proj",
        "shared_expert.up_proj",
    }
    assert "one matrix" in capsys.readouterr().err


def test_a_long_list_of_layers_is_saved_so_that_peft_keeps_the_ranks(model, monkeypatch, tmp_path):
    monkeypatch.setattr(peft.tuners.tuners_utils, "MIN_TARGET_MODULES_FOR_OPTIMIZATION", 2)
    base, saved = model("qwen2_moe"), None
    for _ in ("new", "resumed"):
        stock = AutoModelForCausalLM.from_pretrained(base)
        add_lora(stock, Lora(alpha=8), "CAUSAL_LM", ModelRef(base), [], saved).save_pretrained(tmp_path)
        saved = json.loads((tmp_path / "adapter_config.json").read_text())
        stock = AutoModelForCausalLM.from_pretrained(base)
        peft.PeftModel.from_pretrained(stock, tmp_path, strict_adapter_check="error")


def test_dora_leaves_the_experts_out_aloud_or_is_refused(model, capsys):
    stock = AutoModelForCausalLM.from_pretrained(model("qwen3_moe"))
    named = peft.LoraConfig(target_modules=["down_proj"], use_dora=True)
    with pytest.raises(SettingError, match="no DoRA"), aiming.reaching_experts(stock, named):
        pass
    with aiming.reaching_experts(
        stock, config := peft.LoraConfig(target_modules="all-linear", use_dora=True)
    ):
        assert not peft.get_peft_model(stock, config).targeted_parameter_names
    assert "experts get no adapter" in capsys.readouterr().err


def test_dropout_reaches_the_experts(model):
    rig = Rig(model=model("mixtral"), data=ROWS, lora={"dropout": 0.5, "targets": ["experts"]})
    assert rig.network.dropout and rig.gradient()[0] != rig.gradient()[0]


@pytest.mark.parametrize("kind", ["gpt_oss", "qwen2_moe"])
def test_a_run_resumes_with_the_layers_that_it_had(model, kind, tmp_path, monkeypatch):
    """The first release left the choice to PEFT: no experts in gpt-oss, and Qwen's routers too."""
    settings = {**EXACT, "model": model(kind), "data": ROWS, "lora": {"rank": 2}, "steps": 3, "lr": 0.01}
    with monkeypatch.context() as patch:
        patch.setattr("tunery.models.loading.lora.reaching_experts", lambda *_: nullcontext())
        unbroken = tunery.train(**settings, out=tmp_path / "unbroken")
        stopped = tunery.train(**settings, out=tmp_path / "stopped", callbacks=[stop_at(1)])
    assert losses(tunery.resume(stopped.path)) == losses(unbroken)
    last = max(stopped.path.glob("checkpoints/*/adapter_model.safetensors"))
    assert any(".experts." in name for name in load_file(last)) == (kind == "qwen2_moe")


def test_in_bf16_the_reference_is_the_base_to_the_bit(model, tmp_path):
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "cat cat"} for row in ROWS]
    settings = {**EXACT, "precision": "bf16", "lora": {"rank": 4, "targets": ["experts"]}, "lr": 0.01}
    run = tunery.train(**settings, model=model("qwen3_moe"), data=pairs, steps=3, out=tmp_path / "run")
    first, *_, last = losses(run)
    assert first == pytest.approx(0.693147, abs=1e-6) and last < 0.68
    assert not json.loads((run.path / "run.json").read_text())["backend"]["refused"]


def test_the_sampler_and_the_graphs_see_the_adapter(gpu_code, model, tiny, tmp_path):
    settings = CASES["grpo"](tiny, tmp_path) | {"model": model("qwen3_moe"), "lora": {"targets": ["experts"]}}
    rig = Rig(**settings)
    assert rig.network.decoder.captured and rig.network.backend.captured and not rig.network.refused
    completions = rig.feed.examples(5)  # drawn after the rig filled the adapter
    drawn = [logprob for example in completions for logprob in example.info.logprobs]
    with torch.no_grad():
        batch = rig.network.lay_out(completions)
        assert drawn == pytest.approx(rig.network.predict(batch).logprobs(0.8).tolist(), abs=1e-4)
    assert drawn != pytest.approx([x for example in completions for x in example.info.reference], abs=1e-2)


def test_a_wrong_kernel_is_turned_down(model, monkeypatch):
    project = experts._project
    monkeypatch.setattr(experts, "_project", lambda *inputs: 1.01 * project(*inputs))
    rig = Rig(model=model("qwen3_moe"), data=ROWS, lora={"rank": 4})
    assert "output differs" in rig.network.refused["grouped matmuls for experts"]
    assert_agree(rig.gradient(), stock_gradient(rig, labelled))


def test_the_plan_does_not_charge_the_factors_to_each_token(model):
    few, many = (
        measure_saved(Rig(model=model("qwen3_moe", num_experts=count), data=ROWS, lora={"rank": 8}).network)
        for count in (4, 64)
    )
    assert many[0] < 1.1 * few[0] and many[1] > 4 * few[1]
