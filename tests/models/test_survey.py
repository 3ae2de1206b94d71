"""The survey of architectures finds what it is for, and so does a run's own check of causality."""

import os

import pytest
import survey
import torch
import transformers
from harness import Rig
from survey import Verdict
from tiny_models import chat_rows

from tunery.core.errors import ModelError
from tunery.models.guard import Guard
from tunery.models.networks.causal import CausalNetwork


@pytest.mark.parametrize(
    ("kind", "path", "why"),
    [
        ("xlstm", "fast or plain", ""),
        ("roberta", "fast or plain", ""),
        ("gemma4_unified", "fast", ""),
        ("xlnet", "refused", "is not causal"),
        ("cpmant", "refused", "is not causal"),
        ("reformer", "refused", "fails on plain token ids"),
    ],
)
def test_an_architecture_is_right_or_refused(kind, path, why, tmp_path):
    verdict = survey.examine(kind, tmp_path)
    assert verdict.path in path and why in verdict.why, verdict


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_any_layer_that_reads_ahead_is_refused(tiny, monkeypatch, precision):
    kind = transformers.models.gemma2.modeling_gemma2.Gemma2MLP
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, states: forward(self, states.flip(1)))
    with pytest.raises(ModelError, match=r"Gemma2ForCausalLM is not causal.*--method mlm"):
        Rig(model=tiny("gemma"), data=chat_rows(6), precision=precision)


def test_a_fault_that_the_guard_lets_through_is_wrong(monkeypatch, tmp_path):
    states = CausalNetwork.states
    monkeypatch.setattr(Guard, "objection", lambda *_: None)
    monkeypatch.setattr(CausalNetwork, "states", lambda *a: torch.lerp((s := states(*a)).detach(), s, 0.99))
    path, why = survey.examine("llama", tmp_path)
    assert path == "WRONG" and why.startswith("the gradient in one pass is off")


def fragile(pipe):
    for kind, _ in iter(pipe.recv, None):
        if kind == "crashes":
            os._exit(1)
        while kind == "hangs":
            pipe.poll(1)
        pipe.send(("fast", ""))


def test_the_survey_goes_on_after_a_crash_or_a_hang_and_then_fails(monkeypatch, tmp_path):
    context = survey.multiprocessing.get_context("fork")  # a new process would import torch again
    monkeypatch.setattr(survey.multiprocessing, "get_context", lambda _: context)
    found = dict(survey.survey(["crashes", "sound"], fragile))
    assert found == {"crashes": ("WRONG", "it ends its process"), "sound": ("fast", "")}
    monkeypatch.setattr(survey, "MOST_BYTES", 1)
    assert "GB" in dict(survey.survey(["hangs"], fragile))["hangs"].why

    before = survey.read_table(page := survey.PAGE.read_text(encoding="utf-8"))
    monkeypatch.setattr(survey, "PAGE", tmp_path / "models.md")
    survey.PAGE.write_text(page, encoding="utf-8")
    monkeypatch.setattr(survey, "survey", lambda names: [("llama", Verdict("WRONG", "it is"))])
    assert survey.main(["llama"]) == 1
    assert survey.read_table(survey.PAGE.read_text(encoding="utf-8")) == before | {
        "llama": ("WRONG", "it is")
    }


def test_the_manual_lists_every_architecture():
    table = survey.read_table(survey.PAGE.read_text(encoding="utf-8"))
    assert table.keys() == survey.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys(), "run `make models`"
