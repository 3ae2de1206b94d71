"""The GPU's kernels, compiled blocks and graphs. Without a GPU, the reference kernel stands in."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from cases.sft import case
from gpu_code import Recording
from harness import DEVICE, EXACT, Rig, assert_agree, losses
from torch._subclasses.fake_tensor import FakeTensorMode

import tunery
from tunery.core.types import Example, Tokens
from tunery.loop.executor import Executor
from tunery.models.attention import CAUSAL, Window
from tunery.models.backends import PADDED, Flex, Varlen
from tunery.models.kernels import compiling, head
from tunery.models.kernels.fused import KERNELS, Call, Cudnn
from tunery.models.kernels.graphs import PassGraphs
from tunery.storage.folder import read_json

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("gpu_code")]
on_a_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU, and TUNERY_TEST_DEVICE=cuda")
on_a_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="looks at what the CPU's stand-ins record")
LORA = {"rank": 4, "dropout": 0.0}


@pytest.fixture
def job(tiny, tmp_path):
    return lambda family="llama", **settings: case(family, **settings)(tiny, tmp_path)


@pytest.fixture
def traced_only(monkeypatch):
    """The graphs as the compiler gets them. Generating C++ for each would take minutes."""
    if DEVICE == "cpu":
        monkeypatch.setattr(compiling, "build", torch._dynamo.lookup_backend("aot_eager_decomp_partition"))
        # They cannot be recorded.
        monkeypatch.setattr("tunery.run.learner.memory._STEPS_THAT_REPAY_CAPTURE", 10**6)
    yield
    torch._dynamo.reset()


def examples(lengths, shared=0, seed=0):
    random = np.random.default_rng(seed)
    prefix = random.integers(3, 300, shared)
    rows = [np.concatenate([prefix, random.integers(3, 300, n)]).astype(np.int32) for n in lengths]
    return [Example((Tokens(ids, (np.arange(len(ids)) > 1).astype(np.float32)),)) for ids in rows]


def assert_stock_gradient(rig, tolerance=1e-5, **plan):
    found = rig.gradient(micro_batch_tokens=10**6, **plan)
    with rig.network.taking(PADDED):
        assert_agree(found, rig.gradient(), tolerance)


def kernel_call(device, dtype, window, **more):
    """Three sequences, two of which have keys in front of their own."""
    query_ends, key_ends = (
        torch.tensor(ends, dtype=torch.int32, device=device)
        for ends in ([0, 300, 340, 341], [0, 300, 500, 517])
    )
    shapes = (341, 4, 64), (341, 4, 64), (517, 2, 64), (517, 2, 64)
    states = [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]
    return states, Call(query_ends, key_ends, 300, 300, window, 0.2, **more)


def forward_and_backward(kernel, states, call):
    found = kernel.forward(*states[1:], call)
    return [*found[:2], *kernel.backward(*states, found, call)]


@pytest.mark.parametrize("window", [CAUSAL, Window(5, 0), Window(-1, -1)])
def test_the_real_kernels_call_is_valid_on_fake_cuda_tensors(window):
    with FakeTensorMode():
        states, call = kernel_call("cuda", torch.bfloat16, window)
        found = forward_and_backward(KERNELS["flash"], states, call)
    assert [x.shape for x in found] == [states[1].shape, (4, 341), *(x.shape for x in states[1:])]


@on_a_gpu
@pytest.mark.parametrize(
    ("name", "dtype"), [("flash", "bfloat16"), ("efficient", "float16"), ("efficient", "float32")]
)
@pytest.mark.parametrize("window", [CAUSAL, Window(5, 0), Window(-1, -1)])
def test_the_real_kernels_agree_with_the_reference(name, dtype, window):
    states, call = kernel_call("cuda", getattr(torch, dtype), window)
    on_host = call._replace(query_ends=call.query_ends.cpu(), key_ends=call.key_ends.cpu())
    expected = forward_and_backward(KERNELS["looped"], [x.cpu().float() for x in states], on_host)
    for found, right in zip(forward_and_backward(KERNELS[name], states, call), expected, strict=True):
        assert (found.cpu() - right).norm() < (1e-5 if dtype == "float32" else 1e-2) * right.norm()


@on_a_gpu
def test_flash_attentions_backward_pass_repeats_its_dropout():
    states, call = kernel_call("cuda", torch.float16, CAUSAL, dropout=0.5)
    output, *_, grad_value = (x.float() for x in forward_and_backward(KERNELS["flash"], states, call))
    # The output is linear in the values, under one mask.
    grad, value = states[0].float(), states[3].float()
    assert (output * grad).sum(0).view(2, 2, -1).sum(1).cpu() == pytest.approx(
        (grad_value * value).sum(0).cpu(), abs=0.5
    )


@on_a_gpu
def test_one_long_sequence_gets_the_same_from_cudnn():
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("cuDNN is used from Hopper on")
    states = [torch.randn(1024, heads, 128, device="cuda", dtype=torch.bfloat16) for heads in (8, 8, 2, 2)]
    ends = torch.tensor([0, 1024], dtype=torch.int32, device="cuda")
    call = Call(ends, ends, 1024, 1024, CAUSAL, 0.1)
    pairs = zip(*(forward_and_backward(k, states, call) for k in (Cudnn(), KERNELS["flash"])), strict=True)
    assert all((found - right).float().norm() < 0.02 * right.float().norm() for found, right in pairs)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {}), ("qwen", {"lora": LORA}), ("gemma3", {}), ("llama", {"lora": LORA, "precision": "bf16"})],
)
def test_blocks_compile_whole_and_once_for_all_sizes(job, family, settings, traced_only, monkeypatch):
    monkeypatch.setattr("tunery.run.learner.memory._STEPS_THAT_REPAY_CAPTURE", 10**6)
    before, rig = compiling.graphs_built, Rig(**job(family, **settings), compile=True)
    assert rig.network.backend.compiled and rig.network.backend.whole_graphs and not rig.network.refused
    built = compiling.graphs_built
    assert built - before <= 2 + (family == "gemma3")  # each kind of block, and the head
    for size in range(20):
        rig.examples = examples([3 + 11 * size] * (1 + size % 5), shared=size % 3 * 9, seed=size)
        assert_stock_gradient(rig, 0.05 if "precision" in settings else 1e-5, room=-(size % 2) or np.inf)
    assert compiling.graphs_built == built


def test_compiled_4_bit_blocks_keep_no_widened_weights(job, traced_only):
    settings = job(lora=LORA, quantize="4bit")
    eager, rig = Rig(**settings, compile=False), Rig(**settings, compile=True)
    assert rig.network.backend.compiled
    assert rig.executor.plan.layer_bytes < 1.2 * eager.executor.plan.layer_bytes
    assert_agree(rig.gradient(), eager.gradient(), 1e-4)


def test_a_compiled_run_learns_what_an_eager_one_does(job, tmp_path, monkeypatch):
    if DEVICE == "cpu":  # a recording cannot see into generated code
        monkeypatch.setattr("tunery.run.learner.memory._STEPS_THAT_REPAY_CAPTURE", 10**6)
    runs = [
        tunery.train(**EXACT, **job(), steps=4, batch_size=4, compile=on, out=tmp_path / f"{on}")
        for on in (True, False)
    ]
    backend = read_json(runs[0].path / "run.json")["backend"]
    assert backend["compiled"] and backend["captured"] == (DEVICE != "cpu") and not backend["refused"]
    assert losses(runs[0]) == pytest.approx(losses(runs[1]), rel=1e-4)


@pytest.mark.parametrize("lora", [None, LORA])
@pytest.mark.parametrize("family", ["llama", "gemma3", "gpt2"])
def test_a_graph_serves_other_batches_of_its_shape_and_fillers_change_nothing(job, family, lora):
    rig = Rig(**job(family, lora=lora))
    assert rig.network.backend.captured
    rig.network.graphs.clear()
    for seed, lengths in enumerate([[20, 30, 9], [5, 7, 11, 13, 17], [70, 2]]):
        rig.examples = examples(lengths, shared=6, seed=seed)
        assert_stock_gradient(rig)
    assert len(rig.network.graphs.passes) == 1


@on_a_cpu
@pytest.mark.parametrize("family", ["llama", "qwen", "gemma3"])
def test_two_batches_of_one_shape_launch_the_same_and_read_nothing_back(job, family):
    rig = Rig(**job(family, lora=LORA))
    rig.network.graphs, launches = None, []
    for seed, lengths in enumerate([[20, 30, 9], [5, 7, 11, 13, 17]]):
        batch = rig.network.lay_out(examples(lengths, shared=6, seed=seed))
        with Recording() as recording:
            torch.autograd.grad(rig.network.states(batch).sum(), list(rig.weights.parameters.values()))
        launches.append(recording.launches())
    assert launches[0] == launches[1] and len(launches[0]) > 100


def test_real_steps_fall_on_a_few_shapes(job):
    network, random = Rig(**job()).network, np.random.default_rng(0)
    steps = [examples(random.integers(60, 250, 16), shared=24, seed=seed) for seed in range(100)]
    batches = [network.lay_out(step) for step in steps]
    assert len({batch.layout.shape for batch in batches}) <= 8
    assert sum(batch.layout.length for batch in batches) < 1.08 * sum(batch.size for batch in batches)


def test_the_head_in_many_chunks_keeps_the_gradient(job, monkeypatch):
    monkeypatch.setattr(head, "KEPT_CHUNKS", 2)
    rig = Rig(**job("gemma3"))
    monkeypatch.setattr(rig.network.device, "chunk_logits", lambda: 40 * 384)
    rig.examples = examples([100, 90, 30])
    assert_stock_gradient(rig)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_serves_soft_caps_and_windows_over_many_tiles(job, tiny):
    rig = Rig(**job("gemma") | {"model": str(tiny("gemma", head_dim=16))})  # the kernel's narrowest
    assert DEVICE != "cuda" or isinstance(rig.network.backend, Flex)
    assert "soft cap" in json.dumps(rig.network.refused)
    found = {}
    for backend in (Flex(), PADDED):
        with rig.network.taking(backend), torch.no_grad():
            batch = rig.network.lay_out(examples([100, 90, 3], shared=140) + examples([250], seed=1))
            found[backend] = rig.network.predict(batch).logprobs()
    torch.testing.assert_close(*found.values(), atol=1e-4, rtol=1e-4)


def test_a_compiler_that_fails_or_errs_costs_only_its_own_stage(job, monkeypatch, capsys):
    def broken(graph, inputs):
        raise RuntimeError("no compiler here")

    def wrong(graph, inputs):
        return lambda *given: [1.01 * output for output in graph(*given)]

    for build, reason in ((broken, "no compiler here"), (wrong, "differs from the standard")):
        torch._dynamo.reset()
        monkeypatch.setattr(compiling, "build", build)
        rig = Rig(**job(), compile=True)
        assert isinstance(rig.network.backend, Varlen) and rig.network.backend.captured
        assert not rig.network.backend.compiled and reason in rig.network.refused["compilation"]
        assert "Going on without compilation" in capsys.readouterr().err
        assert_stock_gradient(rig)
    torch._dynamo.reset()


def test_a_graph_that_froze_its_tokens_is_caught(job, monkeypatch):
    run = PassGraphs.run

    def stale(self, body, ids, *rest):
        return run(self, body, vars(self).setdefault("first", ids), *rest)

    monkeypatch.setattr(PassGraphs, "run", stale)
    network = Rig(**job()).network
    assert network.backend.packed and not network.backend.captured
    assert list(network.refused) == ["CUDA graphs"]


def test_a_capture_that_fails_after_the_start_costs_only_speed(job, monkeypatch, capsys):
    rig = Rig(**job())
    monkeypatch.setattr(PassGraphs, "_record", lambda *_: 1 / 0)
    rig.examples = examples([200, 190, 180])
    assert_stock_gradient(rig)
    assert capsys.readouterr().err.count("without more CUDA graphs") == 1


def test_a_model_that_waits_for_the_device_runs_without_graphs(job, tiny):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    rig = Rig(**job() | {"model": str(tiny(rope_parameters=rope))})
    assert list(rig.network.refused) == ["CUDA graphs"]
    assert_stock_gradient(rig)


def test_graphs_are_the_first_to_go_when_memory_runs_out(job, monkeypatch):
    rig = Rig(**job())
    expected, plan = rig.gradient(), rig.executor.plan

    def cramped(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(PassGraphs, "run", cramped)
    assert_agree(rig.gradient(), expected)
    assert not rig.network.backend.captured and rig.executor.plan == plan


def test_a_float32_residual_stream_brings_bf16_nearer_to_float32(job, tiny):
    settings = job() | {"model": str(tiny(num_hidden_layers=12, initializer_range=0.02)), "compile": False}
    exact, rig = Rig(**settings).gradient()[1], Rig(**settings, precision="bf16")
    assert rig.network.backend.wide
    wide = rig.gradient()[1]
    rig.network.take(replace(rig.network.backend, wide=False))
    assert (wide - exact).norm() < 0.9 * (rig.gradient()[1] - exact).norm()


def test_the_next_step_is_laid_out_before_the_wait_for_this_one(job, tmp_path, monkeypatch):
    events, laid_out, read = [], Executor._laid_out, Executor.read
    monkeypatch.setattr(Executor, "_laid_out", lambda *given: events.append("lay out") or laid_out(*given))
    monkeypatch.setattr(Executor, "read", lambda *given: (read(*given), events.append("wait"))[0])
    tunery.train(**EXACT, **job(), steps=3, batch_size=4, compile=False, out=tmp_path / "run")
    assert events == ["lay out", "lay out", "wait", "lay out", "wait", "wait"]


@on_a_gpu
@pytest.mark.parametrize("lora", [None, LORA])
def test_a_step_waits_for_the_gpu_once(job, lora):
    rig = Rig(**job(lora=lora), precision="bf16", steps=3)
    rig.update(1, rig.examples)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing CUDA operation") as caught:
            rig.update(2, rig.examples)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(caught) == 1
