"""The tables that `plan`, `eval` and `sweep` print."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.table import Table
from rich.text import Text

from tunery.core.console import output, printable, say, size
from tunery.core.metric import Classes
from tunery.settings.grid import shown

if TYPE_CHECKING:
    from tunery.commands.evaluate import Result

Way = dict[str, Any]
_WAYS = {
    "all weights": ("full fine-tuning", "without --lora"),
    "LoRA": ("LoRA", "--lora"),
    "QLoRA": ("QLoRA", "--lora --quantize 4bit"),
}
"""For each key of a plan's `ways`: its title and its flags."""


def _table() -> Table:
    return Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def show_plan(found: dict[str, Any]) -> None:
    ways = {name: way for name, way in found["ways"].items() if "refused" not in way}
    where = f"{found['devices']} × " * (found["devices"] > 1) + f"{found['device']} in {found['precision']}"
    about = "about " * (found["counted_steps"] < found["steps"])
    say(
        f"{found['method']} on {where}: {found['weights']:,} parameters, {found['steps']:,} steps.\n"
        f"Tokens: {about}{found['tokens']:,}, and {found['distinct_tokens']:,} with shared prefixes.\n"
    )
    table = _table()
    table.add_column("", overflow="fold")
    for name in ways:
        table.add_column(
            _WAYS[name][0] + "\n(the recipe)" * (name == found["way"]), justify="right", overflow="fold"
        )

    def row(title: str, cell: Callable[[Way], str], style: str | None = None) -> None:
        table.add_row(title, *map(cell, ways.values()), style=style)

    def parts(key: str, written: Callable[[Way, float], str]) -> None:
        for name in (name for name in found[key] if any(way[key].get(name) for way in ways.values())):
            cells = (written(way, way[key][name]) if way[key].get(name) else "" for way in ways.values())
            table.add_row(f"  {name}", *cells)

    row("Trainable parameters", lambda way: f"{way['trained_weights']:,}")
    row(f"Fits in {size(found['limit_bytes'])}", lambda way: "yes" if way["fits"] else "no", "bold")
    row("Peak on each" if found["devices"] > 1 else "Peak", lambda way: size(way["peak_bytes"]), "bold")
    parts("memory", lambda way, value: size(value))
    if found["devices"] > 1:
        row("Sharded", lambda way: f"over {way['shards']}" if way["sharded"] else "no")
    row("Micro-batch tokens", lambda way: f"{way['micro_batch_tokens']:,}" * way["fits"])
    row("Checkpointed layers", _checkpointed)
    row("Time", lambda way: _span(*way["seconds_range"]) * way["fits"], "bold")
    if any(way["fits"] for way in ways.values()):
        parts("time", lambda way, value: _duration(value) * way["fits"])
    output.print(table, soft_wrap=False)

    lines = [
        f"No {_WAYS[name][0]}: {way['refused']}" for name, way in found["ways"].items() if name not in ways
    ]
    lines += filter(None, [found["gathering"]])
    lines += ["", _verdict(found, ways), "The time assumes:", *(f"  {one}" for one in found["rests_on"])]
    say("\n".join(lines))


def _checkpointed(way: Way) -> str:
    return f"{way['checkpointed_layers']} of {way['layers']}" + ", on host" * way["offloaded"]


def _verdict(found: dict[str, Any], ways: dict[str, Way]) -> str:
    if found["fits"]:
        return f"The recipe fits, and takes about {_duration(found['seconds'])}."
    if fitting := ["{} ({})".format(*_WAYS[name]) for name, way in ways.items() if way["fits"]]:
        return f"The recipe does not fit. What would: {', '.join(fitting)}."
    return "The recipe does not fit. Use a smaller model, a shorter --max-length, or more or larger devices."


def _span(least: float, most: float) -> str:
    low, high = _duration(least), _duration(most)
    return f"{low.removesuffix(' ' + high.split()[1])} to {high}"


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.{int(seconds < 9.95 * length)}f} {unit}"
    return f"{max(seconds, 1):.0f} s"


def show_results(results: Sequence["Result"]) -> None:
    table = _table()
    for title in ("metric", "model", "value", "95% interval"):
        table.add_column(title, justify="right" if title == "value" else "left", overflow="fold")
    for name in dict.fromkeys(name for result in results for name in result.metrics):
        for place, result in enumerate(results):
            interval = " to ".join(map(_number, result.intervals.get(name) or ()))
            cells = ("" if place else name, result.target.label, _number(result.metrics[name]), interval)
            table.add_row(*(Text(printable(cell)) for cell in cells))
    if table.rows:
        output.print(table, soft_wrap=False)
    for name, classes in results[-1].classes.items():
        say(f"\n{name}, {results[-1].target.label}")
        output.print(_by_class(classes), soft_wrap=False)


def _by_class(classes: Classes) -> Table:
    table, shares = _table(), ("precision", "recall", "f1")
    for title in ("label", *shares, "rows"):
        table.add_column(title, justify="left" if title == "label" else "right", overflow="fold")
    for label, found in classes.items():
        numbers = ("–" if found[key] is None else f"{found[key]:.3f}" for key in shares)
        table.add_row(Text(printable(label)), *numbers, f"{found['rows']:,}")
    return table


def _number(value: float) -> str:
    return f"{value:.0f}" if 1e3 <= abs(value) < 1e7 else f"{value:#.4g}"


def show_ranking(ranked: Sequence[Mapping[str, Any]]) -> None:
    first = ranked[0]
    table = _table()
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
            say(f"{row['name']} failed: {row['error']}")
    say(f"The best run is {first['run']}")
    say(f"The report is in {Path(first['run']).with_name('report.html')}")
