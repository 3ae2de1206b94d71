"""A run that starts from another: the runs behind it, and how they put prompts to the model.

The new run keeps all of this in its own run.json, so the earlier folders may move or go.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

from tunery.core.console import notice, warn
from tunery.core.errors import TuneryError
from tunery.core.types import Lineage, Stage
from tunery.methods.method import Resolved, Stores, find_method
from tunery.settings.recipe import FIELDS, Training, recipe_keys
from tunery.settings.scopes import Needs, Scope
from tunery.storage.folder import Run, is_run, read_json, record_of


def trace(model: object, seen: tuple[Path, ...] = ()) -> Lineage | None:
    """None unless `model` is a run's folder, its model/ or one of its checkpoints."""
    if not isinstance(model, str) or not (path := Path(model).expanduser().resolve()).is_dir():
        return None
    checkpoint = path.parent.name == "checkpoints"
    folder = path.parent.parent if checkpoint else path.parent if path.name == "model" else path
    folder = path if is_run(path) else folder
    if not is_run(folder) or folder in seen:
        return None
    run = Run(folder)
    try:
        recipe, record = run.recipe, record_of(run)
        stage = _stage(run, recipe, path.name if checkpoint and folder != path else "best")
    except (TuneryError, OSError, ValueError, KeyError) as error:
        warn(f"Cannot tell how the run in {folder} formatted its prompts, so nothing is inherited: {error}")
        return None
    # A run from before lineages were kept may still have its own earlier run at hand.
    before = record["lineage"] if "lineage" in record else trace(recipe["model"], (*seen, folder))
    if recipe["from_scratch"] or not before:
        on_hub = bool(recipe["revision"])  # only the hub has revisions
        origin = recipe["model"] if on_hub else Path(recipe["model"]).name
        before = Lineage(origin=origin, on_hub=on_hub, from_scratch=recipe["from_scratch"], stages=[])
    return {**before, "stages": [*before["stages"], stage]}


def _stage(run: Run, recipe: dict[str, Any], checkpoint: str) -> Stage:
    accounts = read_json(run.path / "data.json")["train"]
    framing = {}
    for key in _framing_keys(recipe["method"]):
        values = [source.get(key, recipe.get(key, _default(key))) for source in recipe["data"]]
        framing[key] = [value for place, value in enumerate(values) if value not in values[:place]]
    bare = all(account["bare_prompts"] for account in accounts.values())
    if "bare_prompts" in framing and not bare:  # it was asked for, but these rows could not take it
        framing["bare_prompts"] = [False]
    step = None
    with suppress(TuneryError, OSError, ValueError):  # the checkpoints may have been cleared away
        step = int(run.checkpoint(checkpoint).name.removeprefix("step-"))
    return Stage(
        method=recipe["method"],
        steps=step,
        lora=bool(recipe["lora"]),
        data=list(accounts),
        framing=framing,
        bare=bare if "system" in framing else None,
    )


def _framing_keys(method: str) -> list[str]:
    some, reads = recipe_keys(Needs.METHOD), find_method(method).reads
    return [key for key in recipe_keys(Scope.FRAMING) if key in reads or key not in some]


def _default(key: str) -> Any:
    return FIELDS[key].default


def inherited(recipe: Training, lineage: Lineage | None) -> dict[str, Any]:
    """The values of keys that the recipe leaves unset, each from the last stage that read it."""
    if not lineage or recipe.from_scratch:
        return {}
    framing = {key: values for stage in lineage["stages"] for key, values in stage["framing"].items()}
    taken = {}
    for key in _framing_keys(str(recipe.method)):
        values = framing.get(key, [_default(key)])
        own = all(getattr(source, key, None) is not None for source in recipe.data)
        if key in recipe.model_fields_set or own or values == [_default(key)]:
            continue
        if len(values) == 1:
            taken[key] = values[0]
        else:
            warn(f"The earlier run's sources differ in `{key}`, so it is not inherited. Give --{key}.")
    if taken:
        shown = ", ".join(f"{key}: {value!r:.80}" for key, value in taken.items())
        off = ', or --system "" for none' * ("system" in taken)
        notice(f"Formatting prompts as the earlier run did ({shown}). To change that, give your own{off}.")
    return taken


def warn_of_other_framing(job: Resolved, train: Stores) -> None:
    """Whether prompts are bare also depends on the method and the rows, so it cannot always be inherited."""
    known = (
        [stage["bare"] for stage in job.lineage["stages"] if stage["bare"] is not None] if job.lineage else []
    )
    if not known or job.recipe.from_scratch or "system" not in job.method.reads:
        return
    chosen = job.asked and "bare_prompts" in job.asked.model_fields_set and "bare_prompts" in job.method.reads
    bare = all(store.account.bare_prompts for store in train.values())
    if bare != known[-1] and not chosen:
        before, now = ("as bare text", "in a chat template")[:: -1 if bare else 1]
        warn(
            f"The earlier run put its prompts {before}, and this one puts them {now}. "
            "The model has to learn the new form. `tunery inspect` shows it."
        )
