"""Models that do not train: the reference, and copies of the policy as it was."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import nn

from tunery.core.types import Tokenizer
from tunery.devices.device import Device
from tunery.models.batch import Batch
from tunery.models.loading.locating import ModelRef
from tunery.models.loading.pretrained import fit_vocabulary, load_model
from tunery.models.loading.quantized import stays_in_4_bits
from tunery.models.loading.shards import Shards, building
from tunery.models.networks.network import LanguageNetwork, N, Network
from tunery.models.networks.predictions import Predictions
from tunery.models.vision.cache import TowerCache
from tunery.models.vision.features import Features
from tunery.models.vision.inputs import Vision
from tunery.models.weights.masters import Weights, gathered
from tunery.storage.models import carried

if TYPE_CHECKING:
    from torch.distributed.fsdp import FSDPModule


def frozen(network: N) -> N:
    """`network` on its device, in the types that it would train in, and never to change."""
    network.requires_grad_(False).eval()
    network.place()
    return network


def load_frozen(
    ref: ModelRef, kind: type[N], device: Device, tokenizer: Tokenizer, shards: Shards | None = None
) -> N:
    """With `shards`, all processes must run it together, and only through the network's own call."""
    four_bit = device if stays_in_4_bits(ref) else None
    # An adapter is merged in float32, as the policy's is: 16 bits would round much of it away.
    dtype = torch.float32 if ref.base else device.dtype
    with building(shards):
        model = load_model(ref, kind.auto_class, dtype, four_bit, mapped=not shards)
        fit_vocabulary(model, tokenizer)
        network = kind(model, device)
        if not shards:
            return frozen(network)
        from tunery.models.networks.units import shard  # FSDP takes a second to import

        carried(model).weights.clear()  # it is never saved
        network.shards = shards
        shard(network.requires_grad_(False).eval())
        return network


def _lend_images(policy: Network, reference: Network) -> None:
    """While the policy's vision encoder is frozen, the two share its cache."""
    if vision := policy.vision:
        own = vision.features
        cache = own.cache or TowerCache(own.room)
        reference.vision = Vision(Features(reference.trunk, reference.device, own.album, own.room, cache))


class Reference:
    """The model that the run started from.

    Under LoRA, that is the policy with a new adapter switched off, or with a continued one as it was then.
    """

    def __init__(self, policy: LanguageNetwork, base: ModelRef | None, tokenizer: Tokenizer) -> None:
        self._adapters = [module for module in policy.modules() if hasattr(module, "_disable_adapters")]
        self._network: LanguageNetwork | None = None
        if base and not self._adapters:  # a live model that is only scored is its own
            self._network = load_frozen(base, type(policy), policy.device, tokenizer, policy.shards)
            _lend_images(policy, self._network)
        self._start = _StartingAdapter(policy, base) if base and base.continued else None

    @torch.no_grad()
    def logprobs(self, policy: LanguageNetwork, batch: Batch, temperature: float = 1.0) -> torch.Tensor:
        """[targets], on a batch that `policy` laid out."""
        if self._network is None:
            with self._start.held(policy) if self._start else self._without_adapter():
                return policy.predict(batch).logprobs(temperature)
        with self._network.taking(policy.backend):
            found = self._network.logprobs(batch, temperature)
        if self._network.shards:
            cast("FSDPModule", self._network).reshard()  # FSDP leaves the root gathered
        return found

    @contextmanager
    def _without_adapter(self) -> Iterator[None]:
        # PEFT's own switch also sets requires_grad, which would unfreeze frozen weights and upset FSDP.
        for module in self._adapters:
            module._disable_adapters = True  # type: ignore[assignment]
        try:
            yield
        finally:
            for module in self._adapters:
                module._disable_adapters = False  # type: ignore[assignment]


class _StartingAdapter:
    """The weights of an adapter before this run trained it, by the layer that holds each."""

    @torch.no_grad()
    def __init__(self, policy: LanguageNetwork, adapter: ModelRef) -> None:
        from tunery.models.loading import lora  # peft takes a second to import

        # PEFT alone knows which key is which parameter, so the file passes through the policy.
        model: Any = policy.model
        now = {parameter: parameter.clone() for parameter in lora.adapter_parameters(model).values()}
        lora.load_adapter_weights(model, adapter)
        start = {p: nn.Parameter(p.to(policy.device.torch, copy=True), requires_grad=False) for p in now}
        for parameter, value in now.items():
            parameter.copy_(value)
        self._weights = {
            layer: own
            for layer in model.modules()
            if (own := {name: start[p] for name, p in layer.named_parameters(recurse=False) if p in start})
        }

    @contextmanager
    def held(self, policy: LanguageNetwork) -> Iterator[None]:
        """A sharded block has parameters only while it runs, so its own are replaced then."""
        blocks = [module for module in policy.model.modules() if hasattr(module, "unshard")]
        with ExitStack() as stack:
            self._hold(self._weights.keys() - {layer for block in blocks for layer in block.modules()}, stack)
            for block in blocks:
                stack.enter_context(self._held_in_calls(block))
            yield

    @contextmanager
    def _held_in_calls(self, block: nn.Module) -> Iterator[None]:
        with (
            ExitStack() as stack,
            block.register_forward_pre_hook(lambda *_: self._hold(block.modules(), stack)),
            block.register_forward_hook(lambda *_: stack.close(), prepend=True),
        ):
            yield

    def _hold(self, layers: Iterable[nn.Module], stack: ExitStack) -> None:
        for layer in layers:
            for name, start in self._weights.get(layer, {}).items():
                own = getattr(layer, name)
                if start.dtype != own.dtype:  # a policy is sharded, and cast, after its reference is made
                    start.data = start.data.to(own.dtype)
                layer._parameters[name] = start
                stack.callback(layer._parameters.__setitem__, name, own)


class Snapshot:
    """The policy as it was at the last `take`. It shares the weights that do not train."""

    def __init__(self, policy: LanguageNetwork) -> None:
        shared: list[object] = [policy.device, *(p for p in policy.parameters() if not p.requires_grad)]
        shared += [policy.vision.features.album] if policy.vision else []
        self.network = copy.deepcopy(policy, {id(part): part for part in shared} | {id(policy.master_of): {}})
        self._own = {name: p for name, p in self.network.named_parameters() if p.requires_grad}
        frozen(self.network)

    def take(self, weights: Weights) -> None:
        self.load_state_dict({name: gathered(master) for name, master in weights.masters.items()})

    @torch.no_grad()
    def predict(self, policy: Network, batch: Batch) -> Predictions:
        with self.network.taking(policy.backend):
            return self.network.predict(batch)

    def state_dict(self) -> dict[str, Any]:
        return dict(self._own)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, parameter in self._own.items():
            parameter.copy_(state[name])
