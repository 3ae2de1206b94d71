"""The arithmetic of a job's images, which go through the vision tower before they are tokens."""

from collections.abc import Iterable, Sequence

from torch import nn

from tunery.core.images import images_in
from tunery.core.types import Example
from tunery.models.loading.senses import Sight, other_senses
from tunery.run.job import Job
from tunery.run.seeing import sight
from tunery.run.workload import run_scale

_BESIDE_MATMULS = 1.5
"""A tower attends over a thousand patches or more."""


def tower_flops(job: Job, steps: Sequence[Sequence[Example]]) -> float:
    """In the whole run, from some of its `steps`. A tower that does not train reads each image once."""
    ids = (part.ids for step in steps for example in step for part in example.parts)
    if not job.album or not (
        images := {image.key: len(image.places) for row in ids for image in images_in(row)}
    ):
        return 0.0
    towers = [layer for name, layer in other_senses(job.outline).items() if "audio" not in name]
    weights = [
        p for name, p in nn.ModuleList(towers).named_parameters() if p.ndim > 1 and "position" not in name
    ]
    key, placeholders = next(iter(images.items()))
    patches = job.album.inputs(key)["pixel_values"].numel() / _patch_numbers(weights) / placeholders
    once = _BESIDE_MATMULS * 2 * sum(p.numel() for p in weights) * patches * sum(images.values())
    if sight(job) is Sight.TOWER:
        return 3 * once * run_scale(job, steps)
    return once * max(1, run_scale(job, steps) * min(1, job.feed.steps_per_epoch / job.steps))


def _patch_numbers(weights: Iterable[nn.Parameter]) -> int:
    """The first layer embeds a patch: a convolution, or else a linear layer."""
    return max(weights, key=lambda weight: weight.ndim > 2)[0].numel()
