"""Recipe keys as flags."""

import argparse
import re
from collections.abc import Sequence
from typing import Any

import yaml

from tunery.core.errors import SettingError
from tunery.settings.loading import choices, parse_yaml
from tunery.settings.recipe import FIELDS

_PREFIX = "recipe:"
_QUOTED = re.compile(r""""[^"]*"|'[^']*'""")
_TEXT = re.compile(r"(typing\.)?(Optional\[)?(Annotated\[)?(<class ')?str\b")


def add_recipe_flags(parser: argparse.ArgumentParser, arguments: Sequence[str], own: Sequence[str]) -> None:
    """A flag for each key. Other `arguments` become keys too, for the recipe to take or refuse by name."""
    group = parser.add_argument_group("recipe keys")
    known = {"--help", *own}
    for key, field in FIELDS.items():
        flag, kind = "--" + key.replace("_", "-"), str(field.annotation)
        default = field.default if isinstance(field.default, str | int | float) else None
        text = (field.description or "") + ("" if default is None else f" Default: {str(default).lower()}.")
        options: dict[str, Any] = {"dest": _PREFIX + key, "default": argparse.SUPPRESS}
        shown = text.replace("%", "%%") or argparse.SUPPRESS
        if field.annotation in (bool, bool | None) or key == "lora":
            group.add_argument(flag, nargs="?", const="true", metavar="true|false", help=shown, **options)
            group.add_argument(
                f"--no-{flag[2:]}", action="store_const", const="false", help=argparse.SUPPRESS, **options
            )
        else:
            listed = key == "eval.data" or re.search(r"^(list|tuple)|\| list|\[list", kind)
            many = {"nargs": "+", "action": "extend"} if listed else {}
            words = choices(field.annotation)
            metavar = "|".join(["N"] * ("int" in kind.partition("Literal")[0]) + words) if words else "VALUE"
            group.add_argument(flag, metavar=metavar, help=shown, **options, **many)  # type: ignore[arg-type]
        known |= {flag, f"--no-{flag[2:]}"}
    for flag in dict.fromkeys(word.partition("=")[0] for word in arguments if re.match(r"--\w", word)):
        if "_" in flag and (usual := flag.replace("_", "-")) in own:  # as recipe keys can be spelled
            parser._option_string_actions[flag] = parser._option_string_actions[usual]
        elif flag not in known:
            # The name of an evaluation set is the user's own, hyphens and all.
            key = flag[2:] if flag.startswith("--eval.data.") else flag[2:].replace("-", "_")
            group.add_argument(
                flag, nargs="*", dest=_PREFIX + key, default=argparse.SUPPRESS, help=argparse.SUPPRESS
            )


def recipe_values(parsed: argparse.Namespace) -> dict[str, Any]:
    """The keys that were given, dotted."""
    values = {}
    for name, words in vars(parsed).items():
        if name.startswith(_PREFIX):
            key = name.removeprefix(_PREFIX)
            found = [flag_value(key, word) for word in ([words] if isinstance(words, str) else words)]
            values[key] = found[0] if len(found) == 1 else found or True
    return values


def flag_value(key: str, word: str) -> Any:
    is_text = key in FIELDS and _TEXT.match(str(FIELDS[key].annotation))
    return word if is_text and word != "null" else _value(key, word)


def _value(key: str, word: str) -> Any:
    """Numbers stay text for the recipe to convert, so that a column or file named 007 keeps its name."""
    if (
        re.match(r"\{|\[([]\"']|.*[,:])", word)  # a list or a mapping, which the token [SEP] is not
        or word.lower() in ("true", "false", "null")
        or key.startswith("template_args.")
    ):
        try:
            return parse_yaml(word)
        except yaml.YAMLError:
            pass  # a glob, say
    return word


def parse_vary(flags: Sequence[str]) -> dict[str, list[Any]]:
    vary = {}
    for flag in flags:
        name, _, text = flag.partition("=")
        key = name if name.startswith("eval.data.") else name.replace("-", "_")
        if not key or not all(words := _split(text)):
            raise SettingError(
                f'--vary {flag}: give a key and its values, as in lr=1e-4,3e-4. An empty text is "".'
            )
        if key in vary:
            raise SettingError(f"--vary names {key} twice. Give all its values in one.")
        vary[key] = [word[1:-1] if _QUOTED.fullmatch(word) else flag_value(key, word) for word in words]
    return vary


def _split(text: str) -> list[str]:
    """At the commas outside brackets and quotes. A quote in the middle of a word is an apostrophe."""
    words, depth = [""], 0
    for piece in re.findall(rf"(?<!\w)(?:{_QUOTED.pattern})|.", text, re.DOTALL):
        depth = max(0, depth + (piece in ("[", "{")) - (piece in ("]", "}")))
        if piece == "," and not depth:
            words.append("")
        else:
            words[-1] += piece
    return [word.strip() for word in words]
