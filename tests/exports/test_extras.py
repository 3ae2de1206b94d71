"""A plain install does the main work, and names the extra that anything else needs."""

import ast
import re
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
from tiny_models import chat_rows, write_jsonl

import tunery
from tunery.cli.main import main

SOURCE = Path(tunery.__file__).parent
TRACKERS = ("wandb", "clearml", "dvclive", "mlflow", "tensorboard")


@pytest.fixture
def plain_install(monkeypatch, tmp_path):
    """Only `require` is denied: transformers and PEFT would remember a hidden package for other tests."""

    def missing(name):
        raise ModuleNotFoundError(f"No module named {name!r}")

    monkeypatch.setattr("tunery.core.imports.importlib", SimpleNamespace(import_module=missing))
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "rows.jsonl", chat_rows(2))


def test_only_a_trackers_own_file_imports_more_than_the_plain_dependencies():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    declared = {re.split("[^\\w-]", line)[0].replace("-", "_") for line in project["dependencies"]}
    theirs = {"markupsafe", "pydantic_core", "tokenizers"}  # jinja2, pydantic and transformers bring these
    allowed = {*sys.stdlib_module_names, *declared, *theirs, "yaml", "PIL", "tunery"}
    optional = {SOURCE / "tracking" / f"{name}.py" for name in TRACKERS}
    optional.add(SOURCE / "models/loading/packed.py")  # imported only for a model in 4 bits
    for file in set(SOURCE.rglob("*.py")) - optional:
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for name in (
                    [node.module] if isinstance(node, ast.ImportFrom) else [n.name for n in node.names]
                ):
                    assert name.partition(".")[0] in allowed, file
                    assert name not in [f"tunery.tracking.{each}" for each in TRACKERS], file


def test_train_eval_export_and_report_need_no_extra(base, plain_install):
    commands = [
        f"train --model {base('llama')} --data rows.jsonl --out run --steps 1 --lora.rank 2",
        "eval run --data rows.jsonl --metrics exact_match f1 --max-new-tokens 2",
        "export run --to merged",
        "report run",
    ]
    assert [main(command.split()) for command in commands] == [0] * 4


@pytest.mark.parametrize(
    ("command", "extra"),
    [
        *((f"train --model {{model}} --data rows.jsonl --trackers {name}", name) for name in TRACKERS),
        ("train --model {model} --data rows.jsonl --eval.data rows.jsonl --eval.metrics bleu", "metrics"),
        ("train --model {model} --data rows.jsonl --method grpo --rewards chrf", "metrics"),
        ("eval {run} --data unread.jsonl --metrics rouge", "metrics"),
        ("eval {model} --data unread.jsonl --metrics loss BLEU", "metrics"),
        ("train --model {model} --data rows.jsonl --optimizer adamw8bit", "bitsandbytes"),
        ("export {run} --to out.gguf", "gguf"),
    ],
)
def test_a_missing_extra_is_named_before_weights_load(
    lora_run, base, plain_install, monkeypatch, capsys, command, extra
):
    monkeypatch.setattr(
        "tunery.methods.method.Resolved.load", lambda *_, **__: pytest.fail("weights were loaded")
    )
    assert main(command.format(model=base("llama"), run=lora_run.path).split()) == 2
    assert f"[{extra}]" in capsys.readouterr().err
