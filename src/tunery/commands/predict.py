"""`tunery predict`: a model's answer, label or score for every row of a file."""

import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from rich.progress import MofNCompleteColumn, Progress

from tunery.core.console import console, notice, warn
from tunery.core.errors import DataError, SettingError
from tunery.core.types import Example
from tunery.data.rows import Dropped, Kept, Malformed, Row
from tunery.data.schema.predicted import NOTE, PREDICTION
from tunery.devices.accelerators import open_device
from tunery.devices.distributed.launch import on_every_process
from tunery.devices.team import Team
from tunery.evaluation.evaluator import chunk_size
from tunery.loop.executor import Executor
from tunery.run.assembly import assemble_for_scoring
from tunery.run.partial import PartialFile
from tunery.run.predicting import Asking, ask, rows_of
from tunery.run.prediction_targets import open_for_prediction
from tunery.run.targets import find_run
from tunery.settings.hardware import Hardware
from tunery.settings.loading import make_settings, merge
from tunery.storage.folder import holding_checkpoints

_SECONDS_BETWEEN_LINES = 10


@dataclass(frozen=True)
class _Command:
    model: Any
    checkpoint: str | int | None
    to: Path
    temperature: float
    top_k: int | None
    settings: Mapping[str, Any]


def predict(
    run_or_model: Any,
    /,
    data: Any,
    to: str | os.PathLike[str],
    *,
    checkpoint: str | int | None = None,
    temperature: float = 0.0,
    top_k: int | None = None,
    **settings: Any,
) -> Path:
    """Write each row of `data`, with its `prediction`, to a .jsonl or .csv file, and return that file.

    Other keywords are recipe keys. After a kill, the same call goes on where it was.

    tunery.predict("runs/maths", "questions.jsonl", "answers.jsonl", max_new_tokens=300)
    """
    path = Path(to).expanduser().resolve()
    if path.suffix.lower() not in (".jsonl", ".csv"):
        raise SettingError(f"--to: {os.fspath(to)} is neither a .jsonl nor a .csv file. Give one of those.")
    if not 0 <= temperature < math.inf:
        raise SettingError("--temperature takes 0, for the likeliest answer, or a positive number.")
    if top_k is not None and (not isinstance(top_k, int) or top_k < 1):
        raise SettingError("--top-k takes the number of labels to list, from 1.")
    settings = merge({}, {"data": data, **settings})
    hardware = make_settings(Hardware, {k: v for k, v in settings.items() if k in Hardware.model_fields})
    command = _Command(run_or_model, checkpoint, path, temperature, top_k, settings)
    on_every_process(partial(_predict_with, command), hardware.device, hardware.devices)
    return path


def _predict_with(command: _Command, team: Team) -> None:
    """Every process reads every row and predicts a share of them. The first one writes."""
    run, checkpoint = find_run(command.model, command.checkpoint)
    with holding_checkpoints(run), ExitStack() as stack:
        # What can be refused without weights is refused first.
        job, target, opened = team.in_turn(
            lambda: open_for_prediction(run or command.model, checkpoint, dict(command.settings))
        )
        file = team.lead(lambda: PartialFile(command.to, opened.files))
        if (date := team.lead(file.began_with).get("date")) and "date" not in command.settings:
            job = job.with_settings(date=date)  # some templates print it, and midnight may have passed
        asking = ask(job, target, opened, "columns" in command.settings, command.temperature, command.top_k)
        job = replace(asking.job, sets={**job.sets, "eval": {opened.name: [_first_example(asking)]}})
        identity = asking.identity() | {"temperature": command.temperature, "top_k": command.top_k}
        if len({repr(theirs) for theirs in team.gather([identity["the data"], identity["the model"]])}) > 1:
            raise DataError("The processes differ in their data or model. Give every machine the same files.")
        team.lead(lambda: stack.enter_context(file.opened(identity)))
        done, total = team.lead(lambda: (file.rows, sum(1 for _ in rows_of(opened))))
        if done:
            notice(f"Going on after the {done:,} rows that {file.path} holds.")

        device = open_device(job.recipe.device, job.recipe.precision, team)
        executor = assemble_for_scoring(job, device, target.folder).executor
        where = f"{team.size} × {device}" if team.size > 1 else device
        notice(f"Predicting {total - done:,} rows with {target.label} on {where}.")
        rows = islice(rows_of(opened), done, None)
        size = chunk_size(team.size, executor.plan.micro_batch_tokens)
        with _progress(done, total) as show:
            while chunk := list(islice(rows, size)):
                team.lead(partial(file.add, _predicted(asking, executor, chunk, done)))
                show(done := done + len(chunk))

        team.lead(lambda: _finish(file, asking))


def _first_example(asking: Asking) -> Example:
    """The start-up checks cut their probes from it."""
    outcomes = chain.from_iterable(asking.encoder.encode([row]) for row in rows_of(asking.opened))
    first = next(outcomes)
    for outcome in chain([first], outcomes):
        if isinstance(outcome, Kept):
            return outcome.example
    assert isinstance(first, Dropped | Malformed)
    source = asking.opened.source
    way_out = " --format null drops the function." if source.format else ""
    raise DataError(
        f"No row of {asking.opened.name} can be predicted. {first.file}:{first.line}: "
        f"{first.reason.removesuffix('.')}.{way_out}"
    )


def _predicted(
    asking: Asking, executor: Executor, rows: Sequence[Row | Malformed], start: int
) -> list[dict[str, Any]]:
    outcomes = dict(enumerate(asking.encoder.encode(list(rows)), start))
    examples = {index: found.example for index, found in outcomes.items() if isinstance(found, Kept)}
    predictions = iter(asking.predictor.predict(executor, examples) if examples else ())
    written = []
    for row, outcome in zip(rows, outcomes.values(), strict=True):
        if isinstance(outcome, Kept):
            added = next(predictions)
            if outcome.cut:
                added[NOTE] = f"the input is cut to max_length ({asking.job.recipe.max_length})"
        else:
            assert isinstance(outcome, Dropped | Malformed)
            added = {PREDICTION: None, NOTE: f"{outcome.file}:{outcome.line}: {outcome.reason}"}
        written.append(_kept(row.fields if isinstance(row, Row) else {}, asking.predictor.columns) | added)
    return written


def _kept(fields: Mapping[str, Any], taken: Sequence[str]) -> dict[str, Any]:
    """The input's columns. One that has the name of a new one, such as an earlier prediction, makes way."""
    kept = {}
    for name, value in fields.items():
        free = str(name)
        while free.partition(".")[0] in taken or (free != str(name) and free in fields):
            free = f"input_{free}"
        kept[free] = value
    return kept


def _finish(file: PartialFile, asking: Asking) -> None:
    counts, firsts = Counter[str](), dict[str, str]()
    for number, row in enumerate(file.read(), 1):
        if NOTE in row:
            counts[fate := "have no prediction" if row[PREDICTION] is None else "are cut"] += 1
            firsts.setdefault(fate, f"row {number:,}: {row[NOTE]}")
    file.publish(asking.predictor.columns)
    for fate, count in counts.items():
        warn(f"{count:,} of {file.rows:,} rows {fate}, as their {NOTE} says. The first is {firsts[fate]}")


@contextmanager
def _progress(start: int, total: int) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, and plain lines anywhere else."""
    began, printed = time.monotonic(), -math.inf

    def show(done: int) -> None:
        nonlocal printed
        bar.update(task, completed=done)
        now = time.monotonic()
        if not console.is_terminal and (now - printed > _SECONDS_BETWEEN_LINES or done == total):
            printed, rate = now, (done - start) / (now - began)
            left = timedelta(seconds=round((total - done) / rate))
            notice(f"row {done:,}/{total:,}  {rate:,.1f} rows/s  {left} left")

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Predicting", total=total, completed=start)
        yield show
