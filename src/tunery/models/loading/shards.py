"""Which processes hold one copy of a model between them."""

import itertools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from tunery.devices import host
from tunery.devices.device import Device
from tunery.models.loading.scattering import Scattering

_SERIAL = itertools.count()


class Shards:
    """Each `count` consecutive ranks hold a copy. Launchers number a node's processes consecutively."""

    def __init__(self, device: Device, count: int) -> None:
        self.count, copies = count, device.team.size // count
        host.return_large_blocks()
        # DTensor's caches take equal meshes for one, and would bring back an earlier run's process groups.
        name = f"shards{next(_SERIAL)}"
        if copies == 1:
            world: Any = dist.group.WORLD
            self.mesh = DeviceMesh.from_group(world, device.kind, mesh_dim_names=(name,))
        else:
            self.mesh = init_device_mesh(device.kind, (copies, count), mesh_dim_names=("copies", name))
        self.group = self.mesh.get_group(self.mesh.ndim - 1)
        self.scattering = Scattering(self.group, device)

    def __deepcopy__(self, _: object) -> "Shards":
        return self


def building(shards: Shards | None) -> AbstractContextManager[None]:
    """A model that is to be sharded is loaded, changed and sharded inside."""
    return shards.scattering.building() if shards else nullcontext()
