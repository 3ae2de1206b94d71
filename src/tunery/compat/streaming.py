"""Their streaming, as limits: a source with a `limit` is streamed, and only that far.

Examples are prepared before step 1, so the rows that the steps need are found by reading ever more of them.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunery.compat.command import Given
from tunery.core.errors import SettingError
from tunery.settings.recipe import Recipe

if TYPE_CHECKING:  # it would bring in torch
    from tunery.run.job import Job

_EVAL_ROWS = 1000
_FIRST_ROWS = 256
_GROWTH = 16  # an estimate from few rows is not trusted further
_SPARE = 1.05  # so that an estimate seldom falls just short, which would mean reading the stream again


def is_on(command: Given) -> bool:
    return command.on("streaming") or command.on("dataset_streaming")


def follows_steps(command: Given, draft: Recipe) -> bool:
    """Whether the steps decide how much is read. Recipe keys among the flags win."""
    return is_on(command) and bool(draft.steps) and not command.ours.keys() & {"data", "data.limit"}


def first_limits(command: Given, keys: dict[str, Any], draft: Recipe) -> dict[str, Any]:
    """Limits under which the data can be looked at, or a refusal if nothing says how much to read."""
    limits: dict[str, Any] = {}
    if follows_steps(command, draft):
        limits["data.limit"] = min(_FIRST_ROWS, draft.sources[0].limit or _FIRST_ROWS)
    elif not all(source.limit or _is_file(source.path) for source in draft.sources):
        raise SettingError(
            "A streamed data set may have no end, and nothing says how much of it to read. Give "
            f"{'--data.limit' if 'data' in command.ours else '--max_steps or --max_train_samples'}, "
            "or leave out the streaming flag to download all of it."
        )
    if sets := keys.get("eval.data"):
        limits["eval.data"] = {
            name: source if _is_file(source["path"]) else {"limit": _EVAL_ROWS} | source
            for name, source in sets.items()
        }
    return limits


def note_evaluation(command: Given, sets: dict[str, Any]) -> None:
    if not command["max_eval_samples"] and any("limit" in source for source in sets.values()):
        command.notices.append(
            f"Evaluating on the stream's first {_EVAL_ROWS:,} rows. For more, give --max_eval_samples."
        )


def enough_rows(command: Given, draft: Recipe, prepare: Callable[[Recipe], "Job"]) -> int:
    """The limit at which no step repeats an example, unless the data ends first."""
    held_out, (source,) = draft.eval.holdout or 0, draft.data
    needed = math.ceil((draft.steps or 0) * draft.batch_size / (1 - held_out)) + bool(held_out)
    limit, most = source.limit or 0, command.number("max_train_samples") or math.inf
    draft, first = draft.changed(eval=type(draft.eval)(holdout=0)), True
    while True:
        (store,) = prepare(draft.changed(data=[source.changed(limit=limit)])).stores["train"].values()
        rows, examples = store.account.rows, len(store)
        guess = needed if examples == rows else math.ceil(_SPARE * rows * needed / examples)
        if examples < needed and rows == limit < most:
            limit = int(min(guess, _GROWTH * rows, most))
        elif first and (fewer := guess + len(store.account.dropped)) < rows:
            limit = fewer
        else:
            break
        first = False
    repeats = " The data ends there, so the steps repeat some." * (examples < needed)
    command.notices.append(f"Streaming the first {rows:,} rows, which make {examples:,} examples.{repeats}")
    return limit


def _is_file(path: object) -> bool:
    return Path(str(path)).expanduser().is_file()
