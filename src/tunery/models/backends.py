"""The ways to run a micro-batch. A backend changes speed, memory and rounding, never what is computed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

import torch

from tunery.devices.device import Device
from tunery.models.attention import Attention, Rule
from tunery.models.batch import ROW_STEP, Batch, Layout, round_up
from tunery.models.kernels import blockwise, tiled_head
from tunery.models.kernels.flex import FlexLayout
from tunery.models.kernels.head import KEPT_CHUNKS, ChunkedHead, Squash
from tunery.models.kernels.varlen import VarlenLayout

Head = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, Squash, torch.Tensor | None], torch.Tensor]
"""From hidden states, the LM head's weight and labels to the labels' log-probabilities.

The weight's gradient is added straight into the last argument, if there is one.
"""


@dataclass(frozen=True, kw_only=True)
class Backend:
    """The standard `transformers` implementation, on padded rows. Its subclasses run without padding."""

    name: ClassVar[str] = "padded"
    packed: ClassVar[bool] = False
    whole_graphs: ClassVar[bool] = True
    """Whether a block compiles into one graph with this attention in it."""
    tiles_head: ClassVar[bool] = True
    """Whether its head works in tiles on a CPU. A GPU's backends keep their own head there."""

    wide: bool = False
    """Keep the residual stream in float32."""
    compiled: bool = False
    captured: bool = False
    scan: str = "chunks"
    """For layers that carry state: "chunks" or "fla" on the tree, or their own code on "rows"."""
    fused_head: bool = field(default=False, compare=False)
    """On padded rows, our head replaces the model's whole logits, as it always does without padding."""

    def lay_out(self, batch: Batch, device: Device, causal: bool, training: bool) -> Layout | None:
        return None

    def head(self, device: Device) -> Head:
        if self.tiles_head and device.kind == "cpu":
            return tiled_head.head_logprobs
        return ChunkedHead(device.chunk_logits(), self.compiled)

    def head_bytes(self, device: Device, logits: int, trained: bool) -> float:
        """The most that the LM head holds for a micro-batch with this many logits."""
        if self.tiles_head and device.kind == "cpu":
            return min(tiled_head.KEPT_LOGITS, logits) * device.dtype.itemsize
        chunk, width = min(logits, device.chunk_logits()), device.dtype.itemsize
        return (
            chunk * (width + (width if self.compiled else 8))
            + trained * min(logits, KEPT_CHUNKS * chunk) * width
        )

    def attention_bytes(self, heads: int, depth: int, width: int) -> tuple[float, float]:
        """What attention keeps for each token and layer beyond a short row's, and what it takes at once."""
        return 0.0, 0.0


class Packed(Backend):
    packed = True


@dataclass(frozen=True)
class Varlen(Packed):
    tiles_head = False
    kernel: str

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.kernel

    def lay_out(self, batch: Batch, device: Device, causal: bool, training: bool) -> VarlenLayout:
        return VarlenLayout.of(batch, self.kernel, causal, rounded=self.captured and training)


class Flex(Packed):
    tiles_head = False
    name = "flex"

    def lay_out(self, batch: Batch, device: Device, causal: bool, training: bool) -> Layout:
        return FlexLayout.of(batch)


@dataclass(frozen=True)
class _BlockwiseLayout:
    batch: Batch
    dtype: torch.dtype

    @property
    def length(self) -> int:
        return round_up(self.batch.size, ROW_STEP)

    def bind(self, rule: Rule) -> Attention:
        return blockwise.BlockwiseAttention(self.batch, self.dtype, rule)


class Blockwise(Packed):
    whole_graphs = False
    name = "blockwise"

    def lay_out(self, batch: Batch, device: Device, causal: bool, training: bool) -> Layout:
        return _BlockwiseLayout(batch, device.dtype)

    def attention_bytes(self, heads: int, depth: int, width: int) -> tuple[float, float]:
        return heads * min(
            depth, blockwise.KEPT_KEYS
        ) / 2 * width, 3 * heads * blockwise.BLOCK * depth * width


PADDED = Backend()


def backend_named(name: str) -> Backend:
    """One of a device's `attentions`."""
    return {"flex": Flex(), "blockwise": Blockwise()}.get(name) or Varlen(name)
