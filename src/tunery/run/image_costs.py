"""What a job's images take in the vision tower, from its shapes alone."""

from dataclasses import dataclass

from torch import nn

from tunery.core.images import images_in
from tunery.data.images.album import AHEAD_BYTES
from tunery.models.loading.senses import other_senses, projectors
from tunery.run.job import Job
from tunery.run.seeing import first_image

_BESIDE_MATMULS = 1.5
"""A tower attends over a thousand patches or more."""
_KEPT, _WORKING = 18, 12
"""The numbers that a layer keeps for the backward pass, and holds at once, in widths for each patch."""


@dataclass(frozen=True)
class ImageCosts:
    """The first three are for each placeholder token, and sizes are counts of numbers."""

    flops: float
    cached: float
    kept: float
    """By a tower that trains."""
    working: float
    """For the largest image of the longest row."""
    placeholders: float
    """Of all the different images, if they are like the first."""
    decoded_bytes: float


def image_costs(job: Job) -> ImageCosts:
    assert job.album
    (image,), config = images_in(first_image(job)), job.config.vision_config
    towers = nn.ModuleList(layer for name, layer in other_senses(job.outline).items() if "audio" not in name)
    weights = [p for name, p in towers.named_parameters() if p.ndim > 1 and "position" not in name]
    pixels = job.album.inputs(image.key)["pixel_values"]
    # The first layer embeds a patch: a convolution, or else a linear layer.
    patches = pixels.numel() / max(weights, key=lambda weight: weight.ndim > 2)[0].numel() / len(image.places)
    states = patches * getattr(config, "embed_dim", config.hidden_size)
    longest = (found for part in job.longest.parts for found in images_in(part.ids))
    count = sum(store.account.images for stores in job.stores.values() for store in stores.values())
    return ImageCosts(
        flops=_BESIDE_MATMULS * 2 * sum(p.numel() for p in weights) * patches,
        cached=states * len(projectors(job.outline)),
        kept=_KEPT * states * (getattr(config, "depth", None) or config.num_hidden_layers),
        working=_WORKING * states * max(len(found.places) for found in (image, *longest)),
        placeholders=count * len(image.places),
        decoded_bytes=min(AHEAD_BYTES, 2 * job.recipe.batch_size * pixels.nbytes),
    )
