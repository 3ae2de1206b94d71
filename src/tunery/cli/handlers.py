"""The commands. Each imports what it needs when it runs, so that --help and errors come at once."""

import argparse
import sys
from typing import Any

import tunery
from tunery.core.errors import DataError, SettingError
from tunery.core.imports import importing


def _settings(
    options: argparse.Namespace, varied: dict[str, Any] | None = None, **implied: Any
) -> dict[str, Any]:
    """The recipe file with the flags over it, checked before torch is imported."""
    from tunery.cli.flags import recipe_values
    from tunery.compat.reading import read_settings, with_their_file
    from tunery.settings.loading import make_recipe, merge

    settings = read_settings(options.recipe, with_their_file(recipe_values(options)) | implied)
    make_recipe(merge(settings, varied or {}))
    return settings


def _say(text: str) -> None:
    from tunery.core.console import say

    say(text)


def train(options: argparse.Namespace) -> None:
    """Train a model, from a recipe, flags, or another tool's command or config."""
    settings = _settings(options)
    _say(f"The model is in {tunery.train(**settings).model}")


def inspect(options: argparse.Namespace) -> Any:
    """Show what would be trained, without loading weights."""
    settings = _settings(options)
    if not (options.show == "all" or options.show.isdecimal()):
        raise SettingError(f"--show takes a number or 'all', not '{options.show}'.")
    with importing():
        from tunery.commands import inspect as inspection
        from tunery.run.job import new_job
    from tunery.settings.loading import make_recipe

    found = inspection.describe(
        new_job(make_recipe(settings)), None if options.show == "all" else int(options.show)
    )
    if not options.json:
        inspection.show(found)
    return found | {"examples": [{"text": e["text"], "trained": e["trained"]} for e in found["examples"]]}


def plan(options: argparse.Namespace) -> Any:
    """Estimate memory and time, here or on a named GPU, without loading weights."""
    from tunery.devices.gpus import devices_in

    settings = _settings(options, None, **devices_in(options.on))
    with importing():
        from tunery.cli.tables import show_plan
        from tunery.commands.plan import plan

    found = plan(on=options.on, **settings)
    if not options.json:
        show_plan(found)
    return found


def resume(options: argparse.Namespace) -> None:
    """Resume a run from its last checkpoint, or fork it from any."""
    from tunery.cli.flags import recipe_values

    run = tunery.Run(options.run)
    _say(
        f"The model is in {tunery.resume(run, checkpoint=options.checkpoint, **recipe_values(options)).model}"
    )


def sweep(options: argparse.Namespace) -> Any:
    """Train every combination of some settings, and rank the runs."""
    from tunery.cli.flags import parse_vary
    from tunery.cli.tables import show_ranking
    from tunery.settings.grid import combinations

    vary = parse_vary(options.vary)
    settings = _settings(options, {key: values[0] for key, values in vary.items()})
    combinations(settings, vary)
    ranked = tunery.sweep(vary=vary, stop_early=options.stop_early, **settings)
    if not options.json:
        show_ranking(ranked)
    return ranked


def evaluate(options: argparse.Namespace) -> Any:
    """Score a run's checkpoints, or any model, and write each prediction."""
    from tunery.cli.flags import recipe_values
    from tunery.cli.tables import show_results
    from tunery.commands.evaluate import results

    settings = recipe_values(options) | ({"metrics": options.metrics} if options.metrics else {})
    untrained = not options.json if options.untrained is None else options.untrained
    found = results(options.target, options.checkpoint, untrained, options.to, settings)
    if not options.json:
        show_results(found)
    return [result.as_json() for result in found]


def predict(options: argparse.Namespace) -> None:
    """Generate a completion, a label or a score for every row of a file."""
    from tunery.cli.flags import recipe_values
    from tunery.settings.loading import merge

    own = {key: getattr(options, key) for key in ("to", "checkpoint", "temperature", "top_k")}
    if "data" not in (settings := merge({}, recipe_values(options))):
        raise SettingError("Give the rows to predict with --data.")
    _say(f"The predictions are in {tunery.predict(options.target, **own, **settings)}")


def chat(options: argparse.Namespace) -> None:
    """Talk to a model: one prompt, or a turn for each line of standard input."""
    from tunery.cli.chat import lines
    from tunery.commands.chat import Conversation
    from tunery.core.console import warn
    from tunery.settings.recipe import Chatting

    if not 0 <= options.temperature < float("inf"):
        raise SettingError("--temperature takes 0, for greedy decoding, or a positive number.")
    settings = {k: v for k, v in vars(options).items() if k in Chatting.model_fields and v is not None}
    settings = {key: None if value in ("null", ["null"]) else value for key, value in settings.items()}
    conversation = Conversation(
        options.target, options.checkpoint, options.temperature, settings, options.image
    )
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
    keys = {key: getattr(options, key) for key in ("to", "checkpoint", "format", "dtype", "push", "model")}
    _say(f"The export is in {tunery.export(run, **keys)}")


def doctor(options: argparse.Namespace) -> None:
    """Show versions, devices and memory, and check the laws on this device."""
    from tunery.commands.doctor import examine

    examine(options.device)


def report(options: argparse.Namespace) -> None:
    """Write one HTML page about one run or several."""
    from tunery.commands.report import report

    _say(f"The report is in {report(options.runs, options.to)}")
