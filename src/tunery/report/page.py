"""One HTML page about one run or several, which needs no network, script or other file."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from tunery.core.console import printable
from tunery.core.errors import SettingError
from tunery.core.secrets import without_secrets
from tunery.report import charts, samples
from tunery.report.folders import THROUGHPUT, Series, read_run
from tunery.report.ranking import rank
from tunery.storage.staging import write_text

_FIRST = {
    "reward": "Reward",  # in RL the loss says little
    "kl": "KL",
    "loss": "Loss",
    "lr": "Learning rate",
    THROUGHPUT: "Throughput (tokens/s)",
}
_NO_CURVE = ("epoch", "examples", "tokens", "seconds")
_COUNT = re.compile(r"\b[1-9][0-9]{0,11}\b")


def write_report(runs: Sequence[Path], to: Path, ranked_by: str | None = None) -> Path:
    """Write the page about these run folders to the file `to`, and return it.

    With `ranked_by`, a metric, they are in order already, the best first.
    """
    if not runs:
        raise SettingError("A report needs a run folder: tunery report RUN [RUN ...]")
    if to.is_dir():
        raise SettingError(f"--to: {to} is a folder. Give a file, such as {to / 'report.html'}.")
    if to.exists() and to.suffix.lower() not in (".html", ".htm"):
        raise SettingError(f"--to: {to} would be replaced. Give a file that ends in .html.")
    folders = {run.resolve(): run for run in runs}
    records = [read_run(run, name) for run, name in zip(folders.values(), _names(list(folders)), strict=True)]
    keys = dict.fromkeys([*_FIRST, *(key for run in records for key in run.train if key not in _NO_CURVE)])
    ranking = rank(records, ranked_by)
    leading = [ranking.metric] if ranking else []
    metrics = dict.fromkeys([*leading, *(key for run in records for key in run.eval)])
    places = {name: place for place, name in enumerate(ranking.scores if ranking else ())}
    page = _template().render(
        runs=records,
        ranking=ranking,
        ranked=sorted(records, key=lambda run: places.get(run.name, len(places))),
        training=_charts({key: _FIRST.get(key, key) for key in keys}, [run.train for run in records]),
        evaluation=_charts({key: key for key in metrics}, [run.eval for run in records]),
        metrics=metrics,
        settings=_side_by_side([without_secrets(run.recipe) for run in records]),
        environment=_side_by_side([run.environment for run in records]),
    )
    write_text(to, page)
    return to


def is_report(path: Path) -> bool:
    return path.is_file() and " · tunery</title>".encode() in path.read_bytes()


def _names(folders: list[Path]) -> list[str]:
    """Each folder's name, or as much of its path as tells the runs apart."""
    if len({folder.name for folder in folders}) == len(folders):
        return [folder.name for folder in folders]
    common = os.path.commonpath([folder.parent for folder in folders])
    return [folder.relative_to(common).as_posix() for folder in folders]


def _charts(titles: dict[str, str], runs: list[dict[str, Series]]) -> list[charts.Chart]:
    return [
        charts.line_chart(title, series)
        for key, title in titles.items()
        if (series := {index: run[key] for index, run in enumerate(runs) if key in run})
    ]


def _side_by_side(mappings: list[dict[str, Any]]) -> dict[str, dict[str, list[str]]]:
    """Dotted keys with each run's value, split into those that differ and those that do not."""
    flat = [dict(_flat(mapping)) for mapping in mappings]
    groups: dict[str, dict[str, list[str]]] = {"differ": {}, "same": {}}
    for key in dict.fromkeys(key for one in flat for key in one):
        values = [one.get(key, "–") for one in flat]
        if key == "out":  # it always differs, and the run's name says as much
            continue
        if len(set(values)) > 1:
            groups["differ"][key] = values
        else:
            groups["same"][key] = values[:1]
    return groups


def _flat(value: object, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        value = value[0] if len(value) == 1 else dict(enumerate(value))
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _flat(item, f"{key}.{name}" if key else str(name))
    elif value is not None and value != []:
        yield key, samples.as_text(value)


def _reasons(rows: list[dict[str, Any]]) -> list[tuple[str, int, str]]:
    """The commonest reasons, each with its count and its first few places.

    Those that differ only in their numbers are one reason, with the range of each.
    """
    kinds: dict[tuple[str, ...], list[dict[str, Any]]] = {}
    for row in rows:
        kinds.setdefault(tuple(_COUNT.split(row["reason"])), []).append(row)
    return [
        (_ranged([row["reason"] for row in alike]), len(alike), _places(alike))
        for alike in sorted(kinds.values(), key=len, reverse=True)[:20]
    ]


def _ranged(reasons: list[str]) -> str:
    columns = zip(*(map(int, _COUNT.findall(reason)) for reason in reasons), strict=True)
    spans = (" to ".join(map(str, dict.fromkeys((min(found), max(found))))) for found in columns)
    return _COUNT.sub(lambda _: next(spans), reasons[0])


def _places(rows: list[dict[str, Any]]) -> str:
    """Of the first few. A file is named once, before its lines."""
    files = groupby(rows[:5], lambda row: row["file"])
    places = [f"{file}:{', '.join(str(row['line']) for row in found)}" for file, found in files]
    return ", ".join(places + ["…"] * (len(rows) > 5))


def _duration(seconds: float) -> str:
    unit, size = ("h", 3600) if seconds >= 5400 else ("min", 60) if seconds >= 90 else ("s", 1)
    return f"{seconds / size:.1f} {unit}"


def _visible(value: object) -> Any:
    """Control characters and direction overrides in the data are shown, not obeyed."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tunery.report"),
        autoescape=True,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        places=_places,
        number=charts.number,
        text=samples.as_text,
        duration=_duration,
        reasons=_reasons,
        grouped="{:,}".format,
    )
    environment.globals.update(
        charts=charts, answers=samples.answers, LONGEST_PASSAGE=samples.LONGEST_PASSAGE
    )
    return environment.get_template("page.html")
