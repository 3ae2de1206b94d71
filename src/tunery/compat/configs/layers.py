"""The layers that a config adapts or freezes by a rule, as the names that a recipe lists."""

import re
from collections.abc import Callable, Collection

from torch import nn
from transformers import PreTrainedModel

from tunery.core.errors import SettingError

_NESTED = "language_model."
"""A model's layers are under this only where it is loaded with its vision layers."""


def matching(model: PreTrainedModel, pattern: str) -> list[str]:
    """As in PEFT, the pattern must match a layer's whole name."""
    names = [name for name, module in model.named_modules() if hasattr(module, "weight")]
    found = [
        name
        for name in names
        if re.fullmatch(pattern, name) or re.fullmatch(pattern, name.replace("model.", f"model.{_NESTED}", 1))
    ]
    if not found:
        raise SettingError(
            f"lora_target_modules matches no layer. Names look like {names[len(names) // 2]}. "
            "Fix it, or give --lora.targets."
        )
    short = _last_parts(found)
    return short if all(name in found for name in names if name.rpartition(".")[2] in short) else found


def linear(model: PreTrainedModel) -> list[str]:
    """Those of the language model, without its head."""
    head = model.get_output_embeddings()
    layers = model.get_decoder().named_modules()
    return _last_parts([name for name, layer in layers if isinstance(layer, nn.Linear) and layer is not head])


def embeddings(model: PreTrainedModel) -> list[str]:
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    return _last_parts([name for name, layer in model.named_modules() if layer in ends])


def frozen(model: PreTrainedModel, trains: Callable[[str, int], bool]) -> list[str]:
    """The largest parts of the model in which no weight trains."""
    layers = model.config.get_text_config().num_hidden_layers
    weights = list(model.named_parameters(remove_duplicate=False))
    trained = {weight for name, weight in weights if trains(name, layers)}
    if not trained:
        raise SettingError(
            f"The config freezes every parameter. Names look like {weights[len(weights) // 2][0]}."
        )
    busy = {part for name, weight in weights if weight in trained for part in _prefixes(name)}
    idle = (next((part for part in _prefixes(name) if part not in busy), None) for name, _ in weights)
    return list(dict.fromkeys(filter(None, idle)))


def beside_language(model: PreTrainedModel) -> list[str]:
    """A multimodal model's parts, but for its language model and its head."""
    own = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    return frozen(model, lambda name, _: model.get_parameter(name) in own)


def _prefixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]


def _last_parts(names: Collection[str]) -> list[str]:
    return list(dict.fromkeys(name.rpartition(".")[2] for name in names))
