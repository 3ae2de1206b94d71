"""`tunery train`: a run from start to end."""

import os
from functools import partial
from typing import Any

from tunery.commands.resume import resume_with
from tunery.compat.reading import read_settings
from tunery.core.console import notice
from tunery.core.paths import output_path
from tunery.devices.accelerators import open_device
from tunery.devices.team import Team
from tunery.evaluation.evaluator import Evaluator
from tunery.run.assembly import assemble
from tunery.run.folder import records
from tunery.run.folder.final_model import hand_back, rehearse
from tunery.run.folder.lock import claim_new, has_begun
from tunery.run.job import prepare_job, reopen_job, warn_of_changed_data
from tunery.run.launch import launch, refuse_unless_alike
from tunery.run.resolving import resolve, today, with_stored_quantization
from tunery.run.resume.overrides import is_finished, restart
from tunery.run.trainer import Trainer
from tunery.settings.loading import make_recipe
from tunery.settings.recipe import Recipe
from tunery.storage.folder import Run


def train(recipe: str | os.PathLike[str] | None = None, /, **settings: Any) -> Run:
    """Train a model, and return its run folder. Keywords are recipe keys, and win over the YAML file's.

    run = tunery.train(model="HuggingFaceTB/SmolLM2-135M-Instruct", data="chats.jsonl", lora={"rank": 16})
    """
    return start(make_recipe(read_settings(recipe, settings)))


def start(recipe: Recipe, pause: int | None = None, alone: Team | None = None) -> Run:
    """Begin a run, or with `resume`, go on with the one in `out`."""
    out = recipe.out and output_path(recipe.out, "--out")
    if not (recipe.resume and out and has_begun(out)):
        return launch(partial(train_with, pause=pause), recipe, alone)
    run = Run(str(recipe.out))
    asked = restart(run, recipe)
    if is_finished(run, asked):
        warn_of_changed_data(reopen_job(run, asked.recipe))
        notice(f"{run.path} is finished. To train for longer, give --steps.")
    else:
        launch(partial(resume_with, run, given_sets=asked.given_sets, pause=pause), asked.recipe, alone)
    if not isinstance(recipe.model, str) and pause is None:
        hand_back(recipe.model, recipe.model, run.model)
    return run


def train_with(recipe: Recipe, team: Team, pause: int | None = None) -> Run:
    """Every process runs this. What `team.lead` is given, the first one does for all."""
    device = open_device(recipe.device, recipe.precision, team)
    with claim_new(recipe, team) as folder:
        recipe = recipe.changed(out=str(folder), date=recipe.date or team.lead(today))

        # Pin the model, prepare the tokenizer, choose the method and fill in its defaults.
        resolved = team.in_turn(lambda: with_stored_quantization(resolve(recipe)))

        # Turn rows into examples. What can be refused without weights is refused by now.
        job = team.in_turn(partial(prepare_job, resolved))
        refuse_unless_alike(job, team)
        evaluator = Evaluator(job, job.sets["eval"])
        job = records.with_pinned_base(job.with_settings(eval=evaluator.settings), folder, team)

        # Load the weights, check each faster backend against plain transformers, plan memory, try a save.
        learner = assemble(job, device)
        team.lead(lambda: rehearse(job, learner.executor, folder))

        # Only now does the folder become a run. Take its steps, and publish the model.
        run = team.lead(lambda: records.create(folder, job, learner.executor))
        job.read_from(run)
        Trainer(run, job, learner, evaluator).finish(pause)
    if not isinstance(recipe.model, str) and team.leads and pause is None:
        hand_back(recipe.model, learner.executor.network.model if team.size == 1 else recipe.model, run.model)
    return run
