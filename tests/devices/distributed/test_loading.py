"""Sharded loading gives one process's weights, though no process holds them all."""

import gc
import sys
from functools import partial
from pathlib import Path

import pytest
import tiny_experts  # noqa: F401
import torch
import transformers
from cases import CASES
from foreign_adapters import load, save_adapter
from harness import DEVICE, assert_agree, flat
from teams import Step, launch

from tunery.devices import host
from tunery.devices.accelerators import open_device
from tunery.devices.team import Team
from tunery.run.assembly import assemble
from tunery.run.job import new_job
from tunery.sampling.sampler import sample
from tunery.settings.loading import make_recipe

pytestmark = pytest.mark.slow

TOKENS = {"new_tokens": ["<a>", "<b>", "<c>"]}
QLORA = {"lora": {"rank": 4, "dropout": 0.0}, "quantize": "4bit"}
LARGE = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 16}
LARGE_BYTES = 4 * 16 * 3 * 512 * (2048 + 512)


def saved_again(source, folder, **options):
    transformers.AutoModelForCausalLM.from_pretrained(source, **options).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return str(folder)


def adapter(source, folder):
    save_adapter(load(source), folder)
    return str(folder)


def in_4_bits(tiny, folder):
    nested = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
    return {"model": saved_again(tiny(), folder, quantization_config=nested), "lora": QLORA["lora"]}


STARTS = {
    "from scratch": ("sft-llama", lambda *_: {"from_scratch": True}),
    "new tokens, in bf16": (
        "sft-qwen",
        lambda tiny, folder: TOKENS | {"model": saved_again(tiny("qwen"), folder, dtype="bfloat16")},
    ),
    "new tokens under LoRA": ("sft-lora", lambda *_: TOKENS),
    "new head": ("reward", lambda *_: {}),
    "stacked experts": ("sft-llama", lambda tiny, _: {"model": str(tiny("experts-qwen2_moe"))}),
    "merged adapter and reference": ("dpo", lambda tiny, folder: {"model": adapter(tiny(), folder)}),
    "QLoRA": ("dpo", lambda *_: QLORA),
    "QDoRA": ("sft-llama", lambda *_: QLORA | {"lora": {"rank": 4, "dora": True}}),
    "stored in 4 bits": ("sft-llama", in_4_bits),
    "teacher": ("distill-mixed-lora", lambda *_: {}),
}
LAYOUTS = [(name, 4) for name in STARTS] + [(name, 2) for name in ("new head", "QLoRA", "teacher")]
"""Each start, and the processes of a machine."""


def measure(settings, examples, machine, team):
    team.neighbours = min(machine, team.size)
    step = Step(team, settings)
    weights, examples = step.weights, examples or step.examples
    teacher = getattr(step.objective, "teacher", None)
    start = [weights.whole(name, piece) for name, piece in weights.pieces.items()]
    return {
        "examples": examples if team.size == 1 else None,
        "start": flat(start) if team.leads else None,
        "step": step.gradient(examples, micro_batch_tokens=2 * examples[0].tokens),
        "norm": float(weights.gradient_norm()),
        "teacher": teacher and sum(map(is_whole, teacher.network.blocks)),
        "copies": team.size * weights.held / weights.count,
    }


def answers(settings, machine, team):
    """Of uneven lengths, and too few for every process to have one."""
    team.neighbours = min(machine, team.size)
    step = Step(team, settings)
    step.weights.by_blocks, network = True, step.executor.network
    whole = []
    for block in network.blocks:
        block.register_forward_pre_hook(lambda *_: whole.append(sum(map(is_whole, network.blocks))))

    def generate(lengths):
        prompt = step.examples[0].prompt
        return [sample(network, [prompt], max_new_tokens=n, stop_ids=[], temperature=0)[0] for n in lengths]

    found = step.executor.spread(generate, [2, 7, 4])
    most = max(whole, default=0)
    return [list(one.ids) for one in found], most, step.gradient(step.examples)


def is_whole(block):
    return not hasattr(next(block.parameters()), "to_local")


def peak_while_loading(settings, team):
    """Until the weights are sharded, as a share of one float32 copy."""
    team.neighbours = team.size
    job, status = new_job(make_recipe(settings | {"shard": True})), Path("/proc/self/status")
    device = open_device(DEVICE, "fp32", team)

    def stop(*_):
        raise StopIteration

    gc.collect()
    host.release_freed_pages()
    before = host.used_memory()
    Path("/proc/self/clear_refs").write_text("5")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr("tunery.run.assembly.refuse_unless_causal", stop)
        assemble(job, device)
    return (1024 * int(status.read_text().partition("VmHWM:")[2].split()[0]) - before) / LARGE_BYTES


@pytest.fixture(scope="module")
def found(tiny, tmp_path_factory):
    """What one process finds, and what four do, as one machine and as two."""
    new = partial(tmp_path_factory.mktemp, "case")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNERY_CACHE", str(new()))
        alone, works = {}, {}
        for name, (case, more) in STARTS.items():
            settings = CASES[case](tiny, new()) | more(tiny, new())
            alone[name] = measure(settings, None, 1, Team())
            for machine in (size for start, size in LAYOUTS if start == name):
                works[name, machine] = partial(
                    measure, settings | {"shard": True}, alone[name]["examples"], machine
                )
        plain = CASES["sft-lora"](tiny, new())
        alone["answers"] = answers(plain, 1, Team())
        for machine in (4, 2):
            works["answers", machine] = partial(answers, plain | {"shard": True}, machine)
        if sys.platform == "linux":
            large = {"model": saved_again(tiny(**LARGE), new(), dtype="bfloat16")}
            for name, case, more in [
                ("new tokens", "sft-llama", TOKENS),
                ("from scratch", "sft-llama", {"from_scratch": True}),
                ("reference", "dpo", {}),
            ]:
                works["peak", name] = partial(peak_while_loading, CASES[case](tiny, new()) | large | more)
        return alone, launch(4, works)


@pytest.mark.parametrize(("name", "machine"), LAYOUTS)
def test_shards_start_and_learn_as_one_process_does(found, name, machine):
    alone, everyone = found[0][name], found[1][name, machine]
    assert torch.equal(everyone[0]["start"], alone["start"])
    assert_agree(everyone[0]["step"], alone["step"])
    assert [one["norm"] for one in everyone] == pytest.approx([alone["norm"]] * 4, rel=1e-5)
    assert sum(one["copies"] for one in everyone) / 4 == pytest.approx(4 / machine)
    assert (alone["teacher"], everyone[0]["teacher"]) == ((2, 0) if name == "teacher" else (None, None))


@pytest.mark.parametrize("machine", [4, 2], ids=["one machine", "two machines"])
def test_answers_can_be_written_with_one_block_gathered_at_a_time(found, machine):
    (expected, _, gradient), everyone = found[0]["answers"], found[1]["answers", machine]
    assert [(ids, most) for ids, most, _ in everyone] == [(expected, 1)] * 3 + [(expected, 0)]
    assert_agree(everyone[0][2], gradient)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize(("name", "models"), [("new tokens", 1), ("from scratch", 1), ("reference", 2)])
def test_no_process_holds_a_whole_copy_while_it_loads(found, name, models):
    assert max(found[1]["peak", name]) < models / 4 + 0.3
