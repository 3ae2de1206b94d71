import json
import subprocess
import sys

import pytest
import torch
from cases import CASES
from harness import EXACT, Rig
from tiny_models import chat_rows, make_tokenizer, write_jsonl
from transformers import AutoModelForCausalLM, LlamaConfig

import tunery
from tunery.cli.main import main
from tunery.core.errors import SettingError, TrainingError
from tunery.devices import described
from tunery.devices.accelerators import Cpu
from tunery.devices.gpus import find_gpus
from tunery.loop import plan as planner
from tunery.models import hollow
from tunery.run.forecast import estimate

ROWS = chat_rows(12)


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    """No timing of this machine, and even a tiny model's weights hollow."""
    monkeypatch.setattr(described, "_flops", lambda *_: 1e11)
    monkeypatch.setattr(described, "_bandwidth", lambda *_: 1e10)
    monkeypatch.setattr(hollow, "_FEWEST", 64)


@pytest.fixture
def alone(monkeypatch):
    """Only the recipe's own way is estimated."""
    monkeypatch.setattr("tunery.commands.plan._other_way", lambda *_: {"refused": ""})


@pytest.fixture
def unweighted(tmp_path, no_weights):
    """The folder of a Llama that has a config and a tokenizer, and nothing else."""

    def folder(width, layers, **more):
        heads = {"num_attention_heads": width // 128, "num_key_value_heads": 8, "vocab_size": 128256}
        sizes = {"hidden_size": width, "intermediate_size": int(3.5 * width), "num_hidden_layers": layers}
        LlamaConfig(**heads | sizes | more).save_pretrained(path := tmp_path / f"{width}-{layers}")
        make_tokenizer().save_pretrained(path)
        return str(path)

    return folder


def agrees_with_the_trainer(settings, monkeypatch):
    plans, climb = [], estimate.climb
    monkeypatch.setattr(estimate, "climb", lambda *given: plans.append(climb(*given)) or plans[-1])
    rig = Rig(**(settings := {**EXACT, "dropout": 0.0, "batch_size": 6, **settings}))
    found, real = tunery.plan(**settings), rig.executor.plan
    assert (found["steps"], found["trained_weights"]) == (rig.job.steps, rig.weights.count)
    assert found["padded"] == (not rig.network.backend.packed)
    assert plans[0].layer_bytes == pytest.approx(real.layer_bytes, rel=0.08)
    for name in ("micro_batch_tokens", "longest", "busiest", "optimizer", "other_bytes", "sampling"):
        assert getattr(plans[0], name) == pytest.approx(getattr(real, name), rel=0.01), name
    assert found["memory"]["weights"] == sum(weight.nbytes for weight in rig.network.parameters())
    assert found["peak_bytes"] == pytest.approx(plans[0].peak, abs=8)


@pytest.mark.parametrize("name", ["sft-llama", "dpo-lora", "classify-pairs", "ppo", "seq2seq"])
def test_without_weights_it_finds_the_trainers_own_plan(name, tiny, tmp_path, monkeypatch, alone):
    agrees_with_the_trainer(CASES[name](tiny, tmp_path), monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sft-dora", "sft-qwen3_5_moe", "dpo-balanced-experts", "mlm", "text"])
def test_and_so_for_other_layers(name, tiny, tmp_path, monkeypatch, alone):
    agrees_with_the_trainer(CASES[name](tiny, tmp_path), monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_every_method_can_be_planned_for_gpus(name, tiny, tmp_path, alone):
    found = tunery.plan(**{"batch_size": 4} | CASES[name](tiny, tmp_path), on="2xA100")
    assert found["fits"] and 0 < found["seconds_range"][0] < found["seconds"] < found["seconds_range"][1]


def test_a_hollow_model_reads_no_weight_and_makes_nothing_of_a_weights_size():
    with torch.device("meta"):
        layer = torch.nn.Linear(2**20, 2**20, bias=False)  # 4 TB
    hollow.fill_hollow(layer, torch.float32)
    with hollow.Hollow():
        assert layer(torch.zeros(2, 2**20)).shape == (2, 2**20)
        assert (2 * layer.weight.half()).untyped_storage().nbytes() == 2


def test_tokens_are_counted_over_all_steps_before_and_after_sharing(tiny, alone):
    rows = [{"input_ids": [*range(10, 30), 40 + row, 50, 60]} for row in range(5)]
    settings = {"model": tiny(), "data": rows, "batch_size": 4, "epochs": 2}
    found = tunery.plan(**settings)
    assert (found["steps"], found["tokens"]) == (4, 2 * 5 * 23)
    assert found["distinct_tokens"] == 2 * ((20 + 4 * 3) + 23)
    assert tunery.plan(**settings, share_prefixes=False)["distinct_tokens"] == found["tokens"]


def test_a_group_shares_its_prompt_and_sampling_is_timed(tiny, alone):
    settings = {"model": tiny(), "data": ROWS[:1], "rewards": ["distinct-2"], "batch_size": 8, "steps": 50}
    short, long = (tunery.plan(**settings, max_new_tokens=most) for most in (10, 100))
    assert long["distinct_tokens"] - short["distinct_tokens"] == 50 * 8 * 90
    assert short["tokens"] - 50 * 8 * 10 == 8 * (short["distinct_tokens"] - 50 * 8 * 10)
    assert long["time"]["sampling"] > 5 * short["time"]["sampling"] > 0


def test_each_evaluation_takes_time(tiny, alone):
    settings = {"model": tiny(), "data": ROWS, "steps": 40}
    twice, often = (tunery.plan(**settings, eval={"data": ROWS, "every": every}) for every in (None, 4))
    assert often["time"]["evaluation"] == pytest.approx(11 / 2 * twice["time"]["evaluation"], rel=0.1)


def test_a_frozen_tower_reads_each_image_once_and_a_trained_one_every_time(
    tiny, tmp_path, alone, monkeypatch
):
    monkeypatch.setattr(described, "_flops", lambda *_: 1e6)
    settings = CASES["images-dpo"](tiny, tmp_path) | {"batch_size": 6}
    ways = ({"epochs": 1}, {"epochs": 4}, {"epochs": 4, "train_vision": True})
    once, again, trained = (tunery.plan(**settings, **way)["time"]["images"] for way in ways)
    assert 0 < once == again < trained / 2


def test_frozen_models_are_counted_and_lora_needs_no_reference(tiny, tmp_path):
    found = tunery.plan(**CASES["ppo"](tiny, tmp_path) | {"method": "nlpo", "batch_size": 4, "on": "L4"})
    assert found["memory"]["frozen models"] == 2 * 2 * found["weights"]
    assert found["ways"]["LoRA"]["memory"]["frozen models"] == 0


def test_it_fits_exactly_where_the_trainer_does_not_refuse(tiny, monkeypatch, alone):
    monkeypatch.setattr(planner, "_LIBRARIES", 0)
    monkeypatch.setattr(Cpu, "used_memory", lambda _: 0)
    settings = {**EXACT, "model": tiny(num_hidden_layers=8), "data": [{"input_ids": list(range(5, 261))}]}
    roomy = tunery.plan(**settings)
    tight = tunery.plan(**settings, memory=int(0.7 * roomy["peak_bytes"]))
    assert tight["fits"] and tight["checkpointed_layers"] > roomy["checkpointed_layers"] == 0
    assert tight["seconds"] >= roomy["seconds"] and tight["peak_bytes"] <= tight["limit_bytes"]
    assert not tunery.plan(**settings, memory=roomy["peak_bytes"] // 5)["fits"]
    with pytest.raises(TrainingError, match="needs"):
        Rig(**settings, memory=roomy["peak_bytes"] // 5)


def test_a_large_model_is_sharded_or_quantized_until_it_fits(unweighted):
    settings = {"model": unweighted(4096, 4, intermediate_size=2**17), "data": ROWS}  # 7.7B weights
    one, eight = (tunery.plan(**settings, on=gpus) for gpus in ("T4", "8xH100"))
    assert [way["fits"] for way in one["ways"].values()] == [False, False, True] and not one["fits"]
    assert (one["precision"], one["way"], eight["devices"]) == ("fp16", "all weights", 8)
    held = [
        sum(found["memory"][part] for part in ("weights", "gradients", "optimizer")) for found in (one, eight)
    ]
    assert held == pytest.approx([18 * one["weights"], 16 * one["weights"] / 8])
    assert eight["fits"] and eight["sharded"] and not eight["ways"]["LoRA"]["sharded"]


@pytest.mark.slow
def test_a_step_that_was_timed_on_an_h200_is_foretold(unweighted, alone):
    """`lora-8b` in docs/performance.md: 32 rows of about 216 tokens, 24 of them shared."""
    ids = [[*range(100, 124), *[200 + row] * 192] for row in range(32)]
    rows = [{"input_ids": one, "labels": [-100] * 90 + one[90:]} for one in ids]
    found = tunery.plan(model=unweighted(4096, 32), data=rows, lora={}, batch_size=32, steps=999, on="H200")
    assert found["tokens"] / found["time"]["training"] == pytest.approx(18_200, rel=0.15)
    assert found["peak_bytes"] == pytest.approx(51.5e9, rel=0.15)


def test_it_prints_a_table_or_json_and_writes_nothing(tiny, tmp_path, capsys, monkeypatch, no_weights):
    monkeypatch.chdir(tmp_path)
    data = write_jsonl(tmp_path / "rows.jsonl", ROWS)
    command = ["plan", "--model", str(tiny()), "--data", str(data), "--on", "2 x rtx4090", "--from-scratch"]
    assert main(command) == 0
    printed = capsys.readouterr().out
    for words in ("2 × RTX 4090 in bf16", "Fits in 24.0 GB", "optimizer", "No LoRA", "The time assumes"):
        assert words in printed
    assert main([*command, "--json"]) == 0
    assert {"fits", "peak_bytes", "seconds", "steps", "tokens"} <= json.loads(capsys.readouterr().out).keys()
    assert [path.name for path in tmp_path.iterdir()] == ["rows.jsonl"]


def test_a_live_model_is_left_as_it_was_and_its_frozen_weights_count_as_such(tiny, alone):
    model = AutoModelForCausalLM.from_pretrained(tiny())
    model.get_input_embeddings().requires_grad_(False)
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    found = tunery.plan(model=model, data=ROWS)
    assert found["trained_weights"] == model.num_parameters(only_trainable=True) < found["weights"]
    torch.testing.assert_close(dict(model.state_dict()), before)


SPELLINGS = {
    ("H100", 1): ["H100", " h100 ", "NVIDIA H100 80GB HBM3", "H100-SXM5", "1xH100"],
    ("H100", 8): ["8xH100", "8 × H100", "8*h100", "H100x8", "h100 x 8", "H100:8", "8 H100s"],
    ("RTX 4090", 1): ["4090", "RTX4090", "rtx 4090", "GeForce RTX-4090", "4090 24GB"],
    ("RTX 4090", 2): ["2x4090", "4090x2", "rtx 4090 x 2"],
    ("A100 80GB", 1): ["a100", "A100-SXM4-80GB"],
    ("A100 40GB", 4): ["4xA100-40", "a100 40gb x4"],
    ("T4", 1): ["Tesla T4"],
}


def test_gpus_are_found_as_people_write_them():
    for expected, texts in SPELLINGS.items():
        for text in texts:
            gpu, count = find_gpus(text)
            assert (gpu.name, count) == expected, text
    for text in ("", "H10", "L40", "0xH100", "H100 40GB", "8x", "2xH100x2", "H100 PCIe"):
        with pytest.raises(SettingError, match="--on takes one of T4"):
            find_gpus(text)
    with pytest.raises(SettingError, match="no bf16"):
        described.describe_gpus(*find_gpus("T4"), "bf16")


@pytest.mark.slow
def test_inspect_imports_no_code_of_models(tiny, tmp_path):
    command = ["inspect", "--model", str(tiny()), "--data", str(write_jsonl(tmp_path / "rows.jsonl", ROWS))]
    check = "assert not {'transformers.modeling_utils', 'torch._dynamo', 'peft'} & sys.modules.keys()"
    code = f"import sys; from tunery.cli.main import main; assert main({command!r}) == 0; {check}"
    subprocess.run([sys.executable, "-c", code], check=True)
