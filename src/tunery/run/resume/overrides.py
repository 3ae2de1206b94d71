"""The recipe with which a run resumes: which settings a command may override."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

from tunery.core.console import notice
from tunery.core.errors import SettingError
from tunery.devices.accelerators import DEVICE_TYPES
from tunery.devices.distributed.rendezvous import given_place
from tunery.run.pretrained.base import moved_base
from tunery.run.resolving import anchored
from tunery.settings.base import Section
from tunery.settings.evaluating import Eval
from tunery.settings.hardware import Hardware
from tunery.settings.loading import LIVE, as_plain, make_recipe, merge
from tunery.settings.model import ModelSource
from tunery.settings.recipe import Destination, Recipe, recipe_keys
from tunery.settings.rl import EARLIER_DEFAULTS
from tunery.settings.scopes import Scope
from tunery.storage.folder import ASKED, Run, read_recorded, record_of


@dataclass(frozen=True)
class Change:
    recipe: Recipe
    differing: list[str]
    """The keys whose values are not the run's, the hardware aside."""
    given_sets: list[str]
    """The evaluation sets that the command names."""


def change(run: Run, changes: Mapping[str, Any]) -> Change:
    saved = run.recipe
    if "model" in changes:
        saved["model"] = moved_base(run, changes["model"])
        changes = {**changes, "model": saved["model"]}
    if live := [name for name in saved["callbacks"] if name.startswith(LIVE)]:
        saved["callbacks"] = [name for name in saved["callbacks"] if name not in live]
        if "callbacks" not in changes:
            notice(f"Resuming without {', '.join(live)}: pass callbacks to tunery.resume to keep them.")
    # The hardware is that of the command that resumes. A ceiling for many may be too low for few.
    saved |= {"devices": 1, "shard": None}
    processes = place.size if (place := given_place()) else make_recipe(merge(saved, changes)).devices
    if processes < record_of(run)["processes"]:
        saved["memory"] = None
    if saved["device"] != "auto" and not DEVICE_TYPES[saved["device"]].present():
        if "device" not in changes:
            notice(f"There is no {saved['device']} device here, so the device is chosen again.")
        saved |= {"device": "auto", "precision": "auto", "memory": None, "compile": None}
    recipe = make_recipe(merge(saved, changes))
    given = merge({}, changes).get("eval", {}).get("data")
    if given is not None:
        recipe = recipe.changed(eval=recipe.eval.changed(data=anchored(recipe.eval.data, "data")))
    for key in _differences(as_plain(make_recipe(saved)), as_plain(recipe)):
        if not _is_adjustable(key):
            raise _fixed(run, key)
    differing = _differences(as_plain(make_recipe(run.recipe)), as_plain(recipe))
    ignored = set(Hardware.model_fields)
    if (saved["eval"]["best"] or "").partition("/")[2] == recipe.eval.best:  # the run spells it in full
        ignored.add("eval.best")
    differing = [key for key in differing if key not in ignored]
    return Change(recipe, differing, list(Eval.model_validate({"data": given}).data))


def restart(run: Run, recipe: Recipe) -> Change:
    """For a whole recipe that may be the one with which `run` began."""
    saved, recorded = as_plain(make_recipe(run.recipe)), (run.path / ASKED).exists()
    first = as_plain(make_recipe(read_recorded(run.path / ASKED))) if recorded else saved
    changes, whole = {}, anchored(recipe)
    for key, value, before, given in _compared(recipe, first):
        was_open = not recorded or key == "date" or (key, before) in EARLIER_DEFAULTS.items()
        stays = not given and (_is_adjustable(key) or was_open)
        if stays or key in Destination.model_fields:
            continue
        found = reduce(getattr, key.split("."), whole)
        live = value == before and LIVE in str(value) and key not in ModelSource.model_fields
        if _is_adjustable(key) or live:  # the run has its own copy of a model, and none of a function
            changes[key] = found
        elif key == "model" and value != before:
            changes[key] = value
        elif value != before and as_plain(found) != reduce(dict.get, key.split("."), saved):
            raise _fixed(run, key)
    return change(run, changes)


def _compared(new: Section, old: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any, Any, bool]]:
    """Each key, its new and its old value as plain data, and whether the new one was given."""
    for name, value in new:
        if isinstance(value, Section) and old[name] is not None:
            yield from _compared(value, old[name], f"{prefix}{name}.")
        else:
            yield prefix + name, as_plain(value), old[name], name in new.model_fields_set


def is_finished(run: Run, asked: Change) -> bool:
    """Whether going on would only write the same model again."""
    return not asked.differing and bool(record_of(run).get("ended")) and (run.path / "model").is_dir()


def _is_adjustable(key: str) -> bool:
    return any(f"{key}.".startswith(f"{name}.") for name in recipe_keys(Scope.ADJUSTABLE))


def _fixed(run: Run, key: str) -> SettingError:
    return SettingError(
        f"{key} cannot change in a resume, as it decided what the run has learned. "
        f"For another value, start a new run with --model {run.path}."
    )


def _differences(old: object, new: object, key: str = "") -> list[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        pairs = [(name, old.get(name), new.get(name)) for name in old | new]
        return [found for name, a, b in pairs for found in _differences(a, b, f"{key}.{name}".lstrip("."))]
    return [] if old == new else [key]
