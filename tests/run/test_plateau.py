"""A run that is not learning says so, with the setting to try."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from harness import EXACT, stop_at
from tiny_models import chat_rows, write_jsonl

import tunery
from tunery.cli.main import main
from tunery.run.plateau import early_check, warn_of_plateau
from tunery.settings.loading import make_recipe

NOISE = np.random.default_rng(0).normal(size=60)
RL = {"method": "grpo", "rewards": ["chrf"], "rollout": {"size": 16, "passes": 1}}


@pytest.fixture
def said(capsys):
    def judge(values, settings=(), evaluations=(), **logged):
        recipe = make_recipe({"model": "m", "data": "d", "lr": 1e-5, **dict(settings)})
        name = "reward" if recipe.rewards else "loss"
        events = [
            {"event": "train", name: value, "kl": 0.001, "equal_groups": 0} | logged for value in values
        ]
        events += [{"event": "eval", "metrics": {f"dev/{name}": value}} for value in evaluations]
        warn_of_plateau(SimpleNamespace(recipe=recipe, rewards=recipe.rewards), events)
        return " ".join(capsys.readouterr().err.split())

    return judge


@pytest.mark.parametrize(
    "values",
    [
        np.linspace(2, 1.7, 60) + 0.1 * NOISE,
        np.r_[3, 2.2, np.full(58, 2)] + 0.2 * NOISE,  # all of the gain is in the first two steps
        np.linspace(2, 1, 60),
        np.full(19, 2.0),  # too short to tell
    ],
)
def test_a_loss_that_falls_brings_no_warning(said, values):
    assert not said(values)


def test_a_flat_loss_asks_for_a_higher_rate_and_a_rising_one_for_a_lower(said):
    assert "Try --lr 5e-05" in said(2 + 0.1 * NOISE)
    assert "Try --lr 5e-05" in said(np.linspace(0.693, 0.691, 60))
    assert "Try --lr 2e-06." in said(np.linspace(2, 3, 60) + 0.1 * NOISE)


def test_an_evaluation_shows_what_the_noise_of_batches_hides(said):
    assert not said(2 + 0.1 * NOISE, evaluations=[2, 1.9])
    assert said(2 + 0.1 * NOISE, evaluations=[2, None])
    assert not said(0.2 + 0.1 * NOISE, RL, evaluations=[0.2, 0.3])


def test_the_advice_for_a_flat_reward_follows_its_cause(said):
    flat = 0.2 + 0.05 * NOISE
    assert not said(np.linspace(0.2, 0.4, 60) + 0.05 * NOISE, RL)
    assert "Try --lr 5e-05." in said(flat, RL)
    assert "Try --lr 5e-05 and --kl 0." in said(flat, RL | {"kl": 0.1})
    assert "Try --lr 2e-06, or --batch-size 64 --rollout.size 64." in said(flat, RL, kl=1)
    assert "Try --lr 2e-06" in said(flat, RL, kl=None)
    assert "and --kl.target 0.05." in said(flat, RL | {"kl": {"coefficient": 0.1, "target": 0.01}})
    assert "partial credit" in said(flat, RL, equal_groups=1)
    assert "Try --trpo.max-kl 0.5" in said(flat, RL | {"method": "trpo"})
    assert not said([None] * 60, RL)


def test_the_updates_on_one_rollout_count_as_one_reward(said):
    rewards = np.array([2, 1, 3, 1, 3, 1, 3, 1, 3, 1, 4, 3]).repeat(8) / 10
    assert not said(rewards, RL)
    assert said(rewards, RL | {"rollout": {"size": 64, "passes": 2}})


@pytest.mark.parametrize(("rate", "warned"), [(1e-8, True), (1e-2, False)])
def test_a_real_run(tiny, tmp_path, capsys, rate, warned):
    tunery.train(model=str(tiny()), data=chat_rows(8), steps=20, lr=rate, out=tmp_path / "run", **EXACT)
    assert ("is not learning" in capsys.readouterr().err) == warned


def test_a_run_that_ends_early_is_judged_once(tiny, tmp_path, capsys):
    settings = {"steps": 50, "lr": 1e-8, "callbacks": [stop_at(20)], **EXACT}
    tunery.train(model=str(tiny()), data=chat_rows(8), out=tmp_path / "run", **settings)
    assert capsys.readouterr().err.count("is not learning") == 1


@pytest.mark.parametrize(("warmup", "step"), [(0, 100), (300, 400), (0.2, 300)])
def test_the_early_check_waits_for_the_warm_up(warmup, step):
    assert early_check(make_recipe({"model": "m", "data": "d", "warmup": warmup}), 1000) == step


@pytest.mark.parametrize(
    ("settings", "kl"),
    [({"kl": 0.1}, 0), ({"kl": {"coefficient": 0.1, "target": 0.01}}, 0), ({}, 1), ({"method": "trpo"}, 0)],
)
def test_the_suggested_flags_are_accepted_beside_the_recipe(said, settings, kl, tiny, tmp_path):
    advice = said(0.2 + 0.05 * NOISE, RL | settings, kl=kl).partition("Try ")[2]
    flags = [word.rstrip(",.") for word in advice.split() if word not in ("and", "or")]
    recipe = {"model": str(tiny()), "data": str(write_jsonl(tmp_path / "rows.jsonl", chat_rows(4)))}
    (file := tmp_path / "recipe.yaml").write_text(json.dumps(recipe | RL | settings))
    assert flags and not main(["inspect", str(file), *flags])
