"""Shell completion."""

import argparse
from typing import Any

import shtab


def script(parser: argparse.ArgumentParser, shell: str) -> str:
    """A flag whose help shows `a|b` offers those words, and any other value offers files."""
    action: Any
    for commands in (a.choices for a in parser._actions if isinstance(a.choices, dict)):
        for action in (action for command in commands.values() for action in command._actions):
            if "|" in (action.metavar or "") and action.option_strings:
                action.choices = [word for word in action.metavar.split("|") if not word.isupper()]
            elif not action.choices and action.nargs != 0:
                action.complete = shtab.FILE
    return shtab.complete(parser, shell)
