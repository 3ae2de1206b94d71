"""Shell completion."""

import argparse
from typing import Any

import shtab


def script(parser: argparse.ArgumentParser, shell: str) -> str:
    """A flag whose help shows `a|b` offers those words, and any other value offers files."""
    action: Any
    for commands in (a.choices for a in parser._actions if isinstance(a.choices, dict)):
        for action in (action for command in commands.values() for action in command._actions):
            if action.const == "true":
                action.nargs = 0  # or zsh would insist on the optional true|false
            elif action.const == "false":
                action.help = f"The opposite of --{action.option_strings[0].removeprefix('--no-')}."
            elif "|" in (action.metavar or "") and action.option_strings:
                action.choices = [word for word in action.metavar.split("|") if not word.isupper()]
            elif not action.choices and action.nargs != 0:
                action.complete = shtab.FILE
    # shtab's zsh form for one argument or more completes only the first.
    return shtab.complete(parser, shell).replace('"(*):', '"*:')
