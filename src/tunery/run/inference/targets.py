"""What `tunery eval` or `predict` was pointed at: the models to score, and a job that holds the sets."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tunery.core.console import warn
from tunery.core.errors import SettingError
from tunery.data.chat.tokenizer import prepare_tokenizer
from tunery.data.readers import Opened, open_source
from tunery.methods.episodes.rollouts import EVALUATED, Episodes, episode_encoder, with_episodes
from tunery.methods.method import Resolved, Scores, Stores
from tunery.methods.supervised import sft
from tunery.metrics import check_metrics
from tunery.models.networks.causal import CausalNetwork
from tunery.models.networks.network import LanguageNetwork
from tunery.run.holdout import warn_of_overlap
from tunery.run.job import Job, job_of, named, prepare_eval, reopen_job, warn_of_unused_changes
from tunery.run.pretrained.base import moved_base
from tunery.run.pretrained.live import borrowed
from tunery.run.pretrained.teacher import with_pinned_teacher
from tunery.run.resolving import resolve, with_rewards, within_positions
from tunery.run.unused import warn_of_unused
from tunery.settings.data import Data, Reading, Source
from tunery.settings.evaluating import Evaluating
from tunery.settings.hardware import Hardware
from tunery.settings.loading import LIVE, make_recipe, make_settings, merge
from tunery.settings.methods import REWARDED
from tunery.settings.recipe import Recipe, recipe_keys
from tunery.settings.rl import EpisodeSettings, RewardSettings, Rollout
from tunery.settings.scopes import Scope, keys
from tunery.storage.damage import damage
from tunery.storage.folder import Run, is_run


@dataclass(frozen=True)
class Target:
    """A model to score. `step` is 0 for a run's untrained model, and None for one of no run."""

    name: str
    step: int | None
    folder: Path | None = None

    @property
    def label(self) -> str:
        return (
            Path(self.name).name if self.step is None else f"step-{self.step}" if self.step else "untrained"
        )


def find_run(target: object, checkpoint: str | int | None) -> tuple[Run | None, str | int]:
    """The run that `target` is, or is a checkpoint or the final model of, and which checkpoint that means."""
    if not isinstance(target, str | os.PathLike):
        if checkpoint is not None:
            raise SettingError("checkpoint is for a run folder, and a live model is not one.")
        return None, "best"
    path = Path(target).expanduser().resolve()
    if is_run(path):
        return Run(path), "best" if checkpoint is None else checkpoint
    if checkpoint is not None:
        raise SettingError(f"--checkpoint is for a run folder, and {os.fspath(target)} is not one.")
    if path.parent.name == "checkpoints" and is_run(path.parent.parent):
        return Run(path.parent.parent), path.name
    if path.name == "model" and is_run(path.parent) and Run(path.parent).checkpoints:
        return Run(path.parent), "best"
    return None, "best"


def run_reading(saved: Mapping[str, Any]) -> dict[str, Any]:
    """What a run's rows mean, which its first source may have said for itself."""
    first = [*saved["eval"]["data"].values(), *saved["data"]][0]
    return {key: first.get(key, saved[key]) for key in keys(Reading, Scope.MEANING)}


def reopen_run(run: Run, settings: dict[str, Any], **unchecked: object) -> tuple[Job, Recipe, Recipe]:
    """The run's job, and its recipe without and with `settings`. Only the job gets the `unchecked` ones."""
    if "model" in settings:
        settings = settings | {"model": moved_base(run, settings["model"])}
    if fixed := [key for key in recipe_keys(Scope.MODEL) if key in settings and key != "model"]:
        raise SettingError(
            f"{fixed[0]} is fixed by the run. To score another model, name it in the run's place."
        )
    if isinstance(settings.get("eval"), dict) and "holdout" in settings["eval"]:
        raise SettingError(
            "eval.holdout is fixed by the run, which trained on the other rows. Give new ones with --data."
        )
    # The run's hardware may not be this machine's.
    saved = {k: v for k, v in run.recipe.items() if k == "precision" or k not in Hardware.model_fields}
    saved |= run_reading(saved)
    # Any run may play episodes here, whether or not its method can train on them.
    own = set(EpisodeSettings.model_fields)
    if saved["method"] not in REWARDED and (settings.get("tools") or settings.get("environment")):
        own.add("rewards")
    given = {key: settings[key] for key in own & settings.keys()}
    checked = {key: value for key, value in make_settings(RewardSettings, given) if key in given}
    recipe = make_recipe(merge(saved, {key: value for key, value in settings.items() if key not in given}))
    before, recipe = make_recipe(saved), recipe.changed(**checked)
    check_metrics(recipe.eval.metrics)
    return reopen_job(run, _without_samples(recipe).changed(seed=saved["seed"], **unchecked)), before, recipe


def for_new_rows(job: Job, recipe: Recipe, settings: Mapping[str, Any]) -> Job:
    if "template" in settings:  # otherwise the saved tokenizer holds it, wherever its file has gone
        job = replace(job, tokenizer=prepare_tokenizer(job.tokenizer, recipe))
    return within_positions(job, True)


def new_sources(data: object, recipe: Recipe) -> list[Source]:
    sources = [source.with_defaults(recipe) for source in _sources(data)]
    _check_formats(sources)
    return sources


def open_run(run: Run, checkpoint: str | int, settings: dict[str, Any]) -> tuple[Job, list[Target]]:
    data, limit = take_data(settings)
    job, before, recipe = reopen_run(run, settings, **_as_student(settings))
    if recipe.has_episodes and before.method not in REWARDED:
        if settings.get("teacher"):
            raise SettingError("A teacher cannot score episodes. Leave out --teacher, or the tools.")
        if data is None:
            raise SettingError("The run's own sets were preprocessed without tools. Give --data too.")
        job = _playing(job)
    if data is not None:
        rows = [open_source(source, evaluation=True) for source in new_sources(data, recipe)]
        job = _evaluating_on(for_new_rows(job, recipe, settings), rows, recipe, before)
    elif changed := [key for key in recipe_keys(Scope.EXAMPLES) if key in settings]:
        raise SettingError(
            f"{changed[0]} cannot change the run's own sets, which are already preprocessed. Give --data too."
        )
    elif not job.sets["eval"]:
        raise SettingError(f"{run.path} was trained without a validation set. Give one with --data.")
    else:
        warn_of_unused_changes(job, recipe, before, steps=None)
        if limit:
            job = replace(job, sets={**job.sets, "eval": {k: v[:limit] for k, v in job.sets["eval"].items()}})
    # Only now, as the run's own seed chose the held-out rows.
    return job.with_settings(seed=recipe.seed), targets_of(run, job, checkpoint)


def _as_student(settings: Mapping[str, Any]) -> dict[str, object]:
    """With a teacher, a run is scored as its student, however it was trained."""
    if not settings.get("teacher"):
        return {}
    pin = settings.get("teacher_revision")
    others = {"rewards": [], "rollout": Rollout(), "loss": None}
    return {"method": "distill", "teacher_revision": pin, **others}


def _playing(job: Job) -> Job:
    """Score whole episodes as an RL run does, except that rewards are optional."""

    def objective(job: Resolved, network: LanguageNetwork) -> sft.CrossEntropy:
        if job.rewards:
            job.rewards.load(network.device)
        return sft.CrossEntropy()

    def scores(job: Resolved) -> Scores:
        metrics = job.rewards.metrics() if job.rewards else {}
        metrics |= {name: sft.METRICS[name] for name in ("loss", "perplexity")} | EVALUATED
        return replace(sft.METHOD.scores(job), metrics=metrics, play=Episodes(job).records)

    if not issubclass(job.network, CausalNetwork):
        raise SettingError("tools and environment need a causal model. Leave them out.")
    method = replace(
        sft.METHOD,
        encoder=lambda job, rows, _: episode_encoder(job, rows.source),
        objective=objective,
        scores=scores,
        reads=(*sft.READS_ANSWERS, "rollout"),
    )
    job = replace(job, recipe=with_episodes(job).recipe.changed(teacher=None), method=method)
    return with_rewards(job)


def targets_of(run: Run, job: Job, checkpoint: str | int) -> list[Target]:
    assert job.base
    if str(checkpoint) == "0":
        return [Target(job.base.name, 0)]
    steps = {folder: step for step, folder in run.checkpoints.items()}
    folders = [folder for folder in steps if checkpoint == "all" and not damage(folder)]
    for folder in steps.keys() - folders if folders else ():
        warn(f"{damage(folder)}, so it is not scored.")
    folders = folders or [run.checkpoint("last" if checkpoint == "all" else checkpoint)]
    return [Target(str(folder), steps[folder], folder) for folder in folders]


def open_model(model: object, settings: dict[str, Any]) -> tuple[Job, list[Target]]:
    recipe, target = model_recipe(model, take_data(settings)[0], settings)
    if recipe.has_episodes and not (recipe.method or recipe.rewards):
        job = _playing(model_job(recipe.changed(method="sft")))
    else:
        job = with_pinned_teacher(model_job(recipe))
    return _evaluating_on(job, job.rows, recipe, None), [target]


def model_recipe(model: object, data: object, settings: Mapping[str, Any]) -> tuple[Recipe, Target]:
    """For a model of no run: a folder, a hub id or a live one."""
    if isinstance(model, str | os.PathLike):
        model = name = os.fspath(model)
    else:
        model = borrowed(model)
        name = str(model.name_or_path) or type(model).__name__
    if data is None:
        raise SettingError(f"{name} is not a run folder, so it has no sets of its own. Give one with --data.")
    recipe = make_recipe({**settings, "model": model, "data": _sources(data)})
    check_metrics(recipe.eval.metrics)
    _check_formats(recipe.sources)
    return recipe, Target(name, None)


def model_job(recipe: Recipe) -> Job:
    return job_of(resolve(_without_samples(recipe), evaluation=True), {"train": {}, "eval": {}}, {})


def _evaluating_on(job: Job, sources: Sequence[Opened], asked: Recipe, before: Recipe | None) -> Job:
    stores = prepare_eval(job, named(sources), job.stores["train"])
    warn_of_unused(job, asked, list(zip(sources, stores.values(), strict=True)), None, before)
    warn_of_overlap(job, job.sets["train"], stores, new_run=False)
    return with_eval(job, stores)


def with_eval(job: Job, stores: Stores) -> Job:
    return replace(job, stores={**job.stores, "eval": stores}, sets={**job.sets, "eval": stores})


def take_data(settings: dict[str, Any]) -> tuple[Any, int | None]:
    """The data that was given, as `data` or `eval.data`; or else a limit on the run's own."""
    named = settings.get("eval", {}).pop("data", None) if isinstance(settings.get("eval"), dict) else None
    data = settings.pop("data", named)
    if isinstance(data, dict) and set(data) == {"limit"}:
        return None, make_settings(Data, {"data": {"path": None, **data}}).data[0].limit
    return data, None


def _without_samples(recipe: Recipe) -> Recipe:
    return recipe.model_copy(update={"eval": recipe.eval.changed(samples=0)})


def _sources(data: object) -> list[Source]:
    """One source, a list of them, or several by name."""
    if (
        isinstance(data, dict)
        and "path" not in data
        and not data.keys() <= Source.model_fields.keys() - {"name"}
    ):
        sets = make_settings(Evaluating, {"eval": {"data": data}}).eval.data
        return [source.changed(name=name) for name, source in sets.items()]
    return make_settings(Data, {"data": data}).data


def _check_formats(sources: Sequence[Source]) -> None:
    for function in (source.format for source in sources if isinstance(source.format, str)):
        file = function.rpartition(":")[0]
        if function.startswith(LIVE) or (file.endswith(".py") and not Path(file).exists()):
            raise SettingError(
                f"format: rows are read with {function}, which is not here. Name it with --format "
                "file.py:name, or give --format null if the new rows need none."
            )
