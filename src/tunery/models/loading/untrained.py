"""Tokens that a base model has rows for but never learned, such as the end of a chat's turn."""

from collections.abc import Collection

import torch
from transformers import PreTrainedModel

_SAMPLED_ROWS = 4096


@torch.no_grad()
def untrained_tokens(model: PreTrainedModel, used: set[int], added: Collection[int]) -> list[int]:
    """Those of `used` whose rows are next to zero, or the same as another `added` token's.

    No adapter can tell such tokens apart, or make the model generate one.
    """
    found: set[int] = set()
    for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        weight = layer.weight
        if not weight.is_floating_point():
            continue
        ids = [token for token in added if token < len(weight)]
        usual = weight[:: len(weight) // _SAMPLED_ROWS + 1].float().norm(dim=1).median()
        rows = weight[ids].float()
        # The input row for padding is zero on purpose.
        for token in used.intersection(ids) - {getattr(layer, "padding_idx", None)}:
            row = weight[token].float()
            alike = int(((rows - row).norm(dim=1) <= 1e-2 * row.norm()).sum())
            if row.norm() < 1e-2 * usual or alike > 1:
                found.add(token)
    return sorted(found)
