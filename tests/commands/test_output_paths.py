"""Every command refuses an output path that the system would, before it does any work."""

import pytest

from tunery.cli.main import main

COMMANDS = {
    "train": (["--model", "m", "--data", "d", "--resume", "--out"], ""),
    "sweep": (["--model", "m", "--data", "d", "--vary", "lr=1,2", "--out"], ""),
    "resume": (["RUN", "--out"], ""),
    "eval": (["RUN", "--to"], ".jsonl"),
    "predict": (["RUN", "--data", "d", "--to"], ".jsonl"),
    "export": (["RUN", "--to"], ""),
    "report": (["RUN", "--to"], ".html"),
}
PATHS = [
    "a" * 300,
    "a" * 245,
    f"new/{'a' * 300}/b",
    "a/" * 3000 + "b",
    "file/a",
    "loop/a",
    "~nobody-has-it/a",
]


@pytest.mark.parametrize("command", COMMANDS)
def test_a_path_that_cannot_be_written_is_an_error(command, run, tmp_path, monkeypatch, capsys):
    (folder := tmp_path / "here").mkdir()
    monkeypatch.chdir(folder)
    (folder / "file").touch()
    (folder / "loop").symlink_to("loop")
    words, suffix = COMMANDS[command]
    words = [str(run.path) if word == "RUN" else word for word in words]
    for path in PATHS:
        assert main([command, *words, path + suffix]) == 2
        assert f"Give another {words[-1]}." in capsys.readouterr().err
    assert {path.name for path in folder.iterdir()} == {"file", "loop"}
