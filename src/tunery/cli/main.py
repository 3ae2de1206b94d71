"""The command line's grammar, and its entry point."""

import argparse
import contextlib
import json
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tunery
from tunery.cli import handlers
from tunery.core.errors import TuneryError

Parser = argparse.ArgumentParser
Command = Callable[[argparse.Namespace], Any]
_SECONDS_TO_EXIT = 10
_DEVICES = "auto|cpu|cuda|mps|xpu|xla"
_KEYS = "[--key value ...]"
_RECIPE, _RUN, _TARGET = "RECIPE.yaml", "RUN", "RUN|MODEL"
_POSITIONALS: dict[str, dict[str, Any]] = {
    _RECIPE: {"dest": "recipe", "nargs": "?", "type": Path, "help": "settings, which flags override"},
    _RUN: {"dest": "run", "help": "a run folder"},
    _TARGET: {"dest": "target", "help": "a run folder, a checkpoint, a model's folder or a hub id"},
}
_EVAL_KEYS = (
    "Recipe keys are flags too, such as --data FILE, --data.limit N, --columns.prompt NAME, "
    "--max-new-tokens N, --eval.answer-pattern, --device and --precision."
)
_PREDICT_KEYS = (
    "--data names the rows. Other recipe keys are flags too, such as --columns.prompt NAME, --system TEXT, "
    "--max-new-tokens N, --max-length N and --devices N. After a kill, the same command resumes."
)


class _Print(argparse.Action):
    """Prints `const(value)` and exits, as --version does."""

    def __call__(self, parser: Parser, options: Any, value: Any, flag: str | None = None) -> None:
        print(self.const(value))
        parser.exit()


def _completion(shell: str) -> str:
    from tunery.cli.completion import script

    return script(_parser([], every_command=True), shell)


def _schema(_: object) -> str:
    from tunery.settings.schema import json_schema

    return json.dumps(json_schema(), indent=1)


def _parser(arguments: Sequence[str], every_command: bool = False) -> Parser:
    """Recipe keys take time to list, so by default only the command in `arguments` gets them."""
    parser = Parser(prog="tunery", description=tunery.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"tunery {tunery.__version__}")
    parser.add_argument(
        "--completion",
        action=_Print,
        const=_completion,
        choices=("bash", "zsh", "fish"),
        help="print a completion script for this shell",
    )
    parser.add_argument(
        "--schema", action=_Print, const=_schema, nargs=0, help="print a JSON Schema for recipes"
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    takes_recipe_keys = []

    def add(
        command: Command, first: str = "", keys: str = "", epilog: str | None = None, json: bool = False
    ) -> Callable[..., Any]:
        """`first` is the positional argument, and `keys` ends the usage of a command that takes recipe keys.

        `epilog` replaces the help of those keys.
        """
        name = "eval" if command is handlers.evaluate else command.__name__
        sub = commands.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
        sub.set_defaults(command=command, json=False)
        if first:
            sub.add_argument(metavar=first, **_POSITIONALS[first])
        if json:
            sub.add_argument("--json", action="store_true", help="print JSON and nothing else")
        if keys and (every_command or arguments[:1] == [name]):
            sub.usage, sub.epilog = (
                f"tunery {name} {f'[{first}]' if first == _RECIPE else first} {keys}",
                epilog,
            )
            if not (epilog and {"-h", "--help"}.intersection(arguments)):
                takes_recipe_keys.append(sub)
        return sub.add_argument

    add(handlers.train, _RECIPE, _KEYS)

    flag = add(handlers.inspect, _RECIPE, _KEYS, json=True)
    flag("--show", default="3", metavar="N|all", help="how many examples of each source (default: 3)")

    flag = add(handlers.plan, _RECIPE, _KEYS, json=True)
    flag("--on", metavar="GPU", help="such as L4, A100 or 8xH100 (default: this machine)")

    flag = add(handlers.resume, _RUN, _KEYS)
    flag("--checkpoint", metavar="best|last|STEP", help="where a fork (--out) starts (default: last)")

    flag = add(handlers.sweep, _RECIPE, f"--vary KEY=A,B --out FOLDER {_KEYS}", json=True)
    flag("--vary", action="append", required=True, metavar="KEY=A,B", help="a key and the values to try")
    flag("--stop-early", action="store_true", help="stop the worse half after a quarter, and after half")

    flag = add(handlers.evaluate, _TARGET, _KEYS, _EVAL_KEYS, json=True)
    flag("--checkpoint", metavar="best|last|all|STEP", help="default: best")
    flag("--metrics", nargs="+", action="extend", metavar="NAME", help="in place of the run's own")
    flag(
        "--untrained",
        action=argparse.BooleanOptionalAction,
        help="score the model that the run started from too (default: for the table, not for --json)",
    )
    flag("--to", metavar="PATH", help="a folder, .jsonl or .csv for predictions (default: RUN/predictions)")

    flag = add(handlers.predict, _TARGET, f"--data FILE --to FILE {_KEYS}", _PREDICT_KEYS)
    flag("--to", required=True, metavar="FILE", help="a .jsonl or .csv file")
    flag("--checkpoint", metavar="best|last|STEP", help="default: best")
    flag("--temperature", type=float, default=0.0, metavar="T", help="default: 0, greedy decoding")
    flag("--top-k", type=int, metavar="K", help="how many of a classifier's labels to rank (default: 3)")

    flag = add(handlers.chat, _TARGET)
    flag("--prompt", metavar="TEXT", help="answer this and stop")
    flag("--image", nargs="+", action="extend", default=[], metavar="FILE", help="for the first question")
    flag("--image-size", metavar="PIXELS", help="as in a recipe (default: the run's)")
    flag("--image-urls", action="store_true", default=None, help="as in a recipe")
    flag("--checkpoint", metavar="best|last|STEP", help="default: best")
    flag("--system", metavar="TEXT", help="a system prompt (default: the run's)")
    flag("--temperature", type=float, default=0.0, metavar="T", help="default: 0, greedy decoding")
    flag("--max-new-tokens", metavar="N", help="the most tokens in a reply (default: the run's, or 256)")
    flag("--tools", nargs="+", metavar="FILE.py:NAME", help="functions to call (default: the run's), or null")
    flag("--environment", metavar="FILE.py:NAME", help="a class of tools (default: the run's), or null")
    flag("--max-turns", metavar="N", help="as in a recipe")
    flag("--seed", metavar="N", help="as in a recipe")
    flag("--device", metavar=_DEVICES, help="as in a recipe")
    flag("--precision", metavar="auto|fp32|bf16|fp16", help="as in a recipe")
    flag("--revision", help="as in a recipe")
    flag("--trust-remote-code", action="store_true", default=None, help="as in a recipe")

    flag = add(handlers.export, _RUN)
    flag("--to", type=Path, required=True, metavar="PATH", help="where to write")
    flag("--checkpoint", default="best", metavar="best|last|STEP", help="default: best")
    flag("--format", choices=("hf", "adapter", "gguf"), help="default: gguf if PATH ends so, else hf")
    flag("--dtype", choices=("fp32", "bf16", "fp16", "q8_0"), help="default: fp32; for GGUF, fp16")
    flag("--model", metavar="FOLDER", help="where the run's base is now, if it has moved")
    flag("--push", metavar="REPO", help="also upload it to this repository on the Hub")

    flag = add(handlers.doctor)
    flag("--device", default="auto", metavar=_DEVICES, help="default: the one that training would choose")

    flag = add(handlers.report)
    flag("runs", nargs="+", metavar="RUN", help="run folders")
    flag("--to", type=Path, metavar="FILE.html", help="default: report.html in the first run")

    for sub in takes_recipe_keys:
        from tunery.cli.flags import add_recipe_flags

        add_recipe_flags(sub, arguments, own=list(sub._option_string_actions))
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is not None:
        return _run(list(arguments))
    code: int | str | None = 0
    try:
        return (code := _run(sys.argv[1:]))
    except SystemExit as leaving:
        code = leaving.code
        raise
    finally:
        if isinstance(code, int) and code > 128:  # a signal has stopped the run
            # Python would wait for ever for the threads of a reward that hangs.
            timer = threading.Timer(_SECONDS_TO_EXIT, os._exit, [code])
            timer.daemon = True
            timer.start()


def _run(arguments: list[str]) -> int:
    options = _parser(arguments).parse_args(arguments or ["--help"])
    try:
        # With --json, whatever users' functions and libraries print goes to standard error.
        with contextlib.redirect_stdout(sys.stderr if options.json else sys.stdout):
            result = options.command(options)
        if options.json:
            print(json.dumps(result))
    except TuneryError as error:
        from tunery.core.console import console, printable

        console.print(printable(f"Error: {error}"), style="red")
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0
