"""What an RL run takes for the settings that its recipe leaves open."""

import pytest
import yaml
from cases import CASES
from harness import EXACT, Rig, losses, stop_at
from pytest import approx

import tunery
from tunery.core.errors import SettingError
from tunery.methods.rl.method import with_rl_defaults
from tunery.methods.rl.trpo import TrustRegion
from tunery.models.networks.frozen import Reference
from tunery.run.resolving import resolve
from tunery.settings.loading import make_recipe


@pytest.fixture
def recipe(tiny, tmp_path):
    return lambda name, **changes: EXACT | CASES[name](tiny, tmp_path) | {"kl": {}, "rollout": {}} | changes


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, 0),
        ({"rewards": ["chrf"]}, 0),
        ({"rewards": ["chrf", "someone/judge"]}, 0.04),
        ({"kl": {"target": 0.1}}, 0.04),
        ({"kl": 0.3}, 0.3),
        ({"kl": 0, "rewards": ["someone/judge"]}, 0),
    ],
)
def test_the_kl_penalty_is_for_rewards_that_are_models(recipe, changes, expected):
    job = resolve(make_recipe(recipe("grpo")))
    asked = make_recipe(recipe("grpo", **changes))
    assert with_rl_defaults(job.with_settings(**dict(asked)), critic=False).recipe.kl.coefficient == expected


@pytest.mark.parametrize(
    ("width", "changes", "expected"),
    [
        (576, {}, 5e-5),
        (4096, {}, 1.9e-6),
        (576, {"lora": {"rank": 4}}, 5e-4),
        (576, {"lora": {"rank": 64}}, 2.5e-4),
        (576, {"lora": {"rank": 16, "rslora": True}}, 2.5e-4),
        (4096, {"lora": {"rank": 4}}, 1.9e-5),
        (576, {"batch_size": 1024}, 1e-4),
        (576, {"batch_size": 4}, 2.5e-5),
        (576, {"lr": 0}, 0),
    ],
)
def test_the_learning_rate_follows_the_model_and_the_batch(recipe, width, changes, expected):
    job = resolve(make_recipe(recipe("grpo")))
    job.config.hidden_size = width
    asked = make_recipe(recipe("grpo", **changes))
    assert with_rl_defaults(job.with_settings(**dict(asked)), critic=False).recipe.lr == expected


def test_the_methods_with_a_critic_take_twice_the_rate(recipe):
    assert [resolve(make_recipe(recipe(name))).recipe.lr for name in ("grpo", "ppo", "a2c")] == [
        5e-5,
        1e-4,
        1e-4,
    ]


@pytest.mark.parametrize("name", ["grpo", "ppo"])
def test_no_penalty_learns_what_a_vanishing_one_does_with_little_of_the_reference(
    name, recipe, tmp_path, monkeypatch
):
    read, logprobs = [], Reference.logprobs

    def counting(self, network, batch, temperature):
        read.extend(batch.examples)
        return logprobs(self, network, batch, temperature)

    monkeypatch.setattr(Reference, "logprobs", counting)
    settings = recipe(name, steps=4, lr=1e-2, rollout={"passes": 1})
    free = tunery.train(**settings, out=tmp_path / "free")
    assert len(read) == 4 * 2
    faint = tunery.train(**settings | {"kl": 1e-12}, out=tmp_path / "faint")
    assert len(read) == 4 * 2 + 4 * 16
    assert losses(free) == approx(losses(faint), abs=1e-6)
    first, *_, last = (event["kl"] for event in free.metrics if event["event"] == "train")
    assert first < 1e-6 < 1e-3 < last


def test_trpo_takes_its_fisher_products_on_a_share_of_the_batch(recipe, monkeypatch):
    sizes, fisher = [], TrustRegion.fisher
    monkeypatch.setattr(
        TrustRegion, "fisher", lambda self, rows, v: sizes.append(len(rows)) or fisher(self, rows, v)
    )
    rig = Rig(**recipe("trpo", trpo={"iterations": 2, "fisher_share": 0.25}, batch_size=10))
    assert 0.01 < rig.update(1, rig.examples)["step_kl"] <= 0.1
    assert sizes == [3, 3]


def test_a_run_from_before_these_defaults_restarts_with_its_own(recipe, tmp_path):
    earlier = {"kl": 0.04, "schedule": "cosine", "lr": 1e-5}
    earlier["trpo"] = {"max_kl": 0.01, "iterations": 10, "fisher_share": 1}
    command = recipe("trpo", steps=3, batch_size=4, trpo={})
    whole = tunery.train(**command | earlier, out=tmp_path / "whole")
    run = tunery.train(**command | earlier, out=tmp_path / "run", callbacks=[stop_at(1)])
    for file in (run.path / "recipe.yaml", run.path / "asked.yaml"):
        recorded = yaml.safe_load(file.read_text())
        del recorded["trpo"]["fisher_share"]
        file.write_text(yaml.safe_dump(recorded))
    with pytest.raises(SettingError, match="fisher_share cannot change"):
        tunery.train(**command | {"trpo": {"fisher_share": 0.25}}, out=run.path, resume=True)
    assert losses(tunery.train(**command, out=run.path, resume=True)) == losses(whole)
