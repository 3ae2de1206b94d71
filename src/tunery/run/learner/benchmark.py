"""For `tunery doctor`: each stage of the backend on a small random model, with its speed or its objection."""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import transformers

from tunery.core.types import Example, Tokens
from tunery.devices.device import Device
from tunery.loop.executor import Executor
from tunery.loop.plan import Plan
from tunery.loop.steps import seed_step
from tunery.methods.supervised.sft import CrossEntropy
from tunery.models.backends import Varlen
from tunery.models.networks.causal import CausalNetwork
from tunery.run.learner.backends import Stages
from tunery.sampling.sampler import sample

_TIMED_STEPS = 5
_NEW_TOKENS = 64


def stage_speeds(device: Device) -> Iterator[tuple[str, str]]:
    """The stages that a long run on this device would try, each on top of those before it."""
    width, layers = (64, 2) if device.kind == "cpu" else (1024, 8)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "vocab_size": 16 * width}
    config = transformers.LlamaConfig(num_hidden_layers=layers, num_attention_heads=width // 64, **sizes)
    seed_step(0, 0)
    network = CausalNetwork(transformers.LlamaForCausalLM(config), device).train()
    weights, random = network.place(), np.random.default_rng(0)
    rows = [random.integers(1, width, length, np.int32) for length in range(40, 280, 15)]
    examples = [Example((Tokens(ids, (np.arange(len(ids)) > 20).astype(np.float32)),)) for ids in rows]
    tokens, compiling = sum(map(len, rows)), math.isfinite(device.compile_repaid_at) and device.can_compile()
    stages, executor = Stages(network, weights, examples, compiling), Executor(network, weights, Plan(tokens))

    def speed(work: Callable[[], object], count: int, steps: int) -> str:
        work()
        device.synchronize()
        began = time.perf_counter()
        for _ in range(steps):
            work()
        device.synchronize()
        return f"{steps * count / (time.perf_counter() - began):,.0f} tokens/s"

    def refusals() -> Iterator[tuple[str, str]]:
        yield from ((stage, f"left out: {reason}") for stage, reason in network.refused.items())
        network.refused.clear()

    training = partial(speed, partial(executor.backward, CrossEntropy(), examples), tokens, _TIMED_STEPS)
    yield "plain transformers, padded", training()
    climbs: dict[str, Callable[[], None]] = {"": stages.attention, "a float32 residual stream": stages.widen}
    climbs |= {"compilation": partial(stages.compile, tokens)} if compiling else {}
    for stage, climb in [*climbs.items(), ("CUDA graphs", stages.capture)]:
        before = network.backend
        if climb != stages.capture or (isinstance(before, Varlen) and device.launch_bound_below):
            climb()
        yield from refusals()
        if not network.backend.packed:
            return
        if network.backend != before:
            yield stage or f"{network.backend.name} attention", training()
    stages.decoding(compiled=True, captured=True)
    yield from refusals()
    answering = partial(sample, network, [ids[:40] for ids in rows], max_new_tokens=_NEW_TOKENS, stop_ids=[])
    yield (
        "decoding" + " with a fixed cache" * bool(network.decoder),
        speed(answering, len(rows) * _NEW_TOKENS, 1),
    )
