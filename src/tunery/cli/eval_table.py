"""Evaluation results as a table: a row for each metric and model."""

from collections.abc import Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from tunery.commands.evaluate import Result
from tunery.core.console import output, printable
from tunery.core.metric import Classes


def show(results: Sequence[Result]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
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
        output.print(printable(f"\n{name}, {results[-1].target.label}"))
        output.print(_by_class(classes), soft_wrap=False)


def _by_class(classes: Classes) -> Table:
    table, shares = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False), ("precision", "recall", "f1")
    for title in ("label", *shares, "rows"):
        table.add_column(title, justify="left" if title == "label" else "right", overflow="fold")
    for label, found in classes.items():
        numbers = ("–" if found[key] is None else f"{found[key]:.3f}" for key in shares)
        table.add_row(Text(printable(label)), *numbers, f"{found['rows']:,}")
    return table


def _number(value: float) -> str:
    return f"{value:.0f}" if 1e3 <= abs(value) < 1e7 else f"{value:#.4g}"
