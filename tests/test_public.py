"""What programs may rely on. A line of public.txt is never removed; a new one is a promise."""

import inspect
from pathlib import Path

import tunery
from tunery.cli.main import _parser
from tunery.compat.table import FLAGS, Refused
from tunery.core.types import Step
from tunery.settings.data import Source
from tunery.settings.recipe import Recipe
from tunery.settings.rl import Reward
from tunery.settings.schema import json_schema
from tunery.settings.scopes import fields


def python_names():
    members = {f"Run.{name}": value for name, value in vars(tunery.Run).items() if name[0] != "_"}
    for name, value in ({name: getattr(tunery, name) for name in tunery.__all__} | members).items():
        yield f"python {name}"
        if inspect.isfunction(value) or value is tunery.Run:
            for place, argument in enumerate(inspect.signature(value).parameters.values()):
                where = place if argument.kind <= argument.POSITIONAL_OR_KEYWORD else "keyword"
                yield f"python {name} {where} {argument.replace(annotation=argument.empty)}"
    yield from (f"callback step.{name}" for name in Step.__dataclass_fields__)


def commands():
    parser = _parser([], every_command=True)
    yield from (f"tunery {flag}" for flag in parser._option_string_actions)
    for name, command in parser._actions[-1].choices.items():
        yield f"tunery {name}"
        for flag, action in command._option_string_actions.items():
            if not action.dest.startswith(("recipe:", "help")):
                yield from (f"tunery {name} {flag} {value}".strip() for value in action.choices or [""])
    yield from (f"theirs --{name}" for name, (_, rule) in FLAGS.items() if not isinstance(rule, Refused))


def named_values(node):
    if isinstance(node, dict):
        yield from node.get("enum", [node["const"]] if "const" in node else [])
        yield from named_values([node.get("anyOf"), node.get("items")])
    elif isinstance(node, list):
        yield from (value for item in node for value in named_values(item))


def recipe_keys():
    for key, field in (*fields(Recipe), *fields(Source, "data."), *fields(Reward, "rewards.")):
        plain = isinstance(field.default, str | int | float | tuple)
        yield f"key {key}" + f" = {field.default}" * plain
    schema = json_schema()
    for prefix, section in {
        "": schema,
        "save.": schema["$defs"]["Save"],
        "eval.": schema["$defs"]["Eval"],
    }.items():
        for key, node in section["properties"].items():
            yield from (f"key {prefix}{key}: {value}" for value in dict.fromkeys(named_values(node)))


def surface():
    return [*python_names(), *commands(), *recipe_keys()]


def test_the_public_surface_is_what_was_promised():
    promised = set(Path(__file__).with_name("public.txt").read_text(encoding="utf-8").splitlines())
    assert promised - set(surface()) == set(), "programs rely on these"
    assert set(surface()) - promised == set(), "add these to public.txt, if they are to be kept for good"


def test_every_key_is_a_flag_of_the_commands_that_take_a_recipe():
    parsers = _parser([], every_command=True)._actions[-1].choices
    flags = {"--" + key.replace("_", "-") for key, _ in fields(Recipe)}
    for name in ("train", "inspect", "plan", "resume", "sweep", "eval", "predict"):
        assert flags <= parsers[name]._option_string_actions.keys()
