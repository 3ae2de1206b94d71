"""`--vary`, and a sweep's ranked table."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from tunery.cli.flags import flag_value
from tunery.core.console import output, printable
from tunery.core.errors import SettingError
from tunery.settings.grid import shown

_QUOTED = re.compile(r""""[^"]*"|'[^']*'""")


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


def show(ranked: Sequence[Mapping[str, Any]]) -> None:
    first = ranked[0]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in ("", *first["settings"], first["metric"], "step", "status"):
        table.add_column(Text(printable(title)), overflow="fold")
    for place, row in enumerate(ranked, 1):
        scored = row["score"] is not None
        score = (f"{row['score']:#.4g}", str(row["step"])) if scored else ("", "")
        cells = (str(place) * scored, *map(shown, row["settings"].values()), *score, row["status"])
        table.add_row(*(Text(printable(cell)) for cell in cells))
    output.print(table, soft_wrap=False)
    for row in ranked:
        if row["error"]:
            output.print(printable(f"{row['name']} failed: {row['error']}"))
    output.print(printable(f"The best run is {first['run']}"))
    output.print(printable(f"The report is in {Path(first['run']).with_name('report.html')}"))
