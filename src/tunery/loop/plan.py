"""Fitting a job into memory: how many tokens in a micro-batch, and how many layers to checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tunery.core.console import size
from tunery.core.errors import TrainingError
from tunery.core.types import Example, Tokens
from tunery.devices.device import Device
from tunery.loop.moments import embedding_tables
from tunery.loop.splitting import example_tokens
from tunery.models.backends import Varlen
from tunery.models.batch import grow_tree
from tunery.models.networks.network import LanguageNetwork, Network
from tunery.models.networks.teacher import Teacher
from tunery.models.weights.masters import Weights
from tunery.sampling.cache import token_bytes
from tunery.settings.recipe import Recipe

_FRAGMENTATION = 1.15
_HEADROOM = 0.75
"""The share of the available memory that is planned for, as a long row can fragment the heap by a third."""
_LIBRARIES = 150e6
"""What kernels and their caches add once training runs."""
_PROBE_TOKENS = 32
_HOST_SHARE = 0.4
"""Of the host's free memory. Pinned buffers are rounded up to powers of two."""


class Saved(NamedTuple):
    """The bytes that a forward pass keeps for the backward pass."""

    per_token: float
    per_pass: float


@dataclass(frozen=True)
class Plan:
    micro_batch_tokens: int
    layers: int = 0
    room: float = float("inf")
    """The bytes that activations may take."""
    fixed: float = 0
    """The bytes in use whatever the batch: weights, gradients, the optimizer, a chunk of logits."""
    layer_bytes: float = 0
    """What one token keeps in one layer; `input_bytes` if the layer is checkpointed."""
    input_bytes: float = 0
    other_bytes: float = 0
    longest: int = 0
    host_room: float = 0
    """The bytes of the host's memory in which checkpointed layers' inputs may wait."""
    sampling: float = 0
    """The bytes that decoding takes. It runs between steps, in the memory that activations leave."""
    optimizer: float = 0
    """The optimizer's part of `fixed`."""
    heap: bool = False
    """Whether activations lie in the host's heap, which never shrinks."""
    busiest: int = 0
    """The largest micro-batch of a few sampled steps, in tokens. Even splits seldom fill the budget."""

    def activations(self, tokens: int, checkpointed: int) -> float:
        # The backward pass works on one more layer's worth, and a checkpointed layer is rebuilt beside that.
        kept = self.layers - checkpointed + 1 + bool(checkpointed)
        per_token = kept * self.layer_bytes + checkpointed * self.input_bytes + self.other_bytes
        return _FRAGMENTATION * tokens * per_token

    def checkpointed(self, tokens: int) -> int:
        """The fewest layers to checkpoint for a micro-batch of this size to fit."""
        return next((n for n in range(self.layers) if self.activations(tokens, n) <= self.room), self.layers)

    def offloads(self, tokens: int) -> bool:
        """The last resort, as it costs two copies of each layer's input."""
        return self.activations(tokens, self.layers) > self.room and self.offloadable(tokens) > 0

    def offloadable(self, tokens: int) -> float:
        inputs = _FRAGMENTATION * tokens * self.layers * self.input_bytes
        return inputs if inputs <= self.host_room else 0

    @property
    def largest(self) -> int:
        return max(self.micro_batch_tokens, self.longest)

    @property
    def fullest(self) -> int:
        return max(self.busiest or self.micro_batch_tokens, self.longest)

    @property
    def kept(self) -> float:
        """What the fullest micro-batch is expected to take, without the margin that it is planned with."""
        tokens = self.fullest
        planned = self.activations(tokens, self.checkpointed(tokens))
        planned -= self.offloads(tokens) * self.offloadable(tokens)
        if self.heap and self.checkpointed(tokens):  # layers that are built again leave holes in it
            return max(planned, min(planned, self.room) / _HEADROOM)
        return planned / _FRAGMENTATION

    @property
    def least(self) -> float:
        """The activations of the longest example, with all done that can make them fewer."""
        return self.activations(self.longest, self.layers) - self.offloadable(self.longest)

    @property
    def peak(self) -> float:
        return self.fixed + max(self.sampling, self.kept)

    def describe(self) -> str:
        layers = f"gradient checkpointing on {self.checkpointed(self.largest)} of {self.layers} layers"
        where = " with activations offloaded to the host" * self.offloads(self.largest)
        return f"micro-batches of up to {self.micro_batch_tokens:,} tokens, {layers}{where}"


def ceiling(recipe: Recipe, device: Device) -> float:
    """The most memory that this process may come to use."""
    free = device.used_memory() + 0.95 * device.free_memory()
    return min(free, recipe.memory or free)


def embedding_count(model: torch.nn.Module) -> int:
    return sum(table.numel() for table in embedding_tables(model))


def _state_bytes(parameters: int, embeddings: int, recipe: Recipe) -> int:
    """The optimizer's, for `parameters` of which `embeddings` are in embedding tables."""
    return 8 * parameters if recipe.optimizer == "adamw" else 2 * parameters + 6 * embeddings


def weight_bytes(parameters: int, recipe: Recipe, device: Device, embeddings: int = 0) -> float:
    """What a model's weights take while it trains, with their gradients and the optimizer's state."""
    width = device.dtype.itemsize
    if recipe.lora:
        return parameters * (0.7 if recipe.quantize else width)
    return parameters * (8 + (width if width < 4 else 0)) + _state_bytes(parameters, embeddings, recipe)


def refuse_if_too_big(
    parameters: int,
    recipe: Recipe,
    device: Device,
    others: float,
    activations: float = 0,
    embeddings: int = 0,
) -> None:
    """Raise unless the weights fit beside `others`, naming the settings under which they would."""
    limit = ceiling(recipe, device)
    own = weight_bytes(parameters, recipe, device, embeddings)
    need = others + activations + own
    if need <= limit:
        return
    leaner: dict[str, dict[str, Any]] = {
        "--optimizer adamw8bit": {"optimizer": "adamw8bit"},
        "LoRA (--lora.rank 16)": {"lora": recipe.lora or True},
        "4-bit LoRA (--lora.rank 16 --quantize 4bit)": {"lora": recipe.lora or True, "quantize": "4bit"},
    }
    needs = {
        name: need - own + weight_bytes(parameters, recipe.model_copy(update=change), device, embeddings)
        for name, change in leaner.items()
    }
    ways = [f"{name} needs about {size(value)}" for name, value in needs.items() if value <= limit]
    if need - 0.9 * activations < limit:
        ways.append(
            f"a shorter --max-length, about {(1 - (need - limit) / activations):.0%} of the longest row"
        )
    source = "--memory allows" if limit == recipe.memory else f"{device.name()} has"
    raise TrainingError(
        f"This job needs {'about' if activations else 'at least'} {size(need)}, and {source} {size(limit)}. "
        + (f"What would fit: {'; '.join(ways)}." if ways else "Not even 4-bit LoRA would fit.")
        + " Or use a smaller model, more memory or more devices."
    )


def refuse_unless_it_fits(plan: Plan, network: Network, weights: Weights, recipe: Recipe) -> None:
    device, embeddings = network.device, _trained_embeddings(network, weights)
    parameters = network.stock.num_parameters() // (device.team.size if weights.gathered_bytes else 1)
    others = plan.fixed - weight_bytes(parameters, recipe, device, embeddings)
    refuse_if_too_big(parameters, recipe, device, others, plan.least, embeddings)


def _trained_embeddings(network: Network, weights: Weights) -> int:
    return sum(table.numel() for table in embedding_tables(network) & {*weights.parameters.values()})


def make_plan(
    network: Network,
    weights: Weights,
    recipe: Recipe,
    saved: Saved,
    sample: Sequence[Example],
    longest: Example,
    teacher: Teacher | None = None,
) -> Plan:
    """`sample` is one step's examples. It reads only shapes and the device's memory counters."""
    device, config = network.device, network.stock.config.get_text_config()
    width, layers = device.dtype.itemsize, max(1, len(network.blocks))
    stream = 4 if network.backend.wide else width
    heads, depth = getattr(config, "num_attention_heads", 1), max(map(len, longest.parts))
    vocabulary, hidden = network.stock.get_input_embeddings().weight.shape
    layer_bytes = saved.per_token / layers
    tokens = example_tokens(network, longest)
    step_tokens = sum(example.tokens for example in sample)
    targets = sum(int(np.count_nonzero(part.weights)) for example in sample for part in example.parts)
    backend, logits = network.backend, vocabulary if isinstance(network, LanguageNetwork) else 0
    if not backend.packed:
        other_bytes, scratch = 3.0 * logits * width, 0.0
        if config._attn_implementation == "eager":
            layer_bytes += heads * depth * (4 + width)
    else:
        kept, scratch = backend.attention_bytes(heads, depth, width)
        layer_bytes += kept
    if backend.packed or backend.fused_head:
        other_bytes = 2.0 * hidden * stream
        trained = getattr(network.stock.get_output_embeddings(), "weight", torch.empty(0)).requires_grad
        scratch += backend.head_bytes(device, max(targets, tokens) * logits, trained)
    if teacher:  # its weights are among what is in use
        scratch = max(scratch, teacher.head.most_bytes(step_tokens * vocabulary, trained=not recipe.lora))
        other_bytes += teacher.token_bytes
    weights.zero_gradient()  # so that the gradient is among what is in use
    device.release_memory()
    optimizer = _state_bytes(weights.held, _trained_embeddings(network, weights), recipe)
    fixed = device.used_memory() + _LIBRARIES + scratch + optimizer + weights.gathered_bytes + saved.per_pass
    room = _HEADROOM * (ceiling(recipe, device) - fixed)
    plan = Plan(0, len(network.blocks), room, fixed, layer_bytes, hidden * stream, other_bytes, tokens)
    plan = replace(plan, host_room=_HOST_SHARE * device.host_memory())
    plan = replace(plan, optimizer=optimizer, heap=device.kind == "cpu")
    branches = grow_tree([part.ids for example in sample for part in example.parts], network.sharing)
    prefix = max(branch.shared for branch in branches)
    distinct = step_tokens - sum(branch.shared for branch in branches)
    if isinstance(backend, Varlen):  # one layer at a time has each branch's own copy of the shared keys
        gathered = 4 * token_bytes(network) / layers * (step_tokens - distinct) / distinct
        plan = replace(plan, other_bytes=other_bytes + gathered)
    # Each micro-batch adds to the whole gradient. An adapter's is tiny, so half the size is as fast.
    wanted = min(device.micro_batch_tokens // (2 if recipe.lora else 1) + prefix, max(1.3 * distinct, 256))
    # Smaller micro-batches cost less than checkpointing, unless each would compute a long prefix again.
    fitting = max(room / plan.activations(1, 0), min(2 * prefix, room / plan.activations(1, plan.layers)))
    return replace(plan, micro_batch_tokens=recipe.micro_batch_tokens or max(1, int(min(wanted, fitting))))


def measure_saved(network: Network) -> Saved:
    """On a few tokens, whatever the model."""
    vocabulary = len(network.stock.get_input_embeddings().weight)
    kept, tokens = _saved_on(network, vocabulary, _PROBE_TOKENS)
    if not any(hasattr(layer, "parameter_name") for layer in network.modules()):
        return Saved(kept / tokens, 0)
    # An adapter on experts keeps copies of its factors, which outweigh the activations of a few tokens.
    more, longer = _saved_on(network, vocabulary, tokens + _PROBE_TOKENS)
    per_token = (more - kept) / (longer - tokens)
    return Saved(per_token, max(0, kept - per_token * tokens))


def _saved_on(network: Network, vocabulary: int, length: int) -> tuple[int, int]:
    """The bytes for one sequence, less the output head's, and the tokens of its row."""
    ids = np.arange(length, dtype=np.int32) + 8
    example = Example((Tokens(ids, (ids == ids[-1]).astype(np.float32)),))
    saved: dict[StorageWeakRef, int] = {}  # weak, so that the pass itself keeps nothing

    def note(tensor: torch.Tensor) -> None:
        if tensor.shape[-1:] != (vocabulary,):
            saved[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()

    batch = network.lay_out([example])
    with torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing):
        network(type(network).probe, batch)
    for parameter in network.parameters():
        if not hasattr(parameter, "to_local"):  # a shard has no storage of its own, and is never saved
            saved.pop(StorageWeakRef(parameter.untyped_storage()), None)
    tokens = batch.layout.length if batch.layout else length
    return sum(saved.values()), tokens
