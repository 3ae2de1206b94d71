"""Which processes hold one copy of a model between them."""

from contextlib import AbstractContextManager, nullcontext

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from tunery.devices import host
from tunery.devices.device import Device
from tunery.models.loading.scattering import Scattering


class Shards:
    """Each `count` consecutive ranks hold a copy. Launchers number a node's processes consecutively."""

    def __init__(self, device: Device, count: int) -> None:
        self.count, copies = count, device.team.size // count
        host.return_large_blocks()
        if copies == 1:
            self.mesh = DeviceMesh.from_group(dist.group.WORLD, device.kind)  # type: ignore[arg-type]
        else:
            self.mesh = init_device_mesh(device.kind, (copies, count), mesh_dim_names=("copies", "shards"))
        self.group = self.mesh.get_group(self.mesh.ndim - 1)
        self.scattering = Scattering(self.group, device)

    def __deepcopy__(self, _: object) -> "Shards":
        return self


def building(shards: Shards | None) -> AbstractContextManager[None]:
    """A model that is to be sharded is loaded, changed and sharded inside."""
    return shards.scattering.building() if shards else nullcontext()
