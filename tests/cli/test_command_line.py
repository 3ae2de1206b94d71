import subprocess
import sys

import pytest

import tunery
from tunery.cli.flags import recipe_values
from tunery.cli.main import _parser, main
from tunery.settings.loading import as_plain, make_recipe, merge, read_yaml
from tunery.settings.recipe import Recipe
from tunery.settings.scopes import fields


def parse(*words, file=None):
    words = ["train", *words]
    given = recipe_values(_parser(words).parse_args(words))
    return as_plain(make_recipe(merge({"model": "m", "data": "d"} | (file or {}), given)))


@pytest.mark.parametrize(
    "words", [["--help"], ["train", "--help"], ["train", "--model", "m", "--stpes", "1"]]
)
def test_help_and_refusals_import_nothing_heavy(words):
    script = (
        "import atexit, sys; from tunery.cli.main import main;"
        "atexit.register(lambda: print({'torch', 'transformers', 'numpy'} & set(sys.modules)));"
        "sys.exit(main(sys.argv[1:]))"
    )
    done = subprocess.run([sys.executable, "-c", script, *words], capture_output=True, text=True)
    assert done.stdout.endswith("set()\n")
    assert done.returncode == (0 if "--help" in words else 2)
    assert "Traceback" not in done.stderr


def test_every_recipe_key_is_a_documented_flag(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["train", "--help"])
    text = capsys.readouterr().out
    leaves = [
        key
        for key, _ in fields(Recipe)
        if not any(other.startswith(f"{key}.") for other, _ in fields(Recipe))
    ]
    assert {"lr", "lora.rank"} <= set(leaves)
    assert [key for key in leaves if f"--{key.replace('_', '-')} " not in text] == []


@pytest.mark.parametrize(
    ("words", "key", "value"),
    [
        (["--batch-size", "3"], "batch_size", 3),
        (["--batch_size=3"], "batch_size", 3),
        (["--lr", "1e-4"], "lr", 1e-4),
        (["--no-shuffle"], "shuffle", False),
        (["--shuffle", "false"], "shuffle", False),
        (["--memory", "3GB"], "memory", 3 * 10**9),
        (["--out", "007"], "out", "007"),
        (["--system", "[be: brief]"], "system", "[be: brief]"),
        (["--delimiter", "null"], "delimiter", None),
        (["--header", "0"], "header", 0),
        (["--header", "text", "label"], "header", ["text", "label"]),
        (["--trackers", "wandb", "mlflow"], "trackers", ["wandb", "mlflow"]),
        (["--betas", "0.8", "0.9"], "betas", [0.8, 0.9]),
        (
            ["--columns.prompt", "1", "--columns.completion", "b"],
            "columns",
            {"prompt": "1", "completion": "b"},
        ),
        (["--columns", "{prompt: a}"], "columns", {"prompt": "a"}),
        (["--template-args.enable_thinking", "false"], "template_args", {"enable_thinking": False}),
        (["--data", "a.csv", "[bc].csv"], "data", [{"path": "a.csv"}, {"path": "[bc].csv"}]),
        (["--data.limit", "5", "--data", "a.csv"], "data", [{"path": "a.csv", "limit": 5}]),
        (["--data", "a", "b", "--data.limit", "5"], "data", [{"path": name, "limit": 5} for name in "ab"]),
        (["--new-tokens", "[TOOL]"], "new_tokens", ["[TOOL]"]),
        (["--new-tokens", "[a, b]"], "new_tokens", ["a", "b"]),
        (["--template-args.day", "2026-01-02"], "template_args", {"day": "2026-01-02"}),
    ],
)
def test_flags_become_recipe_keys(words, key, value):
    assert parse(*words)[key] == value


@pytest.mark.parametrize(
    ("words", "sets"),
    [
        (["--eval.data", "x/a.csv", "b.csv"], {"a": {"path": "x/a.csv"}, "b": {"path": "b.csv"}}),
        (["--eval.data", "a", "--eval.data", "x/a"], {"a": {"path": "a"}, "a-2": {"path": "x/a"}}),
        (["--eval.data.a-b", "x", "--eval.data.a-b.limit", "3"], {"a-b": {"path": "x", "limit": 3}}),
    ],
)
def test_every_evaluation_file_becomes_a_set(words, sets):
    assert parse(*words)["eval"]["data"] == sets


def test_a_recipe_has_no_octal_numbers_or_times_of_day(tmp_path):
    (tmp_path / "recipe.yaml").write_text("model: m\ndata: d\nsteps: 010\nrevision: 0123456\nout: 12:30\n")
    recipe = make_recipe(read_yaml(tmp_path / "recipe.yaml"))
    assert (recipe.steps, recipe.revision, recipe.out) == (10, "0123456", "12:30")


def test_flags_win_over_the_file_key_by_key():
    file = {"lora": {"rank": 8, "alpha": 4}, "epochs": 3, "eval": {"data": "old.jsonl", "every": 5}}
    found = parse("--lora.rank", "2", "--steps", "7", "--eval.data.my-set", "new.jsonl", file=file)
    assert (found["lora"]["rank"], found["lora"]["alpha"], found["steps"], found["epochs"]) == (2, 4, 7, None)
    assert (found["eval"]["data"], found["eval"]["every"]) == ({"my-set": {"path": "new.jsonl"}}, 5)
    assert parse("--no-lora", file=file)["lora"] is None
    assert parse("--lora")["lora"]["rank"] == 16


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("bach_size: 3", "Unknown setting 'bach_size'. Did you mean 'batch_size'?"),
        ("lora: {rnak: 3}", "Did you mean 'lora.rank'?"),
        ("learning_rate: 1", "which tunery calls: lr."),
        ("grad_accum: 4", "no accumulation setting"),
        ("steps: -1", "steps: -1 should be greater than 0"),
        ("steps: true", "steps: True"),
        ("schedule: cos", "schedule: 'cos' should be 'constant', 'linear' or 'cosine'"),
        ("steps: 1\nepochs: 1", "steps or epochs"),
        ("memory: 6", "memory: 6 needs a unit"),
        ("quantize: 4bit", "needs LoRA"),
        ("lora: 8", "lora: 8 should be a section, with keys such as lora.rank"),
        ("labels: [yes, no]", "text only in quotes"),
        ("lr: 1\nlr: 2", "recipe.yaml:4: 'lr' is set twice"),
        ("lora:\n\trank: 1", "recipe.yaml:4"),
    ],
)
def test_a_wrong_recipe_exits_with_2_and_says_why(tmp_path, capsys, text, message):
    (tmp_path / "recipe.yaml").write_text(f"model: m\ndata: d\n{text}\n")
    assert main(["train", str(tmp_path / "recipe.yaml")]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_train_and_resume_from_a_recipe_saved_on_windows(job, tmp_path, capsys, encoding):
    text = "".join(f"{key}: {value}\r\n" for key, value in job.items())
    (tmp_path / "recipe.yaml").write_bytes(text.encode(encoding))
    assert main(["train", str(tmp_path / "recipe.yaml"), "--steps", "1"]) == 0
    assert main(["resume", job["out"], "--steps", "2", "--devices", "1"]) == 0
    printed = capsys.readouterr()
    assert "step 2/2  loss" in printed.err and "tokens/s" in printed.err and "\x1b" not in printed.err
    assert str(tunery.Run(job["out"]).model) in printed.out
