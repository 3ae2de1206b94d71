"""A `transformers` model as objectives see it: batches in, predictions out, on the fast or the plain path."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, ClassVar, Literal, Self, TypeVar

import numpy as np
import torch
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from tunery.core.types import Example
from tunery.devices.brands import Device
from tunery.models import attention
from tunery.models.batch import Batch
from tunery.models.blockwise import BlockwiseAttention
from tunery.models.flex import FlexAttention
from tunery.models.head import Squash, head_logprobs
from tunery.models.kernels import Forward, lean_forwards
from tunery.models.loading import has_dropout
from tunery.models.predictions import Predictions

T = TypeVar("T")
Path = Literal["flex", "blockwise", "plain"]
"""The first two run without padding; the plain path is the stock model on padded rows."""


class Network(nn.Module):
    """What all kinds of model have in common. It starts on the plain path; the guard opens a fast one."""

    auto_class: ClassVar[Any]
    lora_task: ClassVar[str]
    causal: bool = False
    fast: ClassVar[bool] = True
    """Whether this kind of model can run without padding."""

    def __init__(self, model: nn.Module, device: Device) -> None:
        super().__init__()
        self.model = model
        self.device = device
        self.path: Path = "plain"
        self.share_prefixes = True
        self.dropout = has_dropout(model)
        self.blocks: list[Any] = [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]
        self._lean: dict[nn.Module, Forward] | None = None
        self._stock_attention = self.stock.config._attn_implementation

    @property
    def stock(self) -> PreTrainedModel:
        """The `transformers` model itself, with any LoRA layers inside it."""
        model: Any = self.model
        return model.get_base_model() if hasattr(model, "get_base_model") else model

    @property
    def float32_layers(self) -> frozenset[str]:
        """The layers that the model's authors keep out of a 16-bit type."""
        loose = self.stock._keep_in_fp32_modules if self.device.precision == "fp16" else None
        return frozenset([*(self.stock._keep_in_fp32_modules_strict or ()), *(loose or ())])

    def forward(self, function: Callable[[Any, Batch], T], batch: Batch) -> T:
        """Objectives run inside this call, so hooks on the network cover every head that they use."""
        return function(self, batch)

    def take(self, path: Path) -> None:
        self.path = path
        self.stock.config._attn_implementation = self._stock_attention if path == "plain" else attention.NAME
        if self._lean is None and path != "plain":
            self._lean = lean_forwards(self.model)
        for module, forward in (self._lean or {}).items():
            vars(module).pop("forward", None)
            if path != "plain":
                module.forward = forward
        embeddings = self.stock.get_input_embeddings()
        if isinstance(embeddings, nn.Embedding):  # only the rows that were used get a gradient
            embeddings.sparse = (
                path != "plain" and embeddings.weight.is_cpu and hasattr(embeddings.weight, "master")
            )

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.take(self.path)  # the `kernels` package resets layers' forward passes on a change of mode
        return self

    @contextmanager
    def taking(self, path: Path) -> Iterator[None]:
        before = self.path
        self.take(path)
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

    def checkpoint_layers(self, count: int) -> None:
        """The first `count` blocks keep only their input, and run again in the backward pass."""
        for index, block in enumerate(self.blocks):
            block.gradient_checkpointing = index < count
            block._gradient_checkpointing_func = partial(
                torch.utils.checkpoint.checkpoint, use_reentrant=False
            )

    def compile_blocks(self) -> None:
        """The blocks share their code, so it is compiled once, and for any number of tokens."""
        with self.taking("plain"):  # the compiler fuses the stock layers, and would take ours one by one
            self._lean = {}
        torch._dynamo.config.suppress_errors = True  # what does not compile runs as it is, with a warning
        for block in self.blocks:
            block.compile(dynamic=True)

    @property
    def sharing(self) -> bool:
        return (
            self.path != "plain"
            and self.causal
            and self.share_prefixes
            and not (self.dropout and self.training)
        )

    def lay_out(self, examples: Sequence[Example]) -> Batch:
        return Batch(examples, self.device.put, share=self.sharing)

    def run(self, module: nn.Module, batch: Batch, **inputs: Any) -> Any:
        """Call `module`, the model or its body, on the batch as the current path lays it out."""
        if self.path == "plain":
            padding = getattr(self.stock.config.get_text_config(), "pad_token_id", None) or 0
            mask = batch.padded([np.ones_like(ids) for ids in batch.inputs])
            return module(
                input_ids=batch.padded(batch.inputs, max(padding, 0)), attention_mask=mask, **inputs
            )
        kind = FlexAttention if self.path == "flex" else BlockwiseAttention
        ids = batch.packed(batch.inputs)
        with attention.attending(partial(kind, batch, self.device.dtype)):
            inputs = {"position_ids": batch.depths, **inputs}
            return module(input_ids=ids, attention_mask=torch.ones_like(ids), **inputs)

    def probe(self, batch: Batch) -> torch.Tensor:
        """[parts]: a loss that depends on all that the network computes, for the guard to compare."""
        raise NotImplementedError


class CausalNetwork(Network):
    auto_class = AutoModelForCausalLM
    lora_task = "CAUSAL_LM"
    causal = True

    def lay_out(self, examples: Sequence[Example]) -> Batch:
        return Batch(examples, self.device.put, share=self.sharing, trim=True)

    def predict(self, batch: Batch) -> Predictions:
        vocabulary = self.stock.config.get_text_config().vocab_size
        if self.path == "plain":
            output = self.run(self.stock, batch, use_cache=False, output_hidden_states=True)
            where = (
                batch.part_of_target,
                batch.at_targets([np.arange(len(p.ids)) for p in batch.parts], shift=1),
            )
            logits = output.logits[where]
            return Predictions(output.hidden_states[-1][where], batch.labels, logits.__getitem__, vocabulary)
        states = self.run(self.stock.base_model, batch, use_cache=False)[0][0]
        hidden = states.index_select(
            0, batch.at_targets([branch.places for branch in batch.branches], shift=1)
        )
        layer, fused = self.stock.get_output_embeddings(), None
        if type(layer) is nn.Linear and layer.bias is None:
            fused = partial(head_logprobs, hidden, layer.weight, batch.labels, self.squash)
        return Predictions(
            hidden, batch.labels, lambda targets: self.head(hidden[targets]), vocabulary, fused
        )

    @cached_property
    def squash(self) -> Squash:
        config = self.stock.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        return Squash(scale, getattr(config, "final_logit_softcapping", None))

    def head(self, hidden: torch.Tensor) -> torch.Tensor:
        """Hidden states to logits."""
        return self.squash(self.stock.get_output_embeddings()(hidden))

    def probe(self, batch: Batch) -> torch.Tensor:
        return -batch.sum_by_part(self.predict(batch).logprobs())
