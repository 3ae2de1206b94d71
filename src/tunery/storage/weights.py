"""A model's weights in the files that `transformers` writes, with only one block in memory at a time."""

import copy
import json
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from io import BufferedWriter
from pathlib import Path
from typing import Any

import torch

from tunery.core.types import PreTrainedModel
from tunery.storage.damage import PARTS, WEIGHTS
from tunery.storage.parts import InParts, read_parts
from tunery.storage.tensor_files import chunks, write_header

_LARGEST_FILE = 50 * 10**9
"""As in `save_pretrained`."""


def write_weights(
    folder: Path, shapes: Mapping[str, torch.Tensor], values: Iterable[tuple[str, torch.Tensor]]
) -> None:
    """`values` may come in any order."""
    groups: list[dict[str, torch.Tensor]] = []
    room = -1
    for name, tensor in shapes.items():
        if tensor.nbytes > room:
            groups.append({})
            room = _LARGEST_FILE
        groups[-1][name], room = tensor, room - tensor.nbytes
    numbered = [f"model-{number + 1:05}-of-{len(groups):05}.safetensors" for number in range(len(groups))]
    files = dict(zip(numbered if len(groups) > 1 else ["model.safetensors"], groups, strict=True))
    with ExitStack() as stack:
        places: dict[str, tuple[BufferedWriter, int]] = {}
        for name, group in files.items():
            file = stack.enter_context((folder / name).open("wb"))
            places |= {key: (file, start) for key, start in write_header(file, group).items()}
        for name, tensor in values:
            file, start = places.pop(name)
            file.seek(start)
            file.writelines(chunks(tensor))
        assert not places
    if len(files) > 1:
        index = {
            "metadata": {"total_size": sum(tensor.nbytes for tensor in shapes.values())},
            "weight_map": {key: name for name, group in files.items() for key in group},
        }
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")


def has_parts(folder: Path) -> bool:
    """Whether a model's weights are in the parts that a sharded run writes."""
    return (folder / WEIGHTS / PARTS).is_file()


def join_parts(folder: Path, outline: PreTrainedModel) -> None:
    """Make an ordinary model of a copy of a checkpoint. Its weights get their original names and forms."""
    from transformers.core_model_loading import revert_weight_conversion  # it takes seconds to import

    stored, model, own = read_parts(folder / WEIGHTS), copy.copy(outline), outline.state_dict()
    use_conversions(model, stored.conversions)
    blocks = defaultdict(list)
    for name in stored.tensors:
        blocks[re.match(r"(.*?\.\d+\.)?", name)[0]].append(name)  # type: ignore[index]

    def published(read: Callable[[InParts], torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
        for names in blocks.values():
            yield from ((name, read(stored.tensors[name])) for name in names if name not in own)  # carried
            block = {name: read(stored.tensors[name]) for name in names if name in own}
            yield from revert_weight_conversion(model, block).items()
            del block

    shapes = dict(published(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")))
    write_weights(folder, shapes, published(lambda tensor: tensor[...]))
    shutil.rmtree(folder / WEIGHTS)


def conversions_of(model: PreTrainedModel) -> list[str] | None:
    """What `from_pretrained` did to the weights, such as stacking experts, and `save_pretrained` undoes."""
    rules = getattr(model, "_weight_conversions", None)
    return None if rules is None else [_describe(rule) for rule in rules]


def use_conversions(model: PreTrainedModel, conversions: list[str] | None) -> None:
    from transformers.conversion_mapping import get_model_conversion_mapping

    used = [rule for rule in get_model_conversion_mapping(model) if _describe(rule) in (conversions or ())]
    model._weight_conversions = None if conversions is None else used


def _describe(rule: Any) -> str:
    return f"{rule.scope_prefix or ''}:{'|'.join(rule.source_patterns)}"
