"""Starting a recipe on all its processes, and checking that they hold one job."""

import copy
from collections.abc import Callable
from functools import partial

import torch

from tunery.core.errors import DataError
from tunery.core.imports import require
from tunery.devices.distributed.launch import carried, on_every_process
from tunery.devices.team import Team
from tunery.metrics import check_metrics
from tunery.run.callbacks import load_callbacks
from tunery.run.job import Job
from tunery.settings.recipe import Recipe
from tunery.storage.folder import Run
from tunery.tracking import check_trackers


def launch(work: Callable[[Recipe, Team], Run], recipe: Recipe, alone: Team | None = None) -> Run:
    """`alone` is a team of one on a device that the caller has chosen."""
    check_launch(recipe)
    if alone:
        return work(recipe, alone)
    return on_every_process(
        partial(work, recipe), recipe.device, recipe.devices, lambda: partial(work, _for_others(recipe))
    )


def check_launch(recipe: Recipe) -> None:
    """Refuse what would otherwise fail after the processes have started, or the weights have loaded."""
    check_trackers(recipe)
    check_metrics(recipe.eval.metrics)
    if recipe.quantize or recipe.optimizer == "adamw8bit":
        require("bitsandbytes", "bitsandbytes")
    load_callbacks(recipe.callbacks)


def _for_others(recipe: Recipe) -> Recipe:
    """What the other processes need. Callbacks stay here, and a live model's weights go by the run folder."""
    model = recipe.model
    if isinstance(model, torch.nn.Module):
        hollow = {id(p): torch.nn.Parameter(p.to("meta"), p.requires_grad) for p in model.parameters()}
        model = copy.deepcopy(model, hollow)
    recipe = recipe.changed(model=model, callbacks=[])
    for key, value in recipe:
        carried(value, key)  # to name the setting that cannot be sent
    return recipe


def refuse_unless_alike(job: Job, team: Team) -> None:
    digests = [[store.digest for store in stores.values()] for stores in job.stores.values()]
    found = team.gather(
        (digests, job.base and job.base.revision, job.steps, job.recipe.seed, job.recipe.batch_size)
    )
    if odd := [rank for rank, theirs in enumerate(found) if theirs != found[0]]:
        raise DataError(
            f"Process {odd[0]} has other data, or another model or recipe, than process 0. Give every "
            "node the same files, images and command. A function must yield the same rows each time."
        )
