"""What `tunery plan` found, as a table with a column for each way to train."""

from collections.abc import Callable
from typing import Any

from rich import box
from rich.table import Table

from tunery.core.console import output, printable, size

Way = dict[str, Any]


def show(found: dict[str, Any]) -> None:
    ways = {name: way for name, way in found["ways"].items() if "refused" not in way}
    where = f"{found['devices']} × " * (found["devices"] > 1) + f"{found['device']} in {found['precision']}"
    about = "about " * (found["counted_steps"] < found["steps"])
    output.print(
        printable(
            f"{found['method']} on {where}: {found['weights']:,} weights, {found['steps']:,} steps.\n"
            f"Tokens: {about}{found['tokens']:,}, and {found['distinct_tokens']:,} with shared prefixes.\n"
        )
    )
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column("", overflow="fold")
    for name in ways:
        table.add_column(name + "\n(the recipe)" * (name == found["way"]), justify="right", overflow="fold")

    def row(title: str, cell: Callable[[Way], str], style: str | None = None) -> None:
        table.add_row(title, *map(cell, ways.values()), style=style)

    def parts(key: str, written: Callable[[Way, float], str]) -> None:
        for name in (name for name in found[key] if any(way[key].get(name) for way in ways.values())):
            cells = (written(way, way[key][name]) if way[key].get(name) else "" for way in ways.values())
            table.add_row(f"  {name}", *cells)

    row("Trained weights", lambda way: f"{way['trained_weights']:,}")
    row(f"Fits in {size(found['limit_bytes'])}", lambda way: "yes" if way["fits"] else "no", "bold")
    row("Peak on each" if found["devices"] > 1 else "Peak", lambda way: size(way["peak_bytes"]), "bold")
    parts("memory", lambda way, value: size(value))
    if found["devices"] > 1:
        row("Sharded", lambda way: f"over {way['shards']}" if way["sharded"] else "no")
    row("Tokens in a pass", lambda way: f"{way['micro_batch_tokens']:,}" * way["fits"])
    row("Checkpointed layers", _checkpointed)
    row("Time", lambda way: _span(*way["seconds_range"]) * way["fits"], "bold")
    if any(way["fits"] for way in ways.values()):
        parts("time", lambda way, value: _duration(value) * way["fits"])
    output.print(table, soft_wrap=False)

    lines = [f"No {name}: {way['refused']}" for name, way in found["ways"].items() if name not in ways]
    lines += filter(None, [found["gathering"]])
    lines += ["", _verdict(found, ways), "The time rests on:", *(f"  {one}" for one in found["rests_on"])]
    output.print(printable("\n".join(lines)))


def _checkpointed(way: Way) -> str:
    return f"{way['checkpointed_layers']} of {way['layers']}" + ", on host" * way["offloaded"]


def _verdict(found: dict[str, Any], ways: dict[str, Way]) -> str:
    if found["fits"]:
        return f"The recipe fits, and takes about {_duration(found['seconds'])}."
    flags = {"all weights": "without --lora", "LoRA": "--lora", "QLoRA": "--lora --quantize 4bit"}
    if fitting := [f"{name} ({flags[name]})" for name, way in ways.items() if way["fits"]]:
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
