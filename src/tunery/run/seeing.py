"""Giving a network the images of its job."""

from collections.abc import Mapping
from itertools import chain

from torch import Tensor

from tunery.core.errors import ModelError, SettingError
from tunery.core.images import Album, images_in
from tunery.core.types import Ids
from tunery.devices import host
from tunery.models.loading.senses import Sight, resting
from tunery.models.networks.network import Network
from tunery.models.vision.cache import TowerCache
from tunery.models.vision.features import Features
from tunery.models.vision.inputs import Vision, obstacle
from tunery.run.job import Job

CACHE_SHARE = 0.25
"""Of the memory that the host has to spare."""


def sight(job: Job) -> Sight:
    if not any(store.account.images for store in job.stores["train"].values()):
        return Sight.NONE
    return Sight.TOWER if job.recipe.train_vision else Sight.PROJECTOR


def first_image(job: Job) -> Ids:
    """A row of the data, up to the token that follows its first image."""
    stores = (store for found in job.stores.values() for store in found.values() if store.account.images)
    ids = next(part.ids for example in chain(*stores) for part in example.parts if part.ids.min() < 0)
    end = images_in(ids)[0].places[-1] + 1
    return ids[: end + (end < len(ids) and ids[end] >= 0)]


def probed_image(job: Job) -> Mapping[str, Tensor] | None:
    """With which a saved model's image layers are checked, if they have trained."""
    if not job.album or sight(job) is Sight.NONE:
        return None
    return job.album.inputs(images_in(first_image(job))[0].key)


def show_images(job: Job, network: Network) -> None:
    if job.album:
        trains = sight(job) if network.training else Sight.NONE
        attach_album(network, job.album, job.recipe.memory, trains, first_image(job))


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
    free = host.free_memory() / device.team.neighbours
    room = CACHE_SHARE * (min(free, memory or free) if device.kind == "cpu" else free)
    features = Features(
        network.trunk, device, album, room, None if trains is Sight.TOWER else TowerCache(room)
    )
    network.vision = Vision(features, sample)
    # With dropout, what the cache holds would not be what the tower gives.
    network.in_eval_mode += [x for layer in resting(network.model, trains).values() for x in layer.modules()]
    network.train(network.training)
