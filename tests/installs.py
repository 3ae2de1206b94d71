"""Install tunery without extras, from a wheel and from a git URL, and use it outside the checkout.

    python tests/installs.py

The git URL gives the last commit. The dependencies are installed once, into an environment of their own.
"""

import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from tiny_models import chat_rows, save_tiny, write_jsonl

CHECKOUT = Path(__file__).resolve().parents[1]
USE = """
import contextlib, io, sys
from pathlib import Path
import tunery
from tunery.cli.main import main

assert Path(tunery.__file__).is_relative_to(sys.prefix), tunery.__file__
train = "train --model ../model --data ../chats.jsonl --steps 2 --eval.holdout 0.2 --max-new-tokens 4"
for line in (f"{train} --lora --out run", "eval run --metrics f1", "export run --to model", "report run"):
    assert main(line.split()) == 0, line
assert Path("model/tokenizer.json").is_file() and "<svg" in Path("run/report.html").read_text("utf-8")
for extra, line in {
    "wandb": f"{train} --trackers wandb",
    "metrics": f"{train} --eval.metrics bleu",
    "bitsandbytes": f"{train} --optimizer adamw8bit",
    "datasets": "train --model_name_or_path ../model --task_name mrpc --do_train",
    "gguf": "export run --to model.gguf",
}.items():
    with contextlib.redirect_stderr(io.StringIO()) as said:
        assert main(line.split()) == 2, line
    assert f"[{extra}]" in said.getvalue() and "Training " not in said.getvalue(), said.getvalue()
"""


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        environment["TUNERY_CACHE"] = str(folder / "cache")

        def run(*command, inside=folder):
            subprocess.run(list(map(str, command)), cwd=inside, env=environment, check=True)

        save_tiny(folder / "model", "llama")
        write_jsonl(folder / "chats.jsonl", chat_rows(20))
        run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", CHECKOUT)
        venv.create(folder / "venv", with_pip=True)
        python = folder / "venv/bin/python"
        install = (
            python,
            "-m",
            "pip",
            "install",
            "--quiet",
            "--no-compile",
            "-c",
            CHECKOUT / "constraints.txt",
        )
        for kind, source in {"wheel": next(folder.glob("*.whl")), "git": f"git+{CHECKOUT.as_uri()}"}.items():
            (folder / kind).mkdir()
            run(*install, source)
            run(python.with_name("tunery"), "--version")
            run(python, "-c", USE, inside=folder / kind)
            run(python, "-m", "pip", "uninstall", "--quiet", "--yes", "tunery")
            print(f"The {kind} install trains, evaluates, exports and reports.", flush=True)


if __name__ == "__main__":
    main()
