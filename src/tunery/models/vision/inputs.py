"""What a model is called with when its ids hold images. Its own code then puts their features in place."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from inspect import signature

import numpy as np
import torch
from torch import Tensor, nn

from tunery.core.images import image_keys
from tunery.core.types import Ids, PreTrainedModel
from tunery.models.batch import Batch, Indices
from tunery.models.vision.features import GRID, Features


def obstacle(body: PreTrainedModel) -> str | None:
    """Why this model cannot be given images, if it cannot."""
    taken = signature(body.forward).parameters
    if "mm_encoder_outputs" not in taken or not hasattr(body, "get_image_features"):
        return "does not insert image features among its tokens"
    if "token_type_ids" in taken and not body.config.model_type.startswith("gemma"):
        return "uses bidirectional attention on its prompt"
    return None


class Vision:
    def __init__(self, features: Features, sample: Ids | None = None) -> None:
        """`sample` is a row of the data up to the end of its first image, for the guard and the plan."""
        self.features, self.body, self.sample = features, features.body, sample
        config, taken = self.body.config, signature(self.body.forward).parameters
        self._placeholder: int = config.image_token_id
        self._stand_in: int = getattr(config.get_text_config(), "pad_token_id", None) or 0
        self._types = next((name for name in ("mm_token_type_ids", "token_type_ids") if name in taken), None)
        self.has_axes = hasattr(self.body, "get_rope_index")
        """Whether a position has three axes: time, row and column."""
        directions = getattr(config.get_text_config(), "use_bidirectional_attention", None)
        self.two_way = config.model_type == "gemma3" or directions == "vision"
        """Whether an image's tokens all see each other."""

    def plain(self, ids: Tensor) -> Tensor:
        """A placeholder that a policy drew has no image, so the model reads padding in its place."""
        return ids.masked_fill(ids == self._placeholder, self._stand_in).masked_fill(
            ids < 0, self._placeholder
        )

    def padded(self, batch: Batch) -> dict[str, object]:
        """The model finds positions and masks for itself."""
        keys = image_keys(np.concatenate(batch.inputs))
        inputs = self.encoded(keys) | self.types(batch.padded(batch.inputs))
        if self.has_axes:
            inputs[GRID] = self.features.device.put(torch.cat([self.features.grid(key) for key in keys]))
        return inputs

    def packed(self, batch: Batch) -> dict[str, object]:
        row = np.zeros(batch.size, np.int32)
        for branch, ids in zip(batch.branches, batch.inputs, strict=True):
            row[branch.places] = ids
        inputs = self.encoded(image_keys(row))
        if self.has_axes:
            axes = zip(*map(self.positions, batch.inputs), strict=True)
            inputs["position_ids"] = torch.stack([batch.packed(axis) for axis in axes])
        if self.two_way:  # the model's rule looks a token up by its row and position: here, branch and depth
            inputs |= self.types(batch.padded(batch.inputs))
        return inputs

    def encoded(self, keys: Sequence[int]) -> dict[str, object]:
        return {"mm_encoder_outputs": {"image": self.features.of(keys)}}

    def types(self, ids: Tensor) -> dict[str, object]:
        return {self._types: (ids < 0).long()} if self._types else {}

    def positions(self, ids: Ids) -> Indices:
        """[3, tokens]."""
        if not (keys := image_keys(ids)):
            return np.tile(np.arange(len(ids)), (3, 1))
        row, grids = torch.from_numpy(ids).long()[None], torch.cat([self.features.grid(key) for key in keys])
        return self.body.get_rope_index(self.plain(row), **self.types(row), **{GRID: grids})[0][:, 0].numpy()

    def shift(self, ids: Ids) -> int:
        """The position of each token that follows these, less its depth. Three axes need fewer."""
        return int(self.positions(ids).max()) + 1 - len(ids) if self.has_axes else 0


@contextmanager
def text_only(model: nn.Module) -> Iterator[None]:
    """Turn off Gemma 4's image mask, for a batch without images.

    The mask is a table by place in the row. For text it allows nothing, but a depth can lie beyond its end.
    """
    config = getattr(getattr(model, "config", None), "text_config", None)
    if config is None or getattr(config, "use_bidirectional_attention", None) != "vision":
        yield
        return
    config.use_bidirectional_attention = None
    try:
        yield
    finally:
        config.use_bidirectional_attention = "vision"
