"""Which layers a new LoRA adapter targets, which train in full or by row, and which it must leave alone."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn
from transformers import PreTrainedModel

from tunery.core.errors import SettingError
from tunery.models.loading.experts import named_stacks
from tunery.models.loading.vocabulary import other_tables
from tunery.settings.model import Lora

MAMBAS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")


class Trained(NamedTuple):
    adapted: list[str] | str | None
    whole: list[str]
    rows: dict[str, list[int]]
    """The tokens whose rows train, by layer."""


def check_names(model: PreTrainedModel, lora: Lora, resumed: bool) -> None:
    """Each name must find a layer, and a new adapter must be one that can be merged."""
    read = _read_directly(model)
    for target in lora.targets or []:
        # A block of layers cannot be adapted as one.
        found = {name: m for name, m in _named(model, target).items() if list(m.parameters(recurse=False))}
        if not resumed and any(getattr(m, "groups", 1) > 1 or name in read for name, m in found.items()):
            raise SettingError(
                f"lora.targets: an adapter on '{target}' could not be merged. Leave it out, "
                "or train a convolution in full with --lora.train."
            )
        if target != "all-linear" and not (found or named_stacks(model, target)):
            raise _no_such_layer(model, "targets", target)
    for target in lora.train:
        if target != "all-linear" and not _named(model, target):
            raise _no_such_layer(model, "train", target)


def trained_layers(model: PreTrainedModel, lora: Lora, tokens: list[int]) -> Trained:
    """The recipe's layers, and what it takes for the embeddings and the head to learn the new `tokens`."""
    names = {module: name for name, module in model.named_modules()}
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    tied = head is not None and head.weight is embeddings.weight
    layers = [names[layer] for layer in (embeddings, head) if layer is not None]
    whole = list(lora.train)
    by_row = [layer for layer in layers if not layer.endswith(tuple(whole))] if tokens else []
    if tied and len(by_row) == 1:  # PEFT cannot train rows of a layer whose twin trains in full
        whole.append(by_row.pop())
    rows = dict.fromkeys(by_row[:1] if tied else by_row, tokens)  # a tied head follows the embeddings
    targets = lora.targets
    if adapted := [layer for layer in rows if layer.endswith(tuple(targets or ()))]:
        # An adapter reaches every row of its layer, and PEFT does not put both on one.
        rows = {layer: tokens for layer in rows if layer not in adapted}
        targets = [*(targets or ()), *by_row[1:] * tied]
    return Trained("all-linear" if _is_everywhere(lora) else targets, whole, rows)


def excluded_layers(model: PreTrainedModel, lora: Lora, saved: dict[str, Any] | None) -> list[str]:
    # Some routers of experts are linear layers by class alone: they return the experts that they chose.
    found = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and type(module).__name__.endswith("Router")
    ]
    found += [n for n in _read_directly(model) if not saved or n in (saved.get("exclude_modules") or ())]
    if _is_everywhere(lora) and model.config.model_type in MAMBAS:  # PEFT refuses it in these models
        found.append("out_proj")
    return found


def _is_everywhere(lora: Lora) -> bool:
    return lora.targets in (None, ["all-linear"])


def _named(model: PreTrainedModel, target: str) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules() if f".{name}".endswith(f".{target}")}


def _read_directly(model: PreTrainedModel) -> list[str]:
    """A Mamba 1 mixer reads this layer's weight itself, past any adapter."""
    return [f"{name}.dt_proj" for name, module in model.named_modules() if hasattr(module, "x_proj")]


def _no_such_layer(model: PreTrainedModel, setting: str, target: str) -> SettingError:
    leaves = {name.rpartition(".")[2] for name, module in model.named_modules() if hasattr(module, "weight")}
    return SettingError(
        f"lora.{setting}: the model has no layer '{target}'. It has {', '.join(sorted(leaves))}."
    )


def other_rows(
    model: PreTrainedModel, tokens: list[int], lora: Lora, saved: dict[str, Any] | None
) -> dict[str, list[int]]:
    """The rows to train in the tables beside the input's. A checkpoint's config, `saved`, has chosen them."""
    tables = other_tables(model)
    if saved:
        return {
            name: ids for name, ids in (saved.get("trainable_token_indices") or {}).items() if name in tables
        }
    named = (*(lora.targets or ()), *lora.train)
    rows = {name: [token for token in tokens if token < len(table.weight)] for name, table in tables.items()}
    return {name: ids for name, ids in rows.items() if ids and not name.endswith(named)}


def look_rows_up(model: nn.Module, tables: Iterable[str]) -> None:
    for name in tables:
        layer: Any = model.get_submodule(name).token_adapter
        ids = torch.tensor(layer.token_indices["default"], device=layer.base_layer.weight.device)
        layer.register_buffer("ids", ids, persistent=False)
        layer.__class__ = _LookedUp


class _LookedUp(TrainableTokensLayer):
    """PEFT copies the table in each pass, and forms its whole gradient. It is half of a small Gemma 4."""

    def forward(self, tokens: Tensor) -> Tensor:
        found = self.base_layer(tokens)
        if self.disable_adapters or self.merged:
            return found
        trained, place = (tokens[..., None] == self.ids).max(-1)
        rows = nn.functional.embedding(place, self.trainable_tokens_delta["default"]).to(found.dtype)
        return torch.where(trained[..., None], rows * self.base_layer.embed_scale.to(found.dtype), found)
