"""What stands in for a run's model, weights and stages, so that the planner cannot tell."""

from dataclasses import replace

import torch
from transformers.initialization import no_init_weights

from tunery.core.errors import ModelError, in_brief
from tunery.devices.described import DescribedDevice
from tunery.loop.plan import Saved, measure_saved
from tunery.models.backends import PADDED, Backend, Varlen, backend_named
from tunery.models.hollow import Hollow, fill_hollow
from tunery.models.kernels.experts import grouped_forwards
from tunery.models.kernels.layers import install
from tunery.models.loading.dropout import with_dropout
from tunery.models.loading.locating import ModelRef
from tunery.models.networks.headed import HeadedNetwork
from tunery.models.networks.network import Network
from tunery.models.weights.masters import Weights
from tunery.run.job import Job
from tunery.run.learner.backends import Stages
from tunery.run.learner.model import training_network
from tunery.run.learner.sharding import frozen_bytes


def hollow_network(job: Job, device: DescribedDevice) -> Network:
    recipe = job.recipe
    model = job.network.outline(with_dropout(job.config, recipe.dropout), recipe.trust_remote_code)
    if not isinstance(recipe.model, str):
        fixed = {name for name, weight in recipe.model.named_parameters() if not weight.requires_grad}
        for name, weight in model.named_parameters():
            weight.requires_grad_(name not in fixed)
    if recipe.lora:
        from tunery.models.loading.lora import add_lora  # peft takes a second to import

        with torch.device("meta"), no_init_weights():
            model = add_lora(
                model, recipe.lora, job.network.lora_task, job.base or ModelRef(""), [], sight=job.sight
            )
    fill_hollow(model, device.dtype)
    network = training_network(job, model, device)
    for layer, forward in grouped_forwards(model).items():
        install(layer, forward, traced=True)
    return network


class CountedWeights(Weights):
    """They are entered in the device's ledger, and not placed."""

    def __init__(self, network: Network, device: DescribedDevice, four_bit: bool, shares: int) -> None:
        self.module, self.device = network, device
        self.parameters = {name: p for name, p in network.named_parameters() if p.requires_grad}
        self.count, width = sum(p.numel() for p in self.parameters.values()), device.dtype.itemsize
        sharded = shares > 1
        self.held = self.count // shares
        frozen = {p for p in network.parameters() if not p.requires_grad}
        working = width if width < 4 and not sharded else 0  # shards are cast as they are gathered
        device.held["weights"] = frozen_bytes(network.stock, frozen, width, four_bit) / shares
        device.held["weights"] += self.held * (4 + working)
        device.held["gradients"] = 4 * self.held
        if sharded:
            blocks = [sum(p.numel() for p in block.parameters()) for block in network.blocks]
            root = max(0, sum(p.numel() for p in network.parameters()) - sum(blocks))
            self.gathered_bytes = self._in_transit(root, blocks)
            self.whole_bytes = frozen_bytes(network.stock, {*network.parameters()}, width, four_bit)

    def zero_gradient(self) -> None:
        pass


class AssumedStages(Stages):
    """Each stage passes, as there are no results to compare. Only attention has to run."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self._saved: dict[Backend, Saved] = {}

    def start(self, packing: bool, compiling: bool) -> None:
        network, self.compiling, failure = self.network, compiling, ""
        network.decoder = network.sampling_bytes = None
        names = network.device.attentions(compiling) if packing and network.fast else []
        names *= network.stock._can_set_attn_implementation()  # else it would run, and never call ours
        wide = network.device.precision != "fp32" and bool(network.widening({}))
        backends = [replace(backend_named(name), wide=wide) for name in names]
        for backend in [*backends, replace(PADDED, fused_head=isinstance(network, HeadedNetwork))]:
            network.take(backend)
            try:
                self.saved()
                return
            except Exception as error:  # as for the guard, any failure rules a backend out
                failure = in_brief(error)
        raise ModelError(
            f"This model does not run without its weights ({failure}), so it cannot be planned for. "
            "`tunery train --steps 1` prints its estimate."
        )

    def saved(self) -> Saved:
        """A compiled block keeps about what our leaner layers do."""
        if (backend := replace(self.network.backend, compiled=False)) not in self._saved:
            with Hollow():
                self._saved[backend] = measure_saved(self.network)
        return self._saved[backend]

    def compile(self, tokens: int) -> None:
        self.network.backend = replace(self.network.backend, compiled=True)

    def capture(self) -> None:
        self.network.backend = replace(self.network.backend, captured=True)

    def _decodes(self, stage: str, decoder: Varlen) -> bool:
        self.network.decoder = decoder
        return True
