"""Opening the model and the rows that `tunery predict` names, with `tunery eval`'s rules for both."""

from typing import Any

from tunery.core.console import warn
from tunery.core.errors import ModelError, SettingError
from tunery.data.readers import Opened, open_source
from tunery.models.loading.pretrained import load_config
from tunery.models.networks.classifier import has_head
from tunery.models.networks.encoder import is_encoder
from tunery.run.job import Job
from tunery.run.predicting import holds_answers
from tunery.run.resolving import find_model
from tunery.run.targets import (
    Target,
    for_new_rows,
    model_job,
    model_recipe,
    new_sources,
    reopen_run,
    take_data,
    targets_of,
)
from tunery.settings.data import Source
from tunery.settings.methods import MethodName
from tunery.settings.recipe import Recipe
from tunery.settings.scopes import Needs, keys
from tunery.storage.folder import Run


class _EveryRow(Source):
    keeps_blank_rows = True


def open_for_prediction(
    run_or_model: object, checkpoint: str | int, settings: dict[str, Any]
) -> tuple[Job, Target, Opened]:
    data, _ = take_data(settings)
    if data is None:
        raise SettingError("Give the rows to predict with --data.")
    if checkpoint == "all":
        raise SettingError("--checkpoint: one file holds one model's predictions. Give best, last or a step.")
    unread = {*keys(Recipe, Needs.TRAINING), "eval", "rewards"} - {"devices"}
    if idle := [key for key in settings if key in unread]:
        warn(f"{', '.join(idle)} {'do' if idle[1:] else 'does'} nothing, as rows are only predicted here.")
    settings |= {"eval": {"metrics": []}, "rewards": []}  # a run's may need files that are gone
    if isinstance(run := run_or_model, Run):
        job, _, recipe = reopen_run(run, settings)
        job = for_new_rows(job, recipe, settings).with_settings(seed=recipe.seed)
        return job, targets_of(run, job, checkpoint)[0], _opened(new_sources(data, recipe))
    recipe, target = model_recipe(run_or_model, data, settings)
    opened = _opened(recipe.sources)
    recipe = recipe.changed(method=recipe.method or _method(recipe, target, opened))
    job = model_job(recipe)
    opened.source = opened.source.with_defaults(job.recipe)  # with what an earlier run hands down
    return job, target, opened


def _opened(sources: list[Source]) -> Opened:
    if len(sources) > 1:
        raise SettingError("--data: one file holds one source's rows. For several files, give a glob.")
    return open_source(_EveryRow(**dict(sources[0])), evaluation=True)


def _method(recipe: Recipe, target: Target, opened: Opened) -> MethodName:
    """The model says what can be predicted, whatever labels or preferences the rows hold."""
    live = not isinstance(recipe.model, str)
    trust = recipe.trust_remote_code
    config = recipe.model.config if live else load_config(find_model(recipe.model, recipe.revision, trust))
    if has_head(config):
        return "reward" if config.num_labels == 1 and holds_answers(opened) else "classify"
    if is_encoder(config):
        raise ModelError(f"{target.name} neither writes answers nor classifies. Train it with labels first.")
    return "sft"
