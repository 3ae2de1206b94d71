"""Giving a network its job's images, and what they cost in the vision encoder."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from tunery.core.errors import ModelError, SettingError
from tunery.core.images import Album, images_in
from tunery.core.types import Ids
from tunery.data.images.album import AHEAD_BYTES
from tunery.devices import host
from tunery.devices.device import Device
from tunery.loop.plan import Plan, Saved
from tunery.models.loading.senses import Sight, other_senses, projectors, resting
from tunery.models.networks.network import Network
from tunery.models.vision.cache import TowerCache
from tunery.models.vision.features import Features
from tunery.models.vision.inputs import Vision, obstacle
from tunery.run.job import Job

_CACHE_SHARE = 0.25
"""Of the available host memory."""
_BESIDE_MATMULS = 1.5
"""A vision encoder attends over a thousand patches or more."""
_KEPT, _WORKING = 18, 12
"""The numbers that a layer keeps for the backward pass, and holds at once, in widths for each patch."""


def probed_image(job: Job) -> Mapping[str, Tensor] | None:
    """With which a saved model's image layers are checked, if they have trained."""
    return None if job.sight is Sight.NONE else job.first_image_inputs


def show_images(job: Job, network: Network) -> None:
    if job.album:
        trains = job.sight if network.training else Sight.NONE
        attach_album(network, job.album, job.recipe.memory, trains, job.first_image)


def attach_album(
    network: Network,
    album: Album,
    memory: float | None,
    trains: Sight = Sight.NONE,
    sample: Ids | None = None,
) -> None:
    device = network.device
    if reason := obstacle(network.trunk):
        raise ModelError(
            f"model: {type(network.stock).__name__} {reason}, so tunery cannot give it images. "
            "Choose another model, such as Qwen3.5, Gemma 3 or SmolVLM."
        )
    if device.fixed_shapes:
        raise SettingError(f"device: images do not run on {device.kind}. Choose another --device.")
    room = _cache_bytes(device, memory)
    features = Features(
        network.trunk, device, album, room, None if trains is Sight.TOWER else TowerCache(room)
    )
    network.vision = Vision(features, sample)
    # With dropout, what the cache holds would not be what the vision encoder gives.
    network.in_eval_mode += [x for layer in resting(network.model, trains).values() for x in layer.modules()]
    network.train(network.training)


def _cache_bytes(device: Device, ceiling: float | None, plan: Plan | None = None) -> float:
    """The limit of the vision encoder's cache. A `plan` is given where the cache competes with training."""
    available = host.free_memory() / device.team.neighbours
    if plan:
        available = max(0, plan.room - plan.least)
    elif device.kind == "cpu":
        available = min(available, ceiling or available)
    return _CACHE_SHARE * available


def plan_with_images(job: Job, network: Network, text: Saved, make: Callable[[Saved], Plan]) -> Plan:
    """Add the vision encoder's activations, and its cache if the device's memory is the host's."""
    costs, width, trains = image_costs(job), network.device.dtype.itemsize, job.sight is Sight.TOWER
    saved = Saved(text.per_token + trains * costs.kept * width, text.per_pass + costs.working * width)
    plan = make(saved)
    if network.device.host_memory():
        return plan
    room = _cache_bytes(network.device, job.recipe.memory, plan)
    if network.vision and (cache := network.vision.features.cache):
        cache.room = room
    cached = 0 if trains else min(room, costs.placeholders * costs.cached * width)
    return make(saved._replace(per_pass=saved.per_pass + costs.decoded_bytes + cached))


@dataclass(frozen=True)
class ImageCosts:
    """The first three are for each placeholder token, and sizes are counts of numbers."""

    flops: float
    cached: float
    kept: float
    """By a vision encoder that trains."""
    working: float
    """For the largest image of the longest row."""
    placeholders: float
    """Of all the different images, if they are like the first."""
    decoded_bytes: float


def image_costs(job: Job) -> ImageCosts:
    assert job.first_image_inputs
    (image,), config = images_in(job.first_image), job.config.vision_config
    towers = nn.ModuleList(layer for name, layer in other_senses(job.outline).items() if "audio" not in name)
    weights = [p for name, p in towers.named_parameters() if p.ndim > 1 and "position" not in name]
    pixels = job.first_image_inputs["pixel_values"]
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
