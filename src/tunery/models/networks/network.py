"""A `transformers` model as objectives see it: batches in, predictions out, on any backend."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig

from tunery.core.images import image_keys
from tunery.core.types import Example, Ids, PreTrainedModel, T
from tunery.devices.device import Device
from tunery.models import attention
from tunery.models.backends import PADDED, Backend, Varlen
from tunery.models.batch import Batch, Layout
from tunery.models.kernels.checkpointing import checkpointed
from tunery.models.kernels.compiling import CompiledBlocks
from tunery.models.kernels.graphs import PassGraphs
from tunery.models.kernels.layers import Forward, install, lean_forwards, wide_forwards
from tunery.models.kernels.varlen import VarlenLayout
from tunery.models.loading.dropout import has_dropout
from tunery.models.loading.locating import ModelRef
from tunery.models.loading.pretrained import load_model, outline_of
from tunery.models.loading.senses import sense_layers
from tunery.models.loading.shards import Shards
from tunery.models.networks.predictions import Predictions
from tunery.models.recurrent.mixers import Walk, find_mixers, mixer_forwards, walking
from tunery.models.recurrent.tree import Tree
from tunery.models.rope import Rope
from tunery.models.vision.inputs import Vision, text_only
from tunery.models.weights.masters import Weights

TOLERANCE = {"fp32": (1e-4, 1e-3), "fp16": (1e-2, 0.1), "bf16": (3e-2, 0.25)}
"""The relative difference that rounding explains, in a result and in a gradient."""


class Network(nn.Module):
    """What all kinds of model have in common. It starts on padded rows; the guard opens faster backends."""

    auto_class: ClassVar[Any]
    lora_task: ClassVar[str]
    causal: bool = False
    new_head: ClassVar[bool] = False
    """Whether a head of another size may replace the model's own."""
    fast: ClassVar[bool] = True
    """Whether this kind of model can run without padding."""

    def __init__(self, model: nn.Module, device: Device) -> None:
        super().__init__()
        attention.register()
        self.model = model
        self.device = device
        self.backend = PADDED
        self.decoder: Varlen | None = None
        """What the sampler decodes on with a fixed cache, once the guard has allowed it."""
        self.sampling_bytes: float | None = None
        """What the memory plan leaves to the sampler."""
        self.pads_left: bool | None = None
        """Whether left padding leaves the model's decoding unchanged, once the sampler has tried."""
        self.graphs: PassGraphs | None = None
        self.refused: dict[str, str] = {}
        """The stages that the guard turned down, and why."""
        self.shards: Shards | None = None
        """Set before its weights are sharded, so that a reference can be sharded alike."""
        self.share_prefixes = True
        self.master_of: dict[nn.Parameter, torch.Tensor] = {}
        self.dropout = has_dropout(model)
        self.in_eval_mode: list[nn.Module] = []
        """Layers whose training mode depends on the micro-batch. Their weights train like any others."""
        self.alone = False
        """Whether each example needs its own micro-batch, as other examples would change its result."""
        self.vision: Vision | None = None
        """Set if the job has images."""
        self.senses = sense_layers(model)
        """The image and audio layers. They keep their own code on every backend."""
        blocks = [m for m in model.modules() if isinstance(m, transformers.GradientCheckpointingLayer)]
        self.blocks: list[Any] = [block for block in blocks if block not in self.senses]
        self._sense_blocks: list[Any] = [block for block in blocks if block in self.senses]
        self.rope = Rope(self.stock, self.blocks)
        self.mixers = find_mixers(self.stock)
        """The layers that carry state from token to token."""
        self._forwards: dict[tuple[object, ...], dict[nn.Module, Forward]] = {}
        self._restorers: list[Callable[[], object]] = []
        self._stock_attention = self.stock.config._attn_implementation

    @classmethod
    def load(
        cls, ref: ModelRef, config: PreTrainedConfig, dtype: torch.dtype, lora: bool, **options: Any
    ) -> PreTrainedModel:
        """The model for this kind of network, to be trained in full or with `lora`."""
        return load_model(
            ref, cls.auto_class, dtype, config=config, ignore_mismatched_sizes=cls.new_head, **options
        )

    @classmethod
    def outline(cls, config: PreTrainedConfig, trust_remote_code: bool) -> PreTrainedModel:
        """The model's layers and shapes, without weights."""
        return outline_of(cls.auto_class, config, trust_remote_code)

    def place(self, kind: type[Weights] = Weights) -> Weights:
        """Move the model to its device and type, and give the weights that train their masters."""
        weights = kind(self, self.device, self.float32_layers)
        self.master_of = weights.master_of
        return weights

    @property
    def stock(self) -> PreTrainedModel:
        """The `transformers` model itself, with any LoRA layers inside it."""
        model: Any = self.model
        return model.get_base_model() if hasattr(model, "get_base_model") else model

    @property
    def trunk(self) -> nn.Module:
        """The model without its head. Llama 4's classes give themselves as their `base_model`."""
        model = self.stock
        if model.base_model is not model:
            return model.base_model
        embeddings = model.get_input_embeddings()
        return [
            m
            for m in model.modules()
            if isinstance(m, transformers.PreTrainedModel) and embeddings in m.modules()
        ][-1]

    @property
    def float32_layers(self) -> frozenset[str]:
        """The layers that the model's authors keep out of a 16-bit type."""
        loose = self.stock._keep_in_fp32_modules if self.device.precision == "fp16" else None
        return frozenset([*(self.stock._keep_in_fp32_modules_strict or ()), *(loose or ())])

    def forward(self, function: Callable[[Any, Batch], T], batch: Batch) -> T:
        """Objectives run inside this call, so hooks on the network cover every head that they use."""
        return function(self, batch)

    def take(self, backend: Backend) -> None:
        self.backend = backend
        config, name = self.stock.config, attention.NAME if backend.packed else self._stock_attention
        vision = dict.fromkeys(config.sub_configs.keys() & {"vision_config"}, self._stock_attention)
        config._attn_implementation = dict.fromkeys(["", *config.sub_configs], name) | vision
        for restore in self._restorers:
            restore()
        forwards = self._replacements(backend) if backend.packed else {}
        traced = {m for block in self.blocks if backend.compiled for m in block.modules() if m is not block}
        self._restorers = [install(module, forward, module in traced) for module, forward in forwards.items()]
        embeddings = self.stock.get_input_embeddings()
        if isinstance(embeddings, nn.Embedding):  # only the rows that were used get a gradient
            trained = embeddings.weight.is_cpu and embeddings.weight in self.master_of
            embeddings.sparse = trained and backend.packed and not backend.captured

    def _replacements(self, backend: Backend) -> dict[nn.Module, Forward]:
        key = backend.compiled, backend.whole_graphs, backend.wide, backend.scan
        if key not in self._forwards:
            lean = lean_forwards(self.model, backend.compiled)
            forwards = {layer: forward for layer, forward in lean.items() if layer not in self.senses}
            forwards |= mixer_forwards(self.mixers, backend.scan)
            if backend.compiled:
                whole = backend.whole_graphs and not self.mixers  # a scan's shapes follow the tree
                run = CompiledBlocks(whole, TOLERANCE[self.device.precision][0], self.dropout)
                forwards |= dict.fromkeys(self.blocks, run)
            self._forwards[key] = forwards | self.widening(forwards) if backend.wide else forwards
        return self._forwards[key]

    def widening(self, others: dict[nn.Module, Forward]) -> dict[nn.Module, Forward]:
        return wide_forwards(self.stock, self.blocks, self.device.dtype, others)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self.in_eval_mode:
            layer.training = False
        self.take(self.backend)  # the `kernels` package resets layers' forward passes on a change of mode
        return self

    @contextmanager
    def taking(self, backend: Backend) -> Iterator[None]:
        before = self.backend
        self.take(backend)
        try:
            yield
        finally:
            self.take(before)

    @contextmanager
    def without_dropout(self) -> Iterator[None]:
        before = self.training
        self.eval()
        try:
            yield
        finally:
            self.train(before)

    def checkpoint_layers(self, count: int, offload: bool = False) -> None:
        """The first `count` blocks keep only their input, and run again in the backward pass.

        If any do, so do a vision encoder's.
        """
        for index, block in [*enumerate(self.blocks), *((0, block) for block in self._sense_blocks)]:
            block.gradient_checkpointing = index < count
            block._gradient_checkpointing_func = partial(checkpointed, offload)

    @property
    def sharing(self) -> bool:
        dropping = self.dropout and self.training
        return self.backend.packed and self.causal and self.share_prefixes and not dropping

    def lay_out(self, examples: Sequence[Example]) -> Batch:
        return self._placed(Batch(examples, self.device.put, share=self.sharing, scale=self.rope.scale))

    def _placed(self, batch: Batch) -> Batch:
        batch.layout = self.backend.lay_out(batch, self.device, self.causal, torch.is_grad_enabled())
        if batch.layout:
            _ = batch.ids, batch.depths  # copied now, which may be while the step before runs
        if self.vision:
            self.vision.features.prefetch(image_keys(np.concatenate(batch.inputs)))
        return batch

    def run(self, module: nn.Module, batch: Batch, **inputs: object) -> Any:
        """Call `module`, the model or its body, on the batch as the backend has laid it out."""
        with self.rope.by_sequence(batch):
            if not self.backend.packed:
                padding = getattr(self.stock.config.get_text_config(), "pad_token_id", None) or 0
                mask = batch.padded([np.ones_like(ids) for ids in batch.inputs])
                ids = self.plain(batch.padded(batch.inputs, max(padding, 0)))
                if not (self.vision and batch.has_images):
                    return module(input_ids=ids, attention_mask=mask, **inputs)
                try:
                    return module(input_ids=ids, attention_mask=mask, **self.vision.padded(batch), **inputs)
                finally:
                    self.vision.body.rope_deltas = None  # Qwen would add them to the next prompt's positions
            assert batch.layout
            return self._packed(module, batch, batch.layout.bind, Tree(batch, self.backend.scan), **inputs)

    def plain(self, ids: torch.Tensor) -> torch.Tensor:
        """Ids as the `transformers` model takes them."""
        return self.vision.plain(ids) if self.vision else ids

    def shift(self, ids: Ids) -> int:
        """The position of each token that follows these, less its depth."""
        return self.vision.shift(ids) if self.vision else 0

    def _packed(
        self, module: nn.Module, batch: Batch, bind: attention.Bind, walk: Walk | None, **inputs: object
    ) -> Any:
        inputs = {"position_ids": batch.depths, **inputs}
        if self.vision and batch.has_images:
            inputs |= self.vision.packed(batch)
        with walking(walk), nullcontext() if batch.has_images else text_only(module):
            return _attending(module, self.plain(batch.ids), bind, **inputs)

    def read(self, batch: Batch, bind: attention.Bind, walk: Walk | None) -> torch.Tensor:
        """A decoder's last hidden states for a tree of prompts."""
        return self._packed(self.trunk, batch, bind, walk, use_cache=False)[0]

    def body(
        self, ids: torch.Tensor, positions: torch.Tensor, bind: attention.Bind, walk: Walk | None = None
    ) -> torch.Tensor:
        """The same for packed tokens of text."""
        with walking(walk), text_only(trunk := self.trunk):
            return _attending(trunk, self.plain(ids), bind, position_ids=positions, use_cache=False)[0]

    def states(self, batch: Batch) -> torch.Tensor:
        """A decoder's last hidden states: [1, tokens, hidden], or [parts, longest, hidden] when padded."""
        checkpointing = any(block.gradient_checkpointing for block in self.blocks)
        replayable = torch.is_grad_enabled() and not checkpointing and _suits_a_graph(batch)
        if self.graphs and self.backend.captured and replayable and isinstance(batch.layout, VarlenLayout):
            return self.graphs.run(self._body_on, batch.ids, batch.depths, batch.layout)
        return self.run(self.trunk, batch, use_cache=False)[0]

    def capture(self, batch: Batch) -> None:
        """Record the graphs of this batch's shape ahead of its pass."""
        assert self.graphs and isinstance(batch.layout, VarlenLayout)
        if _suits_a_graph(batch):
            self.graphs.record(self._body_on, batch.ids, batch.depths, batch.layout)

    def drop_graphs(self) -> None:
        self.graphs = None
        self.take(replace(self.backend, captured=False))

    def _body_on(self, ids: torch.Tensor, depths: torch.Tensor, layout: Layout) -> torch.Tensor:
        return self.body(ids, depths, layout.bind)

    def probe(self, batch: Batch) -> torch.Tensor:
        """[parts]: a loss that depends on all that the network computes, for the guard to compare."""
        raise NotImplementedError

    def probed(self, examples: Sequence[Example]) -> torch.Tensor:
        return self(type(self).probe, self.lay_out(examples))


def _suits_a_graph(batch: Batch) -> bool:
    """A graph knows nothing of rotary scales or images, and a batch with either is not bound by launches."""
    return not any(batch.scales) and not batch.has_images


def _attending(module: nn.Module, ids: torch.Tensor, bind: attention.Bind, **inputs: object) -> Any:
    with attention.attending(bind):
        return module(input_ids=ids, attention_mask=torch.ones_like(ids), **inputs)


class LanguageNetwork(Network):
    """A model that predicts tokens."""

    def predict(self, batch: Batch) -> Predictions:
        raise NotImplementedError

    def logprobs(self, batch: Batch, temperature: float = 1.0) -> torch.Tensor:
        """[targets], computed inside the network's own call, where sharded weights are gathered."""
        return self(lambda network, batch: network.predict(batch).logprobs(temperature), batch)

    def probe(self, batch: Batch) -> torch.Tensor:
        return -batch.sum_by_part(self.predict(batch).logprobs())


N = TypeVar("N", bound=Network)
