import pytest
import torch
from harness import EXACT, losses, stop_at
from safetensors.torch import load_file
from tiny_models import write_prose
from transformers import AutoConfig, AutoTokenizer

import tunery
from tunery.core.errors import SettingError


@pytest.fixture
def train(tiny, tmp_path):
    settings = {**EXACT, "data": write_prose(tmp_path / "a.txt", 12), "lr": 1e-2, "weight_decay": 0.1}
    return lambda out="run", **more: tunery.train(
        **{"model": tiny("gpt2"), **settings, **more}, out=tmp_path / out
    )


def changed(before, after):
    old, new = (load_file(folder / "model.safetensors") for folder in (before, after))
    return {name for name in new if not torch.equal(old[name], new[name])}


def test_frozen_weights_stay_and_a_pattern_matches_whole_names(train, tiny):
    model = tiny("gpt2", n_layer=11, n_embd=8, n_head=1)
    run = train(model=model, steps=1, freeze=["wte", "h.1", "h.[3-4].mlp"])
    frozen = ("transformer.wte.", "transformer.h.1.", "transformer.h.3.mlp.", "transformer.h.4.mlp.")
    names = load_file(model / "model.safetensors")
    assert changed(model, run.model) == {name for name in names if not name.startswith(frozen)}


def test_weights_thaw_at_their_steps_and_a_resume_keeps_to_the_schedule(train, tiny):
    settings = {"steps": 4, "freeze": ["h.*"], "unfreeze": {2: "h.1", 4: "h.0"}}
    run = train(**settings, save={"every": 1, "keep": "all"})
    moved = [changed(tiny("gpt2"), run.checkpoint(step)) for step in range(1, 5)]
    blocks = [{name.split(".")[2] for name in names if ".h." in name} for names in moved]
    assert blocks == [set(), {"1"}, {"1"}, {"0", "1"}]

    resumed = tunery.resume(train("stopped", **settings, callbacks=[stop_at(2)]).path)
    assert losses(resumed) == losses(run)
    assert not changed(run.model, resumed.model)


@pytest.mark.parametrize(
    ("pattern", "message"), [("decoder", "Names look like"), ("*", "leaves no parameter")]
)
def test_a_pattern_that_matches_nothing_or_everything_is_refused(train, pattern, message):
    with pytest.raises(SettingError, match=message):
        train(steps=1, freeze=pattern)


def test_from_scratch_needs_only_a_config_and_draws_its_weights_from_the_seed(train, tiny, tmp_path):
    for kind in (AutoConfig, AutoTokenizer):
        kind.from_pretrained(tiny("gpt2")).save_pretrained(tmp_path / "config")
    settings = {"model": tmp_path / "config", "from_scratch": True, "steps": 3, "dropout": 0}
    run = train(**settings)
    assert losses(run)[-1] < losses(run)[0]
    assert losses(tunery.resume(train("stopped", **settings, callbacks=[stop_at(1)]).path)) == losses(run)
    assert losses(train("other", **settings, seed=1))[0] != losses(run)[0]  # the text is a single example
