"""Choosing the fastest backend, stage by stage. One that fails its check is skipped with a notice."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tunery.core.console import notice
from tunery.core.types import Example
from tunery.loop.plan import Saved, measure_saved
from tunery.models.backends import Backend, Varlen, backend_named
from tunery.models.grouping import group_experts
from tunery.models.guard import Guard
from tunery.models.kernels.graphs import PassGraphs
from tunery.models.loading.dropout import has_dropout
from tunery.models.networks.causal import CausalNetwork
from tunery.models.networks.headed import HeadedNetwork
from tunery.models.networks.network import Network
from tunery.models.recurrent.mixers import scan_kernels
from tunery.models.training_mode import steady
from tunery.models.weights.masters import Weights
from tunery.sampling.guard import decoding_objection

_WARM_UP_TOKENS = 2048


class Stages:
    """Each method tries one stage on top of those before it, and leaves the network on the result."""

    def __init__(
        self, network: Network, weights: Weights, sample: Sequence[Example], compiling: bool
    ) -> None:
        self.network, self.weights, self.compiling = network, weights, compiling
        self.guard = Guard(network, weights, sample, long=compiling or network.device.kind != "cpu")

    def choose_backend(self, packing: bool, dropout: float | None, max_length: int | None) -> None:
        """The first stages, and what it takes for no example's result to depend on its neighbours."""
        network = self.network
        if reason := group_experts(network, self.guard):
            self._refuse("grouped matmuls for experts", reason, "speed, memory and their lora.dropout")
        if network.training:
            steady(network, self.guard.probe(0)[:1], dropout)
        if packing:
            self.attention()
            self.widen()
        if not network.rope.layers and 0 < network.rope.limit < (max_length or math.inf):
            self._isolate(f"a row of over {network.rope.limit:,} tokens rescales the others' positions")
        # A model that gives the same results packed as padded has shown that neighbours do not matter.
        elif not network.backend.packed and (found := self.guard.verdict(self.guard.neighbours)):
            self._isolate(found.reason)
        self.fuse_head()

    def fuse_head(self) -> None:
        network = self.network
        if network.backend.packed or not isinstance(network, HeadedNetwork):
            return
        # Inside the network's own call, where sharded weights are gathered.
        check = partial(network, HeadedNetwork.check_head, network.lay_out(self.guard.probe(0)[:1]))
        if found := self.guard.verdict(check):
            self._refuse("the fused head", found.reason, "memory")
        else:
            self._try("the fused head", replace(network.backend, fused_head=True), "memory")

    def _isolate(self, reason: str) -> None:
        self.network.alone = True
        self._refuse("passes of several examples", reason)

    def attention(self) -> None:
        network, refused = self.network, {}
        names = network.device.attentions(self.compiling) if network.fast else []
        if has_dropout(network.model, adapters=False):  # the guard runs without it
            names = [name for name in names if name not in ("flex", "efficient", "looped")]
        for backend in map(backend_named, names):
            if (reason := self._take_with_a_scan(backend)) is None:
                break
            refused[f"{backend.name} attention"] = reason
        if refused and not network.backend.packed:
            network.refused |= refused
            notice(f"This model runs on padded batches. Without padding: {reason}.")
            return
        for stage, reason in refused.items():
            self._refuse(stage, reason)

    def _take_with_a_scan(self, backend: Backend) -> str | None:
        """Attention and the layers that carry state can only be checked together."""
        network, refused = self.network, dict[str, str]()
        for scan in scan_kernels(network.mixers, network.blocks, network.device):
            if (reason := self.guard.objection(replace(backend, scan=scan))) is None:
                network.take(replace(backend, scan=scan))
                for stage, why in refused.items():
                    self._refuse(stage, why)
                break
            stage = "flash-linear-attention" if scan == "fla" else "shared prefixes in the recurrent layers"
            refused[stage] = f"with {'it' if scan == 'fla' else 'them'}, {reason}"
        return reason

    def widen(self) -> None:
        network = self.network
        if network.backend.packed and network.device.precision != "fp32" and network.widening({}):
            self._try("a float32 residual stream", replace(network.backend, wide=True), "precision")

    def saved(self) -> Saved:
        return measure_saved(self.network)

    def compile(self, tokens: int) -> None:
        backend = replace(self.network.backend, compiled=True)
        if failure := self.guard.verdict(partial(self.guard.warm_up, backend, min(tokens, _WARM_UP_TOKENS))):
            self._refuse("compilation", failure.reason)
        else:
            self._try("compilation", backend)

    def capture(self) -> None:
        self.network.graphs = graphs = PassGraphs(self.weights)
        if self._try("CUDA graphs", replace(self.network.backend, captured=True)):
            graphs.clear()  # the probe's shape will not come again
            graphs.checked = True
        else:
            self.network.graphs = None

    def decoding(self, compiled: bool, captured: bool) -> None:
        network = self.network
        if not (
            isinstance(network.backend, Varlen)
            and isinstance(network, CausalNetwork)
            and network.device.launch_bound_below
            and network.backend.scan != "rows"
        ):
            return
        slots = replace(network.backend, compiled=False, captured=False)
        steps = {"compiled decoding": "compiled"} if compiled and network.backend.compiled else {}
        steps |= {"CUDA graphs for decoding": "captured"} if captured else {}
        if self._decodes("decoding with a fixed cache", slots):
            for stage, feature in steps.items():
                assert network.decoder
                self._decodes(stage, replace(network.decoder, **{feature: True}))  # type: ignore[arg-type]

    def _decodes(self, stage: str, decoder: Varlen) -> bool:
        before, self.network.decoder = self.network.decoder, decoder
        if found := self.guard.verdict(partial(decoding_objection, self.network, self.guard.probe(0))):
            self.network.decoder = before
            self._refuse(stage, found.reason)
        return not found

    def _try(self, stage: str, backend: Backend, cost: str = "speed") -> bool:
        if reason := self.guard.objection(backend):
            self._refuse(stage, reason, cost)
        else:
            self.network.take(backend)
        return not reason

    def _refuse(self, stage: str, reason: str, cost: str = "speed") -> None:
        self.network.refused[stage] = reason
        notice(f"Going on without {stage}, which costs {cost}: {reason}.")


def describe_backend(network: Network) -> dict[str, Any]:
    """For run.json."""
    backend, decoder = network.backend, network.decoder
    return {
        "attention": backend.name,
        **({"scan": backend.scan} if network.mixers and backend.packed else {}),
        "fused_head": backend.packed or backend.fused_head,
        "float32_residual": backend.wide,
        "compiled": backend.compiled,
        "captured": backend.captured,
        "fixed_cache": decoder and {"compiled": decoder.compiled, "captured": decoder.captured},
        "refused": network.refused,
    }
