"""What `tunery predict` was pointed at: a model, and a job that holds the rows."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunery.core.errors import ModelError, SettingError
from tunery.data.readers import Opened, open_source
from tunery.data.store.fates import Distinct
from tunery.models.loading.digests import model_digest
from tunery.models.loading.locating import ModelRef
from tunery.models.loading.pretrained import load_config
from tunery.models.networks.classifier import ClassifierNetwork, has_head
from tunery.models.networks.encoder import is_encoder
from tunery.run.inference.encoders import holds_answers, with_rows
from tunery.run.inference.targets import (
    Target,
    for_new_rows,
    model_job,
    model_recipe,
    new_sources,
    reopen_run,
    take_data,
    targets_of,
)
from tunery.run.job import Job
from tunery.run.pretrained.base import find_model
from tunery.run.pretrained.live import weights_digest
from tunery.run.unused import warn_of_unused
from tunery.settings.base import Section
from tunery.settings.data import Source
from tunery.settings.hardware import Hardware
from tunery.settings.loading import as_plain
from tunery.settings.methods import MethodName
from tunery.settings.model import ModelSource
from tunery.settings.recipe import recipe_keys
from tunery.settings.scopes import Needs
from tunery.storage.folder import Run


class _EveryRow(Source):
    keeps_blank_rows = True


@dataclass(frozen=True)
class Named:
    """The model and the rows, of which nothing is loaded or prepared."""

    job: Job
    target: Target
    rows: Distinct
    asked: Section
    before: Section | None = None
    """A run's own recipe."""

    def prepared(self, own_columns: bool, date: str | None) -> Job:
        job = with_rows(self.job.with_settings(date=date) if date else self.job, self.rows, own_columns)
        sources = [(self.rows.whole, store) for store in job.stores["eval"].values()]
        warn_of_unused(job, self.asked.changed(devices=1), sources, None, self.before)
        return job

    def identity(self, job: Job) -> dict[str, Any]:
        """All that decides the predictions, under the names by which the user hears of a change."""
        idle = {*Hardware.model_fields, *recipe_keys(Needs.TRAINING), "data", "model", "tokenizer", "eval"}
        found = {key: value for key, value in as_plain(job.recipe).items() if key not in idle - {"precision"}}
        (store,) = job.stores["eval"].values()
        found["the model"] = self._weights()
        found["the data"] = store.account.digest
        found["the rows' tokens"] = store.path.parent.name  # the cache's key
        return json.loads(json.dumps(found))

    def _weights(self) -> list[str]:
        ref: ModelRef | None = self.job.base
        if ref is None:
            return [weights_digest(self.job.recipe.model)]
        if self.target.folder:  # an adapter's base is pinned by its run
            return [model_digest(self.target.folder)]
        found = []
        while ref:
            found.append(ref.revision or model_digest(Path(ref.name)))
            ref = ref.base
        return found


def find(run_or_model: object, checkpoint: str | int, settings: dict[str, Any]) -> Named:
    data, _ = take_data(settings)
    if data is None:
        raise SettingError("Give the rows to predict with --data.")
    if "eval" in settings or "metrics" in settings:
        raise SettingError("Rows are only predicted here. To score them, use `tunery eval`.")
    if checkpoint == "all":
        raise SettingError("--checkpoint: one file holds one model's predictions. Give best, last or a step.")
    if isinstance(run := run_or_model, Run):
        # Its metrics, rewards and teacher may need packages or files that are gone.
        job, before, recipe = reopen_run(run, settings | {"eval.metrics": []}, rewards=[], teacher=None)
        job = for_new_rows(job, recipe, settings).with_settings(seed=recipe.seed)
        target, opened = targets_of(run, job, checkpoint)[0], _opened(new_sources(data, recipe))
        if is_encoder(job.config) and not issubclass(job.network, ClassifierNetwork):
            raise _masked(target)
        return Named(job, target, Distinct(opened), recipe.changed(eval=before.eval), before)
    recipe, target = model_recipe(run_or_model, data, settings)
    opened = _opened(recipe.sources)
    job = model_job(recipe.changed(method=recipe.method or _method(recipe, target, opened)))
    opened.source = opened.source.with_defaults(job.recipe)  # with what an earlier run hands down
    return Named(job, target, Distinct(opened), recipe)


def _opened(sources: list[Source]) -> Opened:
    if len(sources) > 1:
        raise SettingError("--data: one file holds one source's rows. For several files, give a glob.")
    return open_source(_EveryRow(**dict(sources[0])), evaluation=True)


def _method(recipe: ModelSource, target: Target, opened: Opened) -> MethodName:
    """The model says what can be predicted, whatever labels or preferences the rows hold."""
    live, trust = not isinstance(recipe.model, str), recipe.trust_remote_code
    config = recipe.model.config if live else load_config(find_model(recipe.model, recipe.revision, trust))
    if has_head(config):
        return "reward" if config.num_labels == 1 and holds_answers(opened) else "classify"
    if is_encoder(config):
        raise _masked(target)
    return "sft"


def _masked(target: Target) -> ModelError:
    return ModelError(f"{target.name} neither generates text nor classifies. Train it with labels first.")
