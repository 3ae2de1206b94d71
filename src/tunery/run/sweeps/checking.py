"""All that can be refused without weights, for every run of a sweep. It also fills the data's cache."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from operator import attrgetter

from tunery.core.console import notice, silenced, warn
from tunery.core.errors import DataError, SettingError, TuneryError
from tunery.data.store.feed import Subset
from tunery.devices.distributed.launch import carried
from tunery.evaluation.best import Best
from tunery.evaluation.evaluator import Evaluator
from tunery.models.weights.freezing import freeze
from tunery.report.ranking import most_telling
from tunery.run.folder import overwrite
from tunery.run.folder.lock import has_begun
from tunery.run.holdout import store_of
from tunery.run.job import Job, prepare_job
from tunery.run.launch import check_launch
from tunery.run.resolving import resolve, with_stored_quantization
from tunery.run.resume.overrides import restart
from tunery.settings.grid import Combination, describe
from tunery.settings.hardware import Hardware
from tunery.settings.loading import as_plain, make_recipe
from tunery.settings.recipe import Destination, Tracking, recipe_keys
from tunery.settings.rl import EARLIER_DEFAULTS
from tunery.settings.scopes import Needs, Scope
from tunery.storage.folder import Run, record_of

_HOLDOUT = 0.05
_FREE = {*Hardware.model_fields, *Tracking.model_fields, *Destination.model_fields}
_FREE |= {"save", "callbacks", "trust_remote_code", "eval", "steps", "epochs"}
"""Keys that a sweep's next command may change in the runs that have begun."""


@dataclass(frozen=True)
class Entrant(Combination):
    steps: int
    metric: str
    """As SET/NAME."""
    sign: int
    """1 if the metric should rise, and -1 if it should fall."""
    rows: str
    """A hash of which rows that set has."""
    tokens: int


def check(grid: Sequence[Combination]) -> list[Entrant]:
    first, entrants = grid[0].recipe, []
    if not first.eval.data and first.eval.holdout is None:
        notice(
            f"Ranking on {_HOLDOUT:.0%} of the data, held out. --eval.holdout or --eval.data changes that."
        )
    for place, one in enumerate(grid):
        try:
            with silenced() if place else nullcontext():
                entrants.append(_checked(_with_holdout(one)))
        except TuneryError as error:
            raise type(error)(f"With {describe(one.values)}: {error}") from error
    for other in entrants[1:]:
        _refuse_unless_comparable(entrants[0], other)
    shaping = [key for key in grid[0].values if key in ("method", *recipe_keys(Needs.METHOD))]
    shaping = [key for key in shaping if "dropout" not in key]
    if entrants[0].metric.endswith(("loss", "perplexity")) and (
        shaping or len({e.tokens for e in entrants}) > 1
    ):
        warn(
            f"{entrants[0].metric} may not compare these runs, as {(shaping or ['their tokens'])[0]} can "
            "change what it measures. Rank by another metric with --eval.best."
        )
    return entrants


def _with_holdout(one: Combination) -> Combination:
    """The rows that rank the runs must not depend on a seed that is varied."""
    settings = one.recipe.eval
    if not settings.data and settings.holdout is None:
        settings = settings.changed(holdout=_HOLDOUT)
    if "seed" in one.values and settings.holdout and settings.holdout_seed is None:
        settings = settings.changed(holdout_seed=0)
    return replace(one, recipe=one.recipe.changed(eval=settings))


def _checked(one: Combination) -> Entrant:
    recipe = one.recipe
    for source in (*recipe.data, *recipe.eval.data.values()):
        if isinstance(source.path, Iterator):
            raise DataError("Every run reads the rows, and a generator has them only once. Give a list.")
    check_launch(recipe)
    for key, value in recipe:
        if key != "model":
            carried(value, key)
    job = prepare_job(with_stored_quantization(resolve(recipe)))
    if has_begun(one.folder):
        _check_earlier(one, job)
    _try_on_outline(job)
    evaluator = Evaluator(job, job.sets["eval"])
    if not evaluator.names:
        raise SettingError("A sweep needs labelled rows to rank on. Give --eval.data or --eval.holdout.")
    settings = evaluator.settings
    metric = settings.best or str(most_telling(evaluator.names))
    examples = next(found for name, found in job.sets["eval"].items() if metric.startswith(f"{name}/"))
    store = store_of(examples)
    rows = hashlib.sha256(
        repr((store.account.digest, [note["line"] for note in store.account.dropped])).encode()
    )
    rows.update(examples.indices.tobytes() if isinstance(examples, Subset) else b"")
    sign, tokens = Best(settings.changed(best=metric)).sign, store.account.trained_tokens
    return Entrant(
        **vars(one), steps=job.steps, metric=metric, sign=sign, rows=rows.hexdigest(), tokens=tokens
    )


def _check_earlier(one: Combination, job: Job) -> None:
    """A run that an earlier command began has to be one that this command would."""
    run, recipe = Run(one.folder), one.recipe
    if recipe.overwrite:
        overwrite.place_aside(run, recipe)
        return
    restart(run, recipe)  # it refuses what no resume can change
    # A key that this command leaves out keeps its value in that run, and has its default in a new one.
    compared = [key for key in recipe_keys(Scope.ADJUSTABLE) if key.partition(".")[0] not in _FREE]
    compared += ["eval.metrics"] * (not recipe.eval.best)  # under `eval.best`, a run is scored again
    compared += ["steps", "epochs"] * (not (recipe.steps or recipe.epochs))
    # A restart keeps these too where they are left open, and their defaults differ between releases.
    compared += [
        key for key in ("rollout.size", *EARLIER_DEFAULTS) if key.partition(".")[0] in job.method.reads
    ]
    saved = make_recipe(run.recipe)
    changed = [k for k in compared if as_plain(attrgetter(k)(saved)) != as_plain(attrgetter(k)(job.recipe))]
    changed += ["steps"] * (max(run.checkpoints, default=0) > job.steps)
    for kind, key in (("train", "data"), ("eval", "eval.data")):
        digests = {name: store.account.digest for name, store in job.stores[kind].items()}
        changed += [key] * (record_of(run)["data"][kind] != digests)
    if changed:
        value = attrgetter(changed[0])(saved)
        then = f" ({value})" if isinstance(value, str | int | float) else ""
        raise SettingError(
            f"{run.path} was trained with other {changed[0]}{then}, so it would not compare with the rest. "
            "Give the same as then, another --out, or --overwrite."
        )


def _try_on_outline(job: Job) -> None:
    """Names of layers, which a run would only check once it has loaded the weights."""
    model, settings = job.outline, job.recipe.lora
    if settings and settings.targets and job.base and not job.base.continued:
        from tunery.models.loading.lora import add_lora  # peft takes a second to import

        model = add_lora(model, settings.changed(dora=False), job.network.lora_task, job.base, [])
    if settings is None:
        freeze(model, job.recipe, job.sight)


def _refuse_unless_comparable(one: Entrant, other: Entrant) -> None:
    both = f"The runs with {describe(one.values)} and with {describe(other.values)}"
    if (one.metric, one.sign) != (other.metric, other.sign):
        raise SettingError(
            f"{both} would be ranked by {one.metric} and by {other.metric}. Name one with --eval.best."
        )
    if one.rows != other.rows:
        raise SettingError(
            f"{both} would be scored on different rows. Give one set with --eval.data, of rows that all keep."
        )
