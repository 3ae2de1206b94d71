import re

import pytest
import torch
from harness import DEVICE

from tunery.cli.main import main
from tunery.devices import accelerators
from tunery.devices.accelerators import open_device
from tunery.loop.executor import Executor

pytestmark = pytest.mark.slow


def test_the_doctor_describes_the_machine_and_checks_the_laws(capsys):
    assert main(["doctor", "--device", DEVICE]) == 0
    said = capsys.readouterr().out
    assert torch.__version__ in said and str(open_device(DEVICE)) in said
    assert said.count(": holds") == 4 - ("one device" in said) - open_device(DEVICE).fixed_shapes


def test_the_doctor_does_not_pass_packing_when_the_guard_has_turned_it_off(capsys, monkeypatch):
    monkeypatch.setattr(accelerators.DEVICE_TYPES[DEVICE], "backend", None)
    monkeypatch.setattr("tunery.models.guard._relative", lambda *_: 1.0)
    assert main(["doctor", "--device", DEVICE]) == 2
    said = capsys.readouterr().out
    assert "through plain transformers: FAILS" in said and "attention: left out: its loss differs" in said


@pytest.mark.skipif(DEVICE not in ("cpu", "cuda"), reason="it has no graphs")
def test_the_doctor_ends_with_each_stages_speed_in_a_block_for_a_bug_report(capsys, monkeypatch, gpu_code):
    monkeypatch.setattr("tunery.commands.doctor._laws", lambda *_: [])
    monkeypatch.setattr("tunery.run.learner.benchmark._NEW_TOKENS", 4)
    assert main(["doctor", "--device", DEVICE]) == 0
    _, block, after = capsys.readouterr().out.split("```")
    assert not after.strip() and torch.__version__ in block and "left out" not in block
    for stage in ("plain transformers, padded", "attention", "CUDA graphs", "decoding with a fixed cache"):
        assert re.search(rf"{stage}: [\d,]+ tokens/s", block)


def test_the_doctor_names_a_broken_law_and_a_way_round_it(capsys, monkeypatch):
    backward_pass = Executor.backward_pass
    monkeypatch.setattr(accelerators.DEVICE_TYPES[DEVICE], "backend", None)
    monkeypatch.setattr(
        Executor,
        "backward_pass",
        lambda self, objective, batch, factor: backward_pass(
            self, objective, batch, factor / len(batch.parts)
        ),
    )
    assert main(["doctor", "--device", DEVICE]) == 2
    said = capsys.readouterr()
    assert "micro-batches = one batch: FAILS" in said.out and "--device cpu" in said.err
