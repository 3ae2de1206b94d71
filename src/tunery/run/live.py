"""Scoring a caller's live model without changing it."""

import copy
import hashlib

import torch
from torch import nn
from transformers import PreTrainedModel

from tunery.core.errors import SettingError


def borrowed(model: object) -> nn.Module:
    """A twin with layers and a config of its own, over the same weights, which scoring never writes to."""
    if not isinstance(model, nn.Module) or not isinstance(stock := stock_of(model), PreTrainedModel):
        raise SettingError(
            f"{model!r:.60} is not a run folder, a model's folder, a hub id or a transformers model."
        )
    if stock is not model and model.active_peft_config.is_prompt_learning:  # type: ignore[union-attr]
        raise SettingError("model: this live model learned a soft prompt, which cannot be scored. Use LoRA.")
    # Quantized weights are of other classes, which know how to copy themselves.
    views = {id(p): nn.Parameter(p.detach(), False) for p in model.parameters() if type(p) is nn.Parameter}
    twin = copy.deepcopy(model, views)
    stock_of(twin).config.architectures = [type(stock).__name__]  # it still names the checkpoint's class
    return twin


def stock_of(model: nn.Module) -> PreTrainedModel:
    return getattr(model, "get_base_model", lambda: model)()


def weights_digest(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for weight in model.state_dict().values():
        digest.update(weight.cpu().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()
