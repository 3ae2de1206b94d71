"""N processes = one, for every method, replicated and sharded."""

from functools import cache, partial

import pytest
from cases import CASES
from gpu_code import run_gpu_code
from harness import assert_agree
from teams import Step, launch

from tunery.core.errors import SettingError
from tunery.devices.team import Team
from tunery.run.learner.backends import describe_backend

pytestmark = pytest.mark.slow

WITH_GPU_CODE = ["sft-llama", "sft-lora", "grpo"]
ON_THREE = [name for name in CASES if "-" not in name] + [
    "sft-lora",
    "classify-pairs",
    "dpo-balanced-experts",
]
"""Uneven shards concern a method, and not each of its models."""


def measure(settings, examples, team):
    """A step in several uneven passes; then one example, which leaves the other processes without any."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tunery.models.weights.buckets._BUCKET", 1)  # each matrix is sent as early as can be
        return _measured(Step(team, settings), examples, team)


def _measured(step, examples, team):
    examples = examples or step.examples  # in RL the law holds on a given rollout
    return {
        "examples": examples if team.size == 1 else len(step.examples),
        "shardable": step.job.method.shardable,
        "whole step": step.gradient(examples, micro_batch_tokens=2 * examples[0].tokens),
        "one example": step.gradient(examples[-1:], room=0),
        "norm": float(step.weights.gradient_norm()),
        "backend": describe_backend(step.executor.network),
    }


def measure_gpu_code(settings, examples, team):
    with pytest.MonkeyPatch.context() as patch:
        run_gpu_code(patch)
        return measure(settings, examples, team)


@pytest.fixture(scope="module")
def jobs(request, tiny, tmp_path_factory):
    """The settings of each selected case, and what one process makes of them."""
    names = {item.callspec.params["name"] for item in request.session.items if item.module is request.module}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNERY_CACHE", str(tmp_path_factory.mktemp("cache")))
        settings = {name: CASES[name](tiny, tmp_path_factory.mktemp(name)) for name in sorted(names)}
        yield {name: (keys, measure(keys, None, Team())) for name, keys in settings.items()}


@pytest.fixture(scope="module")
def teams(jobs):
    return cache(partial(together, jobs))


def together(jobs, size):
    works = {
        (name, shard): partial(measure, keys | {"shard": shard}, alone["examples"])
        for name, (keys, alone) in jobs.items()
        for shard in (False, True)
        if size == 2 or name in ON_THREE
    }
    if size == 2:
        for (name, shard), work in list(works.items()):
            if name in WITH_GPU_CODE:
                works[name, shard, "gpu"] = partial(measure_gpu_code, *work.args)
    return launch(size, works)


@pytest.mark.parametrize(("size", "name"), [(2, name) for name in CASES] + [(3, name) for name in ON_THREE])
@pytest.mark.parametrize("shard", [False, True], ids=["replicated", "sharded"])
def test_several_processes_give_one_processs_loss_and_gradient(jobs, teams, size, name, shard):
    alone, (first, *others) = jobs[name][1], teams(size)[name, shard]
    if shard and not alone["shardable"]:
        assert isinstance(first, SettingError) and "cannot be sharded" in str(first)
        return
    assert first["examples"] == len(alone["examples"])
    assert first["norm"] == pytest.approx(alone["norm"], rel=1e-5)
    for key in ("whole step", "one example"):
        assert_agree(first[key], alone[key])
        assert all((other[key][0], other["norm"]) == (first[key][0], first["norm"]) for other in others)


@pytest.mark.parametrize("name", WITH_GPU_CODE)
@pytest.mark.parametrize("shard", [False, True], ids=["replicated", "sharded"])
def test_so_do_they_on_the_gpus_code(jobs, teams, name, shard):
    first, _ = teams(2)[name, shard, "gpu"]
    backend = first["backend"]
    assert (backend["captured"], bool(backend["fixed_cache"])) == (not shard, name == "grpo")
    assert not backend["refused"]
    for key in ("whole step", "one example"):
        assert_agree(first[key], jobs[name][1][key])
