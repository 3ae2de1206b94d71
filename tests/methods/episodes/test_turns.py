"""With a real sampler: what is trained is what was sampled, and no turn reads the earlier ones again."""

import attention_models
import hybrid_models  # noqa: F401 (its families)
import numpy as np
import pytest
import torch
from cases.episodes import REWRITING, episodes
from harness import Rig
from tiny_models import FAMILIES

from tunery.core.types import Completion
from tunery.methods.episodes import player, rollouts
from tunery.models.backends import PADDED
from tunery.sampling import memory, slots, waves

FAMILIES.update({name: (name, config) for name, config in attention_models.TEXT_MODELS.items()})


@pytest.fixture
def turns(monkeypatch):
    """Each episode's (prompt, sample) pairs, as the sampler saw them."""
    seen, answer = {}, player.answer_requests

    def watched(network, rules, requests, ended):
        for request, found in zip(requests, answer(network, rules, requests, ended), strict=True):
            seen.setdefault(request.episode, []).append((request.prompt, found))

    monkeypatch.setattr(player, "answer_requests", watched)
    monkeypatch.setattr(rollouts, "stop_tokens", lambda *_: range(2, 40))  # so that rows end at any step
    return seen


def assert_trains_what_was_sampled(rig, turns):
    examples = rig.feed._completions
    assert max(map(len, turns.values())) == 3
    for number, example in enumerate(examples):
        sampled = [
            [*prompt, *found.ids[: n + 1]] for prompt, found in turns[number] for n in range(len(found.ids))
        ]
        trained = [
            part.ids[: at + 1].tolist() for part in example.parts for at in np.flatnonzero(part.weights)
        ]
        assert trained == sampled
    with torch.no_grad(), rig.network.taking(PADDED):
        stock = rig.network.predict(rig.network.lay_out(examples)).logprobs(0.8).cpu().numpy()
    drawn = np.concatenate([found.logprobs for n in range(len(examples)) for _, found in turns[n]])
    if not rig.objective.mask:
        np.testing.assert_allclose(drawn, stock, atol=2e-4)
    np.testing.assert_allclose(
        np.concatenate([e.read(Completion).masked or e.read(Completion).logprobs for e in examples]),
        drawn,
        atol=2e-4,
    )


@pytest.mark.parametrize("template", [None, REWRITING], ids=["appending", "rewriting"])
def test_trained_ids_and_contexts_are_those_sampled(tiny, tmp_path, turns, template):
    rig = Rig(**episodes("grpo", template=template)(tiny, tmp_path))
    assert_trains_what_was_sampled(rig, turns)
    assert max(len(example.parts) for example in rig.feed._completions) == 3 or not template


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["usual", "gpu_code"])
@pytest.mark.parametrize(
    "family", ["gemma", "gpt2", "mamba", "qwen3_5", "granite4", "gpt_oss", "llama4_text", "gemma4_text"]
)
def test_every_kind_of_layer_goes_on_from_its_past(tiny, tmp_path, turns, family, engine, request):
    if engine == "gpu_code":
        request.getfixturevalue(engine)
    assert_trains_what_was_sampled(Rig(**episodes("grpo", family)(tiny, tmp_path)), turns)


def test_a_guide_keeps_its_own_past(tiny, tmp_path, turns):
    assert_trains_what_was_sampled(Rig(**episodes("nlpo", nlpo={"min_tokens": 5})(tiny, tmp_path)), turns)


def test_a_memory_that_is_too_small_changes_nothing(tiny, tmp_path, turns, monkeypatch):
    monkeypatch.setattr(memory, "token_bytes", lambda _: 2**40)
    monkeypatch.setattr(memory, "round_up", lambda count, _: count)
    monkeypatch.setattr(waves.Waves, "_fitting", lambda _, requests: min(3, len(requests)))
    assert_trains_what_was_sampled(Rig(**episodes("grpo")(tiny, tmp_path)), turns)


@pytest.mark.parametrize("engine", ["usual", "gpu_code"])
def test_no_token_is_read_twice(tiny, tmp_path, turns, engine, request, monkeypatch):
    if engine == "gpu_code":
        request.getfixturevalue(engine)
        monkeypatch.setattr(slots, "MOST_SLOTS", 3)
    read, blocks = [], memory.Blocks

    def counted(device, places, starts):
        read.append(sum(map(len, places)) - sum(starts))
        return blocks(device, places, starts)

    monkeypatch.setattr(memory, "Blocks", counted)
    assert_trains_what_was_sampled(Rig(**episodes("grpo")(tiny, tmp_path)), turns)
    new = 0
    for own in turns.values():
        known = np.empty(0)
        for prompt, found in own:
            differing = np.flatnonzero(known[: len(prompt)] != prompt[: len(known)])
            new += len(prompt) - differing.min(initial=len(known))
            known = np.r_[prompt, found.ids[:-1]]
    assert 0 < sum(read) < new < 0.8 * sum(len(prompt) for own in turns.values() for prompt, _ in own)
