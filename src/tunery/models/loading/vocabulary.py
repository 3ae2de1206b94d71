"""Rows for new tokens, in every table that is indexed by token."""

import torch
from torch import Tensor, nn

from tunery.core.errors import ModelError
from tunery.core.types import PreTrainedModel
from tunery.storage.models import carried


def other_tables(model: PreTrainedModel) -> dict[str, nn.Embedding]:
    """The embeddings of tokens beside the input's, by name: Gemma 4 and 3n have one for their layers."""
    config = model.config.get_text_config()
    if not getattr(config, "hidden_size_per_layer_input", None):
        return {}
    table = model.get_per_layer_input_embeddings()
    return {name: layer for name, layer in model.named_modules() if layer is table}


@torch.no_grad()
def grow_vocabulary(model: PreTrainedModel, size: int) -> None:
    """A new row is the mean of the others, so it is the same at every load."""
    known = len(model.get_input_embeddings().weight)
    if getattr(getattr(model.config, "audio_config", None), "vocab_offset", size) < size:
        raise ModelError(
            f"new_tokens: {model.config.model_type} reads every id from {known} on as audio, so its "
            "vocabulary cannot grow. Use tokens that its tokenizer has to spare, such as <unused0>."
        )
    lengths = {name: len(table.weight) for name, table in other_tables(model).items()}
    model.resize_token_embeddings(size, mean_resizing=False)
    for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        layer.weight[known:] = _mean(layer.weight[:known])
    for name, table in other_tables(model).items():
        table.weight[lengths[name] : known] = table.weight[0]  # what ids past its end have been given
        table.weight[known:] = _mean(table.weight[: lengths[name]])
    for layer in model.modules():
        for name, ids in list(layer.named_buffers(recurse=False)):
            if ids.dtype == torch.long and _by_token(ids, known):  # DeepSeek V4 routes tokens by a table
                setattr(layer, name, ids[torch.arange(size) % known])
    weights = carried(model).weights
    for name, weight in weights.items():
        if weight.is_floating_point() and _by_token(weight, known) and ("embed" in name or "head" in name):
            weights[name] = torch.cat([weight, _mean(weight).to(weight.dtype).expand(size - known, -1)])


def _by_token(tensor: Tensor, known: int) -> bool:
    return tensor.ndim == 2 and len(tensor) == known


def _mean(rows: Tensor) -> Tensor:
    return rows.mean(0, dtype=torch.float32)
