"""A model that cannot be had gets its cause in one line. The hub is a small server on this machine."""

import json

import pytest
from mock_hub import COMMIT, Handler, serving

from tunery.cli.main import main


class Hub(Handler):
    def do_GET(self):
        if "org/gated" not in self.path:
            self.answer(401, **{"X-Error-Code": "RepoNotFound"})
        elif self.path.startswith("/api/"):  # anyone may see that it exists
            self.answer(200, json.dumps({"id": "org/gated", "sha": COMMIT}).encode())
        else:
            self.answer(401, **{"X-Error-Code": "GatedRepo"})


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(Hub, monkeypatch, tmp_path / "hub") as server:
        yield server


def cause(model, job, capfd):
    assert main(["train", "--model", model, "--data", job["data"], "--out", job["out"]]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert line.startswith(f"Error: Cannot load {model}: ")
    return line


def test_a_misspelt_name(hub, job, capfd):
    assert "or a model on the hub. Check the name" in cause("org/mispelt", job, capfd)


def test_a_gated_model(hub, job, capfd):
    assert "it is gated. Accept its terms" in cause("org/gated", job, capfd)


def test_a_hub_that_cannot_be_reached(hub, job, capfd):
    hub.shutdown()
    hub.server_close()
    assert "the hub cannot be reached" in cause("org/model", job, capfd)
