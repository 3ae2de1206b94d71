"""`image_size`, written into the processor's files, so that inference sees images as training did."""

import json
from typing import TYPE_CHECKING

from tunery.core.console import warn
from tunery.core.types import Tokenizer
from tunery.data.images.processor import IMAGES, WHOLE, find_processor

if TYPE_CHECKING:
    from transformers import BaseImageProcessor

_GEMMA_BUDGETS = (70, 140, 280, 560, 1120)


def cap_images(tokenizer: Tokenizer, side: int) -> None:
    """Change the files that ride along with `tokenizer`. A lower cap of their own stays."""
    if (processor := find_processor(tokenizer)) is None:
        return
    if not (changes := _capped(processor.stock.image_processor, side)):
        warn("image_size does nothing, as this model's processor has sizes of its own that cannot be capped.")
        return
    files = dict(processor.files)
    for name in files.keys() & {WHOLE, IMAGES}:
        content = json.loads(files[name])
        if (settings := content if name == IMAGES else content.get("image_processor")) is not None:
            for older in ("min_pixels", "max_pixels"):  # they would win over `size`
                settings.pop(older, None)
            settings.update(changes)
            files[name] = json.dumps(content, indent=2).encode()
    tokenizer.processor_files = files


def _capped(images: "BaseImageProcessor", side: int) -> dict[str, object]:
    if hasattr(images, "max_soft_tokens"):
        tokens = min(images.max_soft_tokens, (side / images.patch_size / images.pooling_kernel_size) ** 2)
        return {"max_soft_tokens": max(n for n in _GEMMA_BUDGETS if n <= max(tokens, _GEMMA_BUDGETS[0]))}
    size = dict(images.size or {})
    if "longest_edge" not in size:
        return {}
    if tile := dict(getattr(images, "max_image_size", None) or {}).get("longest_edge"):
        side = max(side // tile, 1) * tile  # it would scale a part of a tile up to a whole one
    counts_pixels = hasattr(images, "merge_size") and "shortest_edge" in size  # as Qwen's two "edges" do
    return {"size": {edge: min(value, side**2 if counts_pixels else side) for edge, value in size.items()}}
