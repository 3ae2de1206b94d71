"""Each guide is followed as a reader would, with tiny models in folders that have the real ones' names."""

import json
import re
import shlex
import shutil
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from llama_cpp_server import llama_server

import tunery
from tunery.cli.main import main

ROOT = Path(__file__).parents[1]
GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))
MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "llama",
    "Qwen/Qwen3-8B": "qwen",
    "distilbert/distilbert-base-uncased": "bert",
    "distilbert/distilgpt2": "gpt2",
}
SHORT = ["--steps", "2", "--epochs", "null", "--max-new-tokens", "4"]
SET_UP = re.compile(r"pip install |python3 -m venv |source |tmux |micromamba |export PATH=")
"""The tests have an environment already."""


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def commands(script):
    """The words of each command. One may go on after a backslash, or inside single quotes."""
    for line in re.findall(r"(?:'[^']*'|\\\n|[^'\n])+", re.sub(r"(^| +)# .*", "", script, flags=re.M)):
        if not SET_UP.match(line):
            yield shlex.split(line.replace("\\\n", ""))


class Shell:
    """A method for each program that the guides call. A remote host is a folder beside the clone."""

    def __init__(self, monkeypatch, servers):
        self.clone, self._chdir, self.servers = Path.cwd(), monkeypatch.chdir, servers

    def run(self, program, *words):
        getattr(self, program.replace("-", "_"))(*words)

    def tunery(self, command, *words):
        words = ["cpu" if word == "cuda" else word for word in words]
        assert main([command, *words, *SHORT * (command == "train")]) == 0

    def ssh(self, host):
        self._chdir(self.clone.with_name(host))

    def exit(self):
        self._chdir(self.clone)

    def rsync(self, *words):
        left_out = [word.removeprefix("--exclude=") for word in words if word.startswith("--exclude=")]
        source, target = (re.sub(r"^(\w+):", r"../\1/", word) for word in words[-2:])
        assert source.endswith("/"), "rsync would copy the folder itself, not its contents"
        shutil.copytree(source, target, ignore=shutil.ignore_patterns(*left_out), dirs_exist_ok=True)

    def cd(self, folder):
        self._chdir(folder)

    def mkdir(self, *words):
        Path(words[-1]).mkdir(parents="-p" in words, exist_ok="-p" in words)

    def llama_server(self, _, file, *flags):
        if not shutil.which("llama-server"):
            pytest.skip("all ran but the last step, as llama-server is not on PATH")
        self.post = self.servers.enter_context(llama_server(file, *flags))

    def curl(self, address, _, body):
        """The request goes to the test's own server, whatever the address."""
        reply = self.post(urlsplit(address).path[1:], **json.loads(body), max_tokens=1)
        assert reply["choices"][0]["message"]["role"] == "assistant"


@pytest.fixture
def shell(tiny, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "clone/examples")
    for name, family in MODELS.items():
        room = {"max_position_embeddings": 1024} if family == "llama" else {}  # for the tools, byte by byte
        shutil.copytree(tiny(family, **room), tmp_path / "clone" / name)
    monkeypatch.chdir(tmp_path / "clone")
    with ExitStack() as servers:
        yield Shell(monkeypatch, servers)


@pytest.mark.slow
@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_a_guide_can_be_followed(page, shell):
    for language, text in blocks(page):
        if language == "bash":
            for words in commands(text):
                shell.run(*words)
        elif language in ("python", "yaml"):
            named = re.match(r"# (\S+\.(py|yaml))\n", text)
            Path(named[1]).write_text(text, encoding="utf-8") if named else exec(text, {})
        else:
            assert language in ("text", "json", "csv"), "output, or rows"
    runs = [tunery.Run(path) for path in (shell.clone / "runs").iterdir() if path.is_dir()]
    assert runs and all(run.model.is_dir() for run in runs)


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_the_rows_that_a_guide_shows_open_a_file_that_it_names(page):
    names = re.findall(r"examples/\S+\.(?:jsonl|csv)", page.read_text(encoding="utf-8"))
    files = ["".join((ROOT / name).read_text(encoding="utf-8").split()) for name in names]
    for language, text in blocks(page):
        if language in ("json", "csv"):
            assert any(file.startswith("".join(text.split())) for file in files), text
