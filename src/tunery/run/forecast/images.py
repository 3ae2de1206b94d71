"""The arithmetic of a job's images, which go through the vision tower before they are tokens."""

from collections.abc import Sequence

from tunery.core.images import images_in
from tunery.core.types import Example
from tunery.models.loading.senses import Sight
from tunery.run.image_costs import image_costs
from tunery.run.job import Job
from tunery.run.seeing import sight
from tunery.run.workload import run_scale


def tower_flops(job: Job, steps: Sequence[Sequence[Example]]) -> float:
    """In the whole run, from some of its `steps`. A tower that does not train reads each image once."""
    ids = (part.ids for step in steps for example in step for part in example.parts)
    if not job.album or not (
        images := {image.key: len(image.places) for row in ids for image in images_in(row)}
    ):
        return 0.0
    once = image_costs(job).flops * sum(images.values())
    if sight(job) is Sight.TOWER:
        return 3 * once * run_scale(job, steps)
    return once * max(1, run_scale(job, steps) * min(1, job.feed.steps_per_epoch / job.steps))
