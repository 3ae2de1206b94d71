"""Pre-emption: a run has seconds to save, and loses nothing but its step."""

import os
import signal
import sys
from multiprocessing import get_context

import pytest
from cases import CASES
from harness import EXACT, losses, signal_in_pass

import tunery
from tunery.run import trainer

pytestmark = pytest.mark.skipif(EXACT["device"] != "cpu" or sys.platform != "linux", reason="forks, and bits")
_UNREPEATABLE = ("seconds", "memory")


def everything(run):
    events = [{key: x for key, x in event.items() if key not in _UNREPEATABLE} for event in run.metrics]
    return events, (run.model / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    "name", ["sft-gpt2", *(pytest.param(name, marks=pytest.mark.slow) for name in ("nlpo", "trpo"))]
)
def test_a_long_step_is_abandoned_and_the_run_still_equals_an_unbroken_one(name, tiny, tmp_path):
    """Step 5 begins a rollout. The signal comes in sampling, in the update, and in TRPO's line search."""
    settings = EXACT | CASES[name](tiny, tmp_path) | {"batch_size": 4, "steps": 6, "micro_batch_tokens": 1}
    with pytest.MonkeyPatch.context() as patch:
        passes = signal_in_pass(5, 0, patch)
        unbroken = everything(tunery.train(**settings, out=tmp_path / "unbroken"))
    for number in {1, len(passes) // 3, len(passes) - 1}:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="143"):
            made = signal_in_pass(5, number, patch)
            tunery.train(**settings, out=tmp_path / str(number))
        assert len(made) == number
        assert list(tunery.Run(tmp_path / str(number)).checkpoints) == [4]
        assert everything(tunery.resume(tmp_path / str(number))) == unbroken


def test_a_signal_in_the_last_pass_of_all_leaves_a_run_that_finishes(job, monkeypatch):
    signal_in_pass(2, 1, monkeypatch)
    with pytest.raises(SystemExit, match="143"):
        tunery.train(**job, steps=2)
    assert list(tunery.Run(job["out"]).checkpoints) == [2]
    assert tunery.resume(job["out"]).model.is_dir()


def test_a_signal_while_the_model_is_written_takes_effect_afterwards(job, monkeypatch):
    def publish(*arguments, usual=trainer.publish):
        signal.raise_signal(signal.SIGTERM)
        usual(*arguments)

    monkeypatch.setattr(trainer, "publish", publish)
    with pytest.raises(SystemExit, match="143"):
        tunery.train(**job, steps=1)
    assert tunery.Run(job["out"]).model.is_dir()


def test_a_hang_up_saves_although_the_terminal_has_gone(job):
    def train():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        keyboard, terminal = os.openpty()
        os.dup2(terminal, 1), os.dup2(terminal, 2)
        sys.stdout, sys.stderr = os.fdopen(1, "w"), os.fdopen(2, "w")

        def hang_up(step):
            if step.number == 2:
                os.close(keyboard)
                signal.raise_signal(signal.SIGHUP)
                print("A callback may print too.", flush=True)

        tunery.train(**job, steps=4, callbacks=[hang_up])

    (process := get_context("fork").Process(target=train)).start()
    process.join(120)
    process.kill()
    assert process.exitcode == 128 + signal.SIGHUP
    assert list(tunery.Run(job["out"]).checkpoints) == [2]


def test_nohup_and_a_programs_own_handler_are_left_alone(job):
    heard = []
    wanted = {signal.SIGHUP: signal.SIG_IGN, signal.SIGUSR1: lambda *_: heard.append(None)}
    before = {number: signal.signal(number, handler) for number, handler in wanted.items()}
    try:
        run = tunery.train(**job, steps=2, callbacks=[lambda _: any(map(signal.raise_signal, wanted))])
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    assert len(losses(run)) == len(heard) == 2
