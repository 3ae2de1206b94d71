"""`tunery sweep`: a run for every combination of some settings, ranked."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tunery.commands.train import start
from tunery.compat.reading import read_settings
from tunery.core.console import notice
from tunery.core.errors import SettingError, StorageError, TrainingError
from tunery.devices.accelerators import find_device_type
from tunery.devices.distributed.apart import side_by_side
from tunery.devices.distributed.rendezvous import given_place
from tunery.devices.team import Team
from tunery.report.page import is_report, write_report
from tunery.run.folder.lock import claimed
from tunery.run.sweeps.checking import Entrant, check
from tunery.run.sweeps.ranking import better_half, has_finished, ranked, scores, steps_done
from tunery.settings.grid import combinations
from tunery.settings.hardware import Hardware
from tunery.storage.folder import as_json, is_run, read_json
from tunery.storage.staging import write_text

_HALVINGS = (0.25, 0.5)
"""The shares of a run after which the worse half is stopped."""


def sweep(
    recipe: str | os.PathLike[str] | None = None,
    /,
    *,
    vary: Mapping[str, Iterable[Any]],
    stop_early: bool = False,
    **settings: Any,
) -> list[dict[str, Any]]:
    """Train every combination of the values in `vary`, each in a run folder inside `out`.

    Returns `{"name", "run", "settings", "status", "metric", "score", "step", "error"}` for each, the best
    first. The same call resumes after a kill, and retries failed runs. Other keywords are recipe keys.

    best = tunery.sweep("recipe.yaml", vary={"lr": [1e-4, 3e-4]}, out="sweeps/lr")[0]["run"]
    """
    grid = combinations(read_settings(recipe, settings), vary)
    folder, devices = grid[0].folder.parent, _devices(grid[0].recipe)
    _refuse_unless_own(folder)
    entrants = check(grid)
    notice(
        f"Sweeping {len(entrants)} runs, {min(devices, len(entrants))} at a time, by {entrants[0].metric}."
    )
    with claimed(folder):
        reached, errors = dict[str, float](), dict[str, str]()
        left = entrants
        while left and not _race(left, _HALVINGS * stop_early, devices, reached, errors):
            left = [_begun(one) for one in left if one.name not in errors]  # the leaders have all failed
        rows = ranked(list(map(_begun, entrants)), reached, errors)
        write_text(folder / "sweep.json", as_json(rows, indent=1))
        if rows[0]["error"]:
            raise TrainingError(f"Every run failed. {rows[0]['name']}: {rows[0]['error']}")
        runs = [Path(row["run"]) for row in rows if not row["error"]]
        write_report(runs, folder / "report.html", ranked_by=entrants[0].metric)
    return rows


def _refuse_unless_own(folder: Path) -> None:
    files = {folder / "report.html": is_report, folder / "sweep.json": _is_table}
    others = [path.name for path, is_ours in files.items() if path.exists() and not is_ours(path)]
    if others := ["a run"] * is_run(folder) + others:
        raise StorageError(
            f"{folder} holds {others[0]}, and a sweep needs a folder of its own. Give another --out."
        )


def _is_table(path: Path) -> bool:
    with suppress(OSError, ValueError, LookupError, TypeError):
        return {"run", "settings", "status", "metric"} <= set(read_json(path)[0])
    return False


def _devices(settings: Hardware) -> int:
    """How many runs train at once. A model that is sharded takes all the devices for each run."""
    if given_place():
        raise SettingError("A sweep starts its own processes. Run it once, without torchrun or srun.")
    kind = find_device_type(settings.device)
    if settings.devices > kind.count():
        raise SettingError(
            f"devices: {settings.devices} were asked for, and {kind.count()} {kind.kind} devices are visible."
        )
    if settings.shard:
        return 1
    return settings.devices if "devices" in settings.model_fields_set or kind.kind == "cpu" else kind.count()


def _race(
    going: list[Entrant],
    halvings: Sequence[float],
    devices: int,
    reached: dict[str, float],
    errors: dict[str, str],
) -> bool:
    """Whether any run finished. All wait at each halving, so the number of devices decides nothing."""
    for share in (*halvings, 1):
        if share < 1 and len(going) < 2:
            continue
        steps = {one.name: math.ceil(share * one.steps) for one in going}
        errors |= _train_until(going, steps, devices)
        going = [_begun(one) for one in going if one.name not in errors]
        reached |= {one.name: share for one in going}
        if share < 1 and going:
            before, going = len(going), better_half(going, steps)
            notice(f"After {share:.0%} of their steps, {len(going)} of {before} runs continue.")
    return bool(going)


def _train_until(entrants: Sequence[Entrant], steps: Mapping[str, int], devices: int) -> dict[str, str]:
    works = {}
    for one in entrants:
        pause = steps[one.name] if steps[one.name] < one.steps else None
        there = pause and (steps_done(one) > pause or pause in scores(one))
        if one.recipe.overwrite or not (there or has_finished(one)):
            works[one.name] = partial(_train, one, pause)
    return side_by_side(works, devices)


def _train(entrant: Entrant, pause: int | None, team: Team) -> None:
    if (recipe := entrant.recipe).shard:
        start(recipe, pause)
    else:
        start(recipe.changed(devices=1), pause, team)


def _begun(entrant: Entrant) -> Entrant:
    """`overwrite` holds for a run's first steps only."""
    return replace(entrant, recipe=entrant.recipe.changed(overwrite=False, resume=True))
