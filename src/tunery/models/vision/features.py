"""From an image's key to the embeddings that take the place of its placeholders.

Images go through the vision encoder one at a time, so their features do not depend on the batch, nor on
whether they come from the cache.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from inspect import signature

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling

from tunery.core.images import Album
from tunery.core.types import PreTrainedModel
from tunery.devices.device import Device
from tunery.models.loading.senses import projectors
from tunery.models.vision.cache import Encoded, TowerCache

GRID = "image_grid_thw"


class Features:
    """`body` is the model without its head. Without a `cache`, the vision encoder trains."""

    def __init__(
        self, body: PreTrainedModel, device: Device, album: Album, room: float, cache: TowerCache | None
    ) -> None:
        self.body, self.device, self.album, self.room, self.cache = body, device, album, room, cache
        self._projectors = projectors(body)
        self._grids: dict[int, Tensor] = {}
        self._listed = True

    def prefetch(self, keys: Iterable[int]) -> None:
        self.album.prefetch(key for key in keys if self.cache is None or key not in self.cache)

    def grid(self, key: int) -> Tensor:
        """[1, 3]: the image's frames, rows and columns of patches, for models that count positions so."""
        return self._grids[key] if key in self._grids else self.album.inputs(key)[GRID]

    def of(self, keys: Sequence[int]) -> BaseModelOutputWithPooling:
        """As the model's own `get_image_features` would give them. An image that comes twice is run once."""
        found = {key: self._levels(key) for key in dict.fromkeys(keys)}
        first, *deeper = ([*level] for level in zip(*(found[key] for key in keys), strict=True))
        output = BaseModelOutputWithPooling(pooler_output=first if self._listed else torch.cat(first)[None])
        output.deepstack_features = deeper
        return output

    def _levels(self, key: int) -> Tensor:
        """[levels, placeholders, hidden]. Qwen3-VL adds further levels to its first layers' outputs."""
        if self.cache is None:
            return self._stock(key)
        encoded = self.cache.get(key)
        if encoded is None:
            if (encoded := self._record(key)) is None:
                self.cache = None  # what the model does after its projector cannot be replayed from a cache
                return self._stock(key)
            self.cache.put(key, encoded)
        self._listed = encoded.listed
        outputs = [self._projectors[name](self.device.put(states)) for name, states in encoded.calls]
        return _rows(outputs)[self.device.put(encoded.order)]

    def _stock(self, key: int) -> Tensor:
        given = self.album.inputs(key)
        if GRID in given:
            self._grids[key] = given[GRID]
        levels, self._listed = stock_features(self.body, given, self.device.dtype, self.device.put)
        return levels

    @torch.no_grad()
    def _record(self, key: int) -> Encoded | None:
        """None unless the features are the projectors' rows, in some order."""
        calls: list[tuple[str, Tensor]] = []
        outputs: list[Tensor] = []
        generator = torch.Generator(self.device.torch)

        def note(
            name: str, _: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], made: Tensor
        ) -> Tensor:
            calls.extend((name, states.cpu()) for states in (*args, *kwargs.values()))
            # Each row holds its number, in two digits that bf16 keeps exact. Noise shows any change to it.
            rows = torch.empty_like(made).flatten(0, -2).normal_(generator=generator)
            numbers = sum(map(len, outputs)) + torch.arange(len(rows), device=rows.device)
            rows[:, 0], rows[:, 1] = numbers // 256, numbers % 256
            outputs.append(rows)
            return rows.view(made.shape)

        with ExitStack() as stack:
            for name, layer in self._projectors.items():
                stack.enter_context(layer.register_forward_hook(partial(note, name), with_kwargs=True))
                stack.callback(layer.train, layer.training)
                layer.eval()  # or an adapter's dropout would draw numbers only when the cache lacks the image
            levels = self._stock(key)
        if not outputs or len(calls) != len(outputs) or any(x.shape[-1] != levels.shape[-1] for x in outputs):
            return None
        rows = torch.cat(outputs)
        order = (256 * levels[..., 0].long() + levels[..., 1].long()).clamp(0, len(rows) - 1)
        return Encoded(calls, order.cpu(), self._listed) if torch.equal(rows[order], levels) else None


def stock_features(
    body: PreTrainedModel, given: Mapping[str, Tensor], dtype: torch.dtype, put: Callable[[Tensor], Tensor]
) -> tuple[Tensor, bool]:
    """[levels, placeholders, hidden] of one image's tensors, and whether the model lists its features."""
    inputs = {
        name: put(value.to(dtype) if value.is_floating_point() else value)
        for name, value in given.items()
        if name in signature(body.get_image_features).parameters
    }
    output = body.get_image_features(**inputs, return_dict=True)
    levels = (output.pooler_output, *output.get("deepstack_features", ()))
    return torch.stack(list(map(_rows, levels))), not isinstance(output.pooler_output, Tensor)


def _rows(features: Iterable[Tensor]) -> Tensor:
    return torch.cat([part.reshape(-1, part.shape[-1]) for part in features])
