"""The benchmarks' data loads through the stand-in for the hub, and their comparisons run on tiny models."""

import ast
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SCRIPTS = sorted((ROOT / "benchmarks").glob("*.py"))


@pytest.fixture
def imported(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


def test_no_example_or_benchmark_reads_data_from_beside_the_clone():
    files = [file for name in ("examples", "benchmarks") for file in (ROOT / name).rglob("*.*")]
    outside = re.compile(rb'\.\./shared|shared/data|"shared" /|TUNERY_DATA')
    assert [file for file in files if file.suffix != ".pyc" and outside.search(file.read_bytes())] == []


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.name)
def test_what_a_benchmark_imports_from_tunery_and_from_its_neighbours_exists(script, imported):
    ours = {"tunery", *(file.stem for file in SCRIPTS)}
    for node in ast.walk(ast.parse(script.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] in ours:
            exec(ast.unparse(node), {})


def test_a_peer_tries_one_setting_at_a_time_and_none_twice(imported):
    tried = []

    def speed(size, kind):
        tried.append((size, kind))
        return {1: 1, 2: 3, 4: 2}[size] + (kind == "b")

    fastest = imported("sides").fastest
    assert fastest(speed, size=[1, 2, 4], kind=["a", "b"]) == {"size": 2, "kind": "b"}
    assert fastest(speed, size=[4], kind=["b"]) == {"size": 4, "kind": "b"}
    assert tried == [(1, "a"), (2, "a"), (4, "a"), (2, "b")]


def test_the_hubs_data_loads(hub_datasets, imported):
    corpora = imported("corpora")
    assert (len(corpora.gsm8k()), len(corpora.gsm8k(split="test"))) == (7473, 1319)
    assert [row["label"] for row in corpora.mrpc(2)] == [1, 0]
    system, _, answer = corpora.banking77(1)[0]["messages"]
    assert system["content"].count(", ") == 77 and answer["content"] == "card_arrival"
    assert len(corpora.llmbar(1000)) == 419
    assert len(corpora.shakespeare()) == 1_003_854


def test_the_stand_in_rejects_a_revision_with_a_loading_script(hub_datasets):
    import datasets

    with pytest.raises(FileNotFoundError, match="no copy"):
        datasets.load_dataset("tuetschek/e2e_nlg")


@pytest.mark.slow
@pytest.mark.parametrize("data", ["gsm8k", "drone", "long"])
def test_a_gpu_job_has_rows_with_tokens_to_train_on(data, hub_datasets, imported):
    from tiny_models import make_tokenizer

    pytest.importorskip("trl")
    rows = list(imported("gpu_jobs")._rows(data, 3, make_tokenizer()))
    assert len(rows) == 3
    assert all(len(row["labels"]) == len(row["input_ids"]) and row["labels"][-1] >= 0 for row in rows)


ONE_SETTING = "--steps 2 --batch-size 8 --micro-batches 8 --attention sdpa"
COMMANDS = {  # the tiny model's family, and a part of the output
    "sft.py drone --peers Trainer --steps 2 --batch-size 2 --micro-batches 2 --attention sdpa": (
        "llama",
        "losses within 0.00",
    ),
    f"dpo.py {ONE_SETTING}": ("llama", "tunery / TRL"),
    f"grpo.py {ONE_SETTING} --max-new-tokens 4": ("llama", "tunery / TRL"),
    "classify.py --steps 2 --precisions fp32": ("bert", "tunery / Trainer"),
    "mrpc.py --epochs 0.05": ("bert", "tunery, epoch 0.05"),
    "sampling.py --steps 2 --new-tokens 2 --caches dynamic": ("llama", "× the speed"),
    "scaling.py --steps 3 --layouts sharded": ("llama", "2 sharded"),
}


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.split()[0])
def test_a_comparison_runs_through_the_stand_in(command, shared, tiny):
    pytest.importorskip("trl")
    family, expected = COMMANDS[command]
    script, *flags = command.split()
    words = [ROOT / "benchmarks" / script, *flags, "--model", tiny(family, max_position_embeddings=8192)]
    stand_in = [sys.executable, ROOT / "tests/hub_stand_in.py", "python"]
    done = subprocess.run([*stand_in, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert expected in done.stdout
