"""`tunery predict`: a model's answer, label or score for every row of a file."""

import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from rich.progress import MofNCompleteColumn, Progress

from tunery.core.console import console, notice, warn
from tunery.core.errors import DataError, SettingError
from tunery.core.paths import output_path
from tunery.data.schema.predicted import NOTE, PREDICTION
from tunery.data.store.fates import Fate, fates
from tunery.data.store.store import Store
from tunery.devices.accelerators import open_device
from tunery.devices.distributed.launch import on_every_process
from tunery.devices.team import Team
from tunery.evaluation.evaluator import chunk_size
from tunery.evaluation.predictors import Added, Predictor, choose_predictor
from tunery.loop.executor import Executor
from tunery.run.assembly import assemble_for_scoring
from tunery.run.inference.predict_inputs import find
from tunery.run.inference.predict_output import PartialFile
from tunery.run.inference.targets import find_run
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

    Other keywords are recipe keys. After a kill, the same call resumes.

    tunery.predict("runs/maths", "questions.jsonl", "answers.jsonl", max_new_tokens=300)
    """
    path = output_path(to, "--to")
    if path.suffix.lower() not in (".jsonl", ".csv"):
        raise SettingError(f"--to: {os.fspath(to)} is neither a .jsonl nor a .csv file. Give one of those.")
    if not 0 <= temperature < math.inf:
        raise SettingError("--temperature takes 0, for greedy decoding, or a positive number.")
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
        settings = dict(command.settings)
        named = team.in_turn(lambda: find(run or command.model, checkpoint, settings))
        file = team.lead(lambda: PartialFile(command.to, named.rows.files))
        stamps = _stamps(named.rows.files)
        # Some templates print the date, and midnight may have passed since the first rows.
        date = settings.get("date") or team.lead(file.began_with).get("date")
        job = team.in_turn(lambda: named.prepared("columns" in settings, date))
        (store,) = job.stores["eval"].values()
        if len(set(team.gather(store.digest))) > 1:
            raise DataError("The processes have different rows. Give every machine the same files.")
        predictor = choose_predictor(job, command.temperature, command.top_k)
        own = {"temperature": command.temperature, "top_k": command.top_k}
        team.lead(lambda: stack.enter_context(file.opened(named.identity(job) | own)))
        if done := team.lead(lambda: file.rows):
            notice(f"Resuming after the {done:,} rows that {file.path} holds.")

        device = open_device(job.recipe.device, job.recipe.precision, team)
        executor = assemble_for_scoring(job, device, named.target.folder).executor
        where = f"{team.size} × {device}" if team.size > 1 else device
        notice(f"Predicting {store.account.rows - done:,} rows with {named.target.label} on {where}.")
        rows = islice(fates(named.rows, store.account), done, None)
        size = chunk_size(team.size, executor.plan.micro_batch_tokens)
        with _progress(done, store.account.rows) as show:
            while chunk := list(islice(rows, size)):
                if any(team.gather(_stamps(named.rows.files) != stamps)):
                    raise DataError(
                        f"{named.rows.name} was written to while it was predicted, so rows could get others' "
                        f"answers. Give the command again once it is left alone."
                    )
                team.lead(partial(file.add, _predicted(predictor, executor, store, chunk)))
                show(done := done + len(chunk))

        team.lead(lambda: _finish(file, predictor))


def _stamps(files: Sequence[Path]) -> list[tuple[int, int]]:
    """The rows are read once for their tokens, and again for their columns."""
    return [(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, filter(Path.exists, files))]


def _predicted(predictor: Predictor, executor: Executor, store: Store, rows: Sequence[Fate]) -> list[Added]:
    examples = {row.example: store[row.example] for row in rows if row.example is not None}
    found = iter(predictor.predict(executor, examples) if examples else ())
    return [
        _kept(row.fields, predictor.columns)
        | ({PREDICTION: None} if row.example is None else next(found))
        | ({NOTE: row.reason} if row.reason else {})
        for row in rows
    ]


def _kept(fields: Mapping[str, Any], taken: Sequence[str]) -> dict[str, Any]:
    """The input's columns. One that has the name of a new one, such as an earlier prediction, makes way."""
    kept = {}
    for name, value in fields.items():
        free = str(name)
        while free.partition(".")[0] in taken or (free != str(name) and free in fields):
            free = f"input_{free}"
        kept[free] = value
    return kept


def _finish(file: PartialFile, predictor: Predictor) -> None:
    counts, firsts = Counter[str](), dict[str, str]()
    for number, row in enumerate(file.read(), 1):
        if NOTE in row:
            counts[fate := "have no prediction" if row[PREDICTION] is None else "are truncated"] += 1
            firsts.setdefault(fate, f"row {number:,}: {row[NOTE]}")
    file.publish(predictor.columns)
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
