"""What holds for every tracker, shown with one that can be made to fail and to stall."""

import importlib
import json
import shutil
import threading

import pytest
from tiny_models import write_jsonl

import tunery
import tunery.tracking
from tunery.settings.recipe import Recipe
from tunery.tracking import open_trackers, relay
from tunery.tracking.base import Saved, Tracker


@pytest.fixture
def server(monkeypatch):
    """Takes the place of every tracker. `server.before(call, step)` runs ahead of each call."""

    class Server(Tracker):
        before = staticmethod(lambda call, step: None)

        def __init__(self, job):
            self.before("start", 0)
            self.id = job.id or f"run-{len(self.jobs)}"
            self.jobs.append(job)

        def metrics(self, step, values):
            self.before("metrics", step)
            self.rows.append((step, values))

        def samples(self, step, name, table):
            self.before("samples", step)
            self.rows.append((step, {name: table}))

        def model(self, model):
            self.before("model", model.step)
            self.models.append({path.name: path.read_text() for path in model.path.iterdir()})

        def close(self, failed):
            self.before("close", 0)

        @classmethod
        def steps(cls, key="train/loss"):
            return [step for step, values in cls.rows if key in values]

    Server.jobs, Server.rows, Server.models = [], [], []
    monkeypatch.setattr(tunery.tracking, "_load", lambda name: Server)
    return Server


def start(folder, step=0, settings=None, **keys):
    recipe = Recipe(model="m", data="d", trackers=["wandb"], **keys)
    (observer,) = open_trackers(recipe, folder, settings or {}, step)
    return observer


def send(folder, events, **keys):
    observer = start(folder, **keys)
    for event in events:
        observer.record(event)
    observer.close(failed=False)


def train(*steps):
    return [{"event": "train", "step": step, "loss": 1 / step} for step in steps]


def evaluation(step):
    return {"event": "eval", "step": step, "metrics": {"eval/loss": 1.0, "maths/loss": 2.0}}


def checkpoint(folder, step, final=False):
    path = folder / f"step-{step}"
    (path / "state").mkdir(parents=True)
    (path / "weights").write_text(f"after {step}")
    return Saved(path, step, 0.5, final)


def failing(when):
    def before(call, step):
        if when(call, step):
            raise ConnectionError("no answer from https://me:hunter2@tracker.example/api")

    return staticmethod(before)


def test_training_outlives_an_outage_and_keeps_its_metrics(server, recipe, losses, tmp_path, capsys):
    server.before = failing(lambda call, step: step >= 2)
    tunery.train(**recipe, trackers=["wandb"])

    run = tmp_path / "runs" / "my run"
    assert len(losses(run)) == 4 and (run / "model" / "config.json").exists()
    assert server.steps() == [1]
    messages = capsys.readouterr().err
    assert messages.count("ConnectionError") == 1 and "hunter2" not in messages
    assert "wandb lacks the steps after 1" in messages


@pytest.mark.parametrize("broken", ["start", "metrics"])
def test_a_tracker_that_comes_back_gets_what_it_missed(server, broken, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(relay, "RETRY_SECONDS", 0)
    failures = iter([True] * 3)
    server.before = failing(lambda call, step: call == broken and next(failures, False))
    send(tmp_path, train(1, 2, 3, 4, 5))
    assert server.steps() == [1, 2, 3, 4, 5]
    assert capsys.readouterr().err.count("Warning") == 1


def test_a_tracker_that_never_starts_is_not_tried_at_every_step(server, tmp_path, capsys):
    tries = []
    server.before = failing(lambda call, step: tries.append(call) or True)
    observer = start(tmp_path, log_model="checkpoint")
    for event in train(*range(1, 20)):
        observer.record(event)
        observer.saved(checkpoint(tmp_path, event["step"]))
    observer.close(failed=False)
    assert tries == ["start", "start"]
    messages = capsys.readouterr().err
    assert messages.count("Warning") == 4 and "checkpoint-19" in messages
    assert not list(tmp_path.glob("trackers/.*"))


def test_a_tracker_that_hangs_holds_up_neither_the_steps_nor_the_end(server, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(relay, "PATIENCE_SECONDS", 0.05)
    answer = threading.Event()
    server.before = staticmethod(lambda call, step: answer.wait(20))
    send(tmp_path, train(1, 2))
    assert not server.rows
    answer.set()
    assert "wandb is not responding" in capsys.readouterr().err


def test_refused_samples_and_models_do_not_hold_back_the_rest(server, tmp_path):
    server.before = failing(lambda call, step: call in ("samples", "model") and step == 1)
    observer = start(tmp_path, log_model="checkpoint")
    for step in (1, 2):
        observer.record(*train(step))
        observer.record({"event": "samples", "step": step, "set": "a", "samples": [{"answer": None}]})
        observer.saved(checkpoint(tmp_path, step))
    observer.close(failed=False)
    assert (server.steps(), server.steps("samples/a")) == ([1, 2], [2])
    assert server.models == [{"weights": "after 2"}]


def test_steps_replayed_after_a_kill_are_sent_once(server, tmp_path):
    send(tmp_path / "old", train(1, 2, 3, 4))  # killed before step 4's evaluation; the checkpoint is step 2
    folder = (tmp_path / "old").rename(tmp_path / "new")
    send(folder, [*train(3, 4), evaluation(4), *train(5)], step=2)
    assert [(job.name, job.id) for job in server.jobs] == [("old", None), ("old", "run-0")]
    assert (server.steps(), server.steps("eval/loss")) == ([1, 2, 3, 4, 5], [4])


def test_a_resume_sends_the_steps_that_a_kill_left_unsent(server, tmp_path):
    send(tmp_path, train(1))
    log = write_jsonl(tmp_path / "metrics.jsonl", train(1, 2, 3, 4))
    log.write_text(log.read_text() + '{"event": "tr')
    send(tmp_path, [{"event": "train", "step": 4, "loss": 9.0}], step=3)
    assert server.steps() == [1, 2, 3, 4] and server.rows[-1] == (4, {"train/loss": 9.0})


def test_a_damaged_ledger_starts_a_new_run_with_the_whole_history(server, tmp_path, capsys):
    send(tmp_path, [])
    write_jsonl(tmp_path / "metrics.jsonl", train(1, 2))
    (tmp_path / "trackers" / "wandb.json").write_text("{")
    send(tmp_path, train(3), step=2)
    assert server.steps() == [1, 2, 3] and "wandb.json" in capsys.readouterr().err


def test_every_finite_number_is_sent(server, tmp_path):
    event = {"event": "train", "step": 1, "loss/a": 1.5, "kl": 0, "x": float("nan"), "y": None, "z": "text"}
    send(tmp_path, [event, evaluation(1)])
    assert server.rows == [
        (1, {"train/loss/a": 1.5, "train/kl": 0}),
        (1, {"eval/loss": 1.0, "eval/maths/loss": 2.0}),
    ]


def test_an_upload_outlives_the_rotation_of_its_checkpoint(server, tmp_path):
    rotated = threading.Event()
    server.before = staticmethod(lambda call, step: call != "model" or rotated.wait(20))
    observer = start(tmp_path, log_model="checkpoint")
    observer.saved(saved := checkpoint(tmp_path, 1))
    shutil.rmtree(saved.path)
    assert list(tmp_path.glob("trackers/.*"))
    rotated.set()
    observer.close(failed=False)
    assert server.models == [{"weights": "after 1"}]
    assert not list(tmp_path.glob("trackers/.*"))


@pytest.mark.parametrize(("log_model", "steps"), [(None, []), ("end", [2]), ("checkpoint", [1, 2])])
def test_log_model_decides_which_models_are_sent(server, log_model, steps, tmp_path):
    observer = start(tmp_path, log_model=log_model)
    observer.saved(checkpoint(tmp_path, 1))
    observer.saved(checkpoint(tmp_path, 2, final=True))
    observer.close(failed=False)
    assert server.models == [{"weights": f"after {step}"} for step in steps]


@pytest.mark.parametrize(
    ("name", "variable", "value", "meaning"),
    [
        ("wandb", "WANDB_LOG_MODEL", "end", "end"),
        ("wandb", "WANDB_LOG_MODEL", "false", None),
        ("wandb", "WANDB_LOG_MODEL", "typo", None),
        ("clearml", "CLEARML_LOG_MODEL", "True", "checkpoint"),
        ("dvclive", "HF_DVCLIVE_LOG_MODEL", "1", "end"),
        ("dvclive", "HF_DVCLIVE_LOG_MODEL", "all", "checkpoint"),
        ("mlflow", "HF_MLFLOW_LOG_ARTIFACTS", "TRUE", "checkpoint"),
    ],
)
def test_the_environment_asks_for_models_unless_the_recipe_does(
    name, variable, value, meaning, monkeypatch, capsys
):
    pytest.importorskip(name)
    kind = importlib.import_module(f"tunery.tracking.{name}").TRACKER
    assert kind.log_model(None) is None
    monkeypatch.setenv(variable, value)
    assert (kind.log_model(None), kind.log_model("end")) == (meaning, "end")
    assert (variable in capsys.readouterr().err) == (value == "typo")


def test_secrets_in_the_settings_are_not_handed_over(server, tmp_path):
    plain = {"eos_token": "</s>", "new_tokens": ["<a>"], "max_new_tokens": 4, "model": "org/name@main"}
    secret = {
        "data": [{"path": "https://me:SECRET@host.example/a.jsonl"}, "https://host.example/a?sig=SECRET"],
        "template_args": {"api_key": "SECRET", "token": "SECRET", "note": "use hf_" + "SECRET" * 6},
    }
    send(tmp_path, [], settings=plain | secret)
    (job,) = server.jobs
    assert "SECRET" not in json.dumps(job.settings) and plain.items() <= job.settings.items()
