"""The commands. Each imports what it needs when it runs, so that --help and refusals come at once."""

import argparse
import contextlib
import json
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tunery
from tunery.core.errors import DataError, SettingError, TuneryError

Parser = argparse.ArgumentParser
Command = Callable[[argparse.Namespace], Any]
_CHAT_KEYS = ("system", "max_new_tokens", "seed", "device", "precision", "revision", "trust_remote_code")
_EVAL_KEYS = (
    "Recipe keys are flags too, such as --data FILE, --data.limit N, --columns.prompt NAME, "
    "--max-new-tokens N, --eval.answer-pattern, --device and --precision."
)


def _settings(options: argparse.Namespace) -> dict[str, Any]:
    """The recipe file with the flags over it, checked before torch is imported."""
    from tunery.cli.flags import recipe_values
    from tunery.settings.loading import make_recipe, merge, read_yaml

    settings = merge(read_yaml(options.recipe) if options.recipe else {}, recipe_values(options))
    make_recipe(settings)
    return settings


def _say(text: str) -> None:
    from tunery.core.console import output, printable

    output.print(printable(text))


def train(options: argparse.Namespace) -> None:
    """Train a model."""
    settings = _settings(options)
    _say(f"The model is in {tunery.train(**settings).model}")


def inspect(options: argparse.Namespace) -> Any:
    """Show what would be trained, without loading weights."""
    settings = _settings(options)
    if not (options.show == "all" or options.show.isdecimal()):
        raise SettingError(f"--show takes a number or 'all', not '{options.show}'.")
    from tunery.run import inspection
    from tunery.run.job import new_job
    from tunery.settings.loading import make_recipe

    found = inspection.describe(
        new_job(make_recipe(settings)), None if options.show == "all" else int(options.show)
    )
    if not options.json:
        inspection.show(found)
    return found | {"examples": [{"text": e["text"], "trained": e["trained"]} for e in found["examples"]]}


def resume(options: argparse.Namespace) -> None:
    """Go on with a run from its last checkpoint."""
    from tunery.cli.flags import recipe_values

    run = tunery.Run(options.run)
    _say(f"The model is in {tunery.resume(run, **recipe_values(options)).model}")


def evaluate(options: argparse.Namespace) -> Any:
    """Score a run's checkpoints, or any model, and write each prediction."""
    from tunery.cli.flags import recipe_values
    from tunery.cli.table import show
    from tunery.run.evaluating import results

    settings = recipe_values(options) | ({"metrics": options.metrics} if options.metrics else {})
    untrained = not options.json if options.untrained is None else options.untrained
    found = results(options.target, options.checkpoint, untrained, options.to, settings)
    if not options.json:
        show(found)
    return [result.as_json() for result in found]


def chat(options: argparse.Namespace) -> None:
    """Talk to a model: one prompt, or a turn for each line of standard input."""
    from tunery.cli.talking import lines
    from tunery.core.console import warn
    from tunery.run.chat import Conversation

    if not 0 <= options.temperature < float("inf"):
        raise SettingError("--temperature takes 0, for the likeliest answer, or a positive number.")
    settings = {key: value for key in _CHAT_KEYS if (value := getattr(options, key)) is not None}
    conversation = Conversation(options.target, options.checkpoint, options.temperature, settings)
    for line in lines(options.prompt):
        try:
            _say(conversation.reply(line))
        except DataError as error:
            if options.prompt is not None or not sys.stdin.isatty():
                raise
            warn(str(error))  # at a terminal, the conversation goes on


def export(options: argparse.Namespace) -> None:
    """Write a checkpoint as a Hugging Face folder, an adapter or GGUF, and verify it."""
    run = tunery.Run(options.run)
    keys = {key: getattr(options, key) for key in ("to", "checkpoint", "format", "dtype", "push")}
    _say(f"The export is in {tunery.export(run, **keys)}")


def doctor(options: argparse.Namespace) -> None:
    """Show versions, devices and memory, and check the laws on this device."""
    from tunery.run.doctor import examine

    examine(options.device)


def report(options: argparse.Namespace) -> None:
    """Write one HTML page about one run or several."""
    from tunery.report.page import write_report

    runs = [tunery.Run(run).path for run in options.runs]
    _say(f"The report is in {write_report(runs, options.to or runs[0] / 'report.html')}")


def _parser(arguments: Sequence[str]) -> Parser:
    parser = Parser(prog="tunery", description=tunery.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"tunery {tunery.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    takes_recipe_keys = []

    def add(
        command: Command, name: str = "", keys: str = "", epilog: str | None = None
    ) -> Callable[..., Any]:
        """`keys` is what goes before a command's recipe keys, if it has any. `epilog` replaces their help."""
        name = name or command.__name__
        sub = commands.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
        sub.set_defaults(command=command, json=False)
        if keys and arguments[:1] == [name]:
            sub.usage, sub.epilog = f"tunery {name} {keys} [--key value ...]", epilog
            if not (epilog and {"-h", "--help"}.intersection(arguments)):
                takes_recipe_keys.append(sub)
        return sub.add_argument

    flag = add(train, keys="[RECIPE.yaml]")
    flag("recipe", nargs="?", type=Path, metavar="RECIPE.yaml", help="settings; flags win over them")

    flag = add(inspect, keys="[RECIPE.yaml]")
    flag("recipe", nargs="?", type=Path, metavar="RECIPE.yaml", help="settings; flags win over them")
    flag("--show", default="3", metavar="N|all", help="how many examples of each source (default: 3)")
    flag("--json", action="store_true", help="print JSON and nothing else")

    flag = add(resume, keys="RUN")
    flag("run", metavar="RUN", help="a run folder")

    flag = add(evaluate, "eval", keys="RUN|MODEL", epilog=_EVAL_KEYS)
    flag("target", metavar="RUN|MODEL", help="a run folder, a checkpoint, a model's folder or a hub id")
    flag("--checkpoint", metavar="best|last|all|STEP", help="default: best")
    flag("--metrics", nargs="+", action="extend", metavar="NAME", help="in place of the run's own")
    flag(
        "--untrained",
        action=argparse.BooleanOptionalAction,
        help="score the model that the run started from too (default: for the table, not for --json)",
    )
    flag(
        "--to", metavar="PATH", help="a folder or .jsonl file for the predictions (default: RUN/predictions)"
    )
    flag("--json", action="store_true", help="print JSON and nothing else")

    flag = add(chat)
    flag("target", metavar="RUN|MODEL", help="a run folder, a checkpoint, a model's folder or a hub id")
    flag("--prompt", metavar="TEXT", help="answer this and stop")
    flag("--checkpoint", metavar="best|last|STEP", help="default: best")
    flag("--system", metavar="TEXT", help="a system prompt (default: the run's)")
    flag("--temperature", type=float, default=0.0, metavar="T", help="default: 0, the likeliest answer")
    flag("--max-new-tokens", metavar="N", help="the longest answer (default: the run's, or 256)")
    for key in ("seed", "device", "precision", "revision"):
        flag(f"--{key}", help="as in a recipe")
    flag("--trust-remote-code", action="store_true", default=None, help="as in a recipe")

    flag = add(export)
    flag("run", metavar="RUN", help="a run folder")
    flag("--to", type=Path, required=True, metavar="PATH", help="where to write")
    flag("--checkpoint", default="best", metavar="best|last|STEP", help="default: best")
    flag("--format", choices=("hf", "adapter", "gguf"), help="default: gguf if PATH ends so, else hf")
    flag("--dtype", choices=("f32", "bf16", "f16", "q8_0"), help="default: f32; for GGUF, f16")
    flag("--push", metavar="REPO", help="also upload it to this repository on the Hub")

    flag = add(doctor)
    flag("--device", default="auto", help="default: the one that training would choose")

    flag = add(report)
    flag("runs", nargs="+", metavar="RUN", help="run folders")
    flag("--to", type=Path, metavar="FILE.html", help="default: report.html in the first run")

    for sub in takes_recipe_keys:
        from tunery.cli.flags import add_recipe_flags

        add_recipe_flags(sub, arguments, own=list(sub._option_string_actions))
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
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
