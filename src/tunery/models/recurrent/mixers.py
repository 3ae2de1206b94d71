"""How the layers that carry state, which `transformers` calls mixers, get onto the tree.

A mixer's own code runs, so its projections, gates and norms see each token once. It calls its convolution and
its scan by names that all families share, and under those names it finds ours. A mixer with a scan that we
lack runs whole, on rows gathered from the tree. The guard decides which of the two is right.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.util import find_spec
from types import FunctionType
from typing import Any, Protocol

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map, tree_map_only
from torch.utils.checkpoint import checkpoint

from tunery.core.types import PreTrainedModel
from tunery.devices.device import Device
from tunery.models.kernels.compiling import uncompiled
from tunery.models.recurrent.scan import Scan
from tunery.models.recurrent.tree import Tree

_LEFT_TO_SHARE = 0.1
"""With less of a model's layers' weights outside its mixers, rows gain nothing over padding."""


class Walk(Protocol):
    """Knows which token follows which."""

    def convolve(self, states: Tensor, weight: Tensor) -> Tensor:
        """[tokens, channels] with [width, channels], whose last row is for the token itself."""
        ...

    def scan(self, scan: Scan) -> Tensor:
        """[tokens, heads, value dim]"""
        ...


_walk: ContextVar[Walk | None] = ContextVar("walk")


@contextmanager
def walking(walk: Walk | None) -> Iterator[None]:
    token = _walk.set(walk)
    try:
        yield
    finally:
        _walk.reset(token)


def _current() -> Walk:
    if (walk := _walk.get(None)) is None:
        raise NotImplementedError("its layers carry state from token to token")
    return walk


def find_mixers(model: PreTrainedModel) -> list[nn.Module]:
    """The layers with a depthwise convolution. An audio encoder has those too, and is not looked at."""

    def depthwise(layer: nn.Module) -> bool:
        layer = getattr(layer, "base_layer", getattr(layer, "original_module", layer))  # under PEFT
        return isinstance(layer, nn.Conv1d) and layer.groups == layer.in_channels > 1

    def within(layer: nn.Module) -> list[nn.Module]:
        children = list(layer.children())
        return [layer] if any(map(depthwise, children)) else [m for child in children for m in within(child)]

    return within(model.get_decoder()) if any(map(depthwise, model.modules())) else []


def scan_kernels(mixers: list[nn.Module], blocks: list[nn.Module], device: Device) -> list[str]:
    """The values of `Backend.scan` that are worth a try, the fastest first."""
    if not mixers:
        return ["chunks"]
    inside, total = (sum(p.numel() for m in some for p in m.parameters()) for some in (mixers, blocks))
    fla = device.kind == "cuda" and device.precision != "fp32" and find_spec("fla") is not None
    return [*["fla"] * fla, "chunks", *["rows"] * (inside < (1 - _LEFT_TO_SHARE) * total)]


def state_bytes(mixers: list[nn.Module]) -> int:
    """What decoding keeps for one row, however long it is."""
    shapes = ("num_v_heads", "head_k_dim", "head_v_dim"), ("num_heads", "ssm_state_size", "head_dim")
    scans = [torch.Size(getattr(mixer, name, 0) for name in shape) for mixer in mixers for shape in shapes]
    windows = [m.weight.shape for mixer in mixers for m in mixer.modules() if isinstance(m, nn.Conv1d)]
    return 4 * sum(shape.numel() for shape in scans + windows)


def mixer_forwards(mixers: list[nn.Module], scan: str) -> dict[nn.Module, Callable[..., Tensor]]:
    return {mixer: (_on_rows if scan == "rows" else _on_tree)(type(mixer).forward) for mixer in mixers}


@uncompiled
def _convolve(
    conv1d: nn.Conv1d, hidden_states: Tensor, cache: None, layer_idx: int, activation: str | None = None,
    *_: object, **options: object,
) -> Tensor:  # fmt: skip
    if options.get("dilation", 1) != 1 or conv1d.dilation != (1,):
        raise NotImplementedError("the model has a dilated convolution")
    states = hidden_states.mT  # [rows, tokens, channels]
    output = _current().convolve(states.flatten(0, 1), conv1d.weight[:, 0].T.float().contiguous())
    output = (output if conv1d.bias is None else output + conv1d.bias).to(states.dtype)
    output = transformers.activations.ACT2FN[activation](output) if activation else output
    return output.view(states.shape).mT


@uncompiled
def _delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: object
) -> tuple[Tensor, None]:
    if not options.get("use_qk_l2norm_in_kernel"):
        raise NotImplementedError("the model's delta rule has keys of any length")
    query, key, values, g, beta = (x.flatten(0, 1) for x in (query, key, value, g, beta))
    output = _current().scan(Scan(query, key, values, g, beta, delta=True))
    return output.to(value.dtype).view(value.shape), None


@uncompiled
def _mamba2(mixer: Any, states: Tensor, b: Tensor, c: Tensor, dt: Tensor, *_: object, **__: object) -> Tensor:
    value = states.flatten(0, 1).unflatten(1, (mixer.num_heads, -1))
    key, query = (x.flatten(0, 1).unflatten(1, (mixer.n_groups, -1)) for x in (b, c))
    steps = functional.softplus(dt.flatten(0, 1).float() + mixer.dt_bias).clamp(*mixer.time_step_limit)
    output = _current().scan(Scan(query, key, value, -mixer.A_log.float().exp() * steps, steps, delta=False))
    return output.addcmul(value, mixer.D[:, None]).reshape(states.shape)


def _unfused(*_: object, **__: object) -> None:
    """The mixer then calls its convolution and its scan apart."""


_OURS = {
    "causal_conv1d_forward": _convolve,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "mamba2_scan_forward": _mamba2,
    "mamba2_split_conv1d_scan_combined": _unfused,
}


@cache
def _on_tree(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The same code with other globals. Patching its module would change every model in the process."""
    stock = inspect.unwrap(forward)
    # With the module's name, the compiler would look the functions up there.
    names = {name: value for name, value in stock.__globals__.items() if name != "__name__"} | _OURS
    ours = FunctionType(stock.__code__.replace(), names, None, stock.__defaults__, stock.__closure__)
    ours.__kwdefaults__ = stock.__kwdefaults__
    return ours


@cache
def _on_rows(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @uncompiled
    def run(mixer: nn.Module, *inputs: object, **options: object) -> Tensor:
        tree = _current()
        assert isinstance(tree, Tree)
        groups, homes = tree.rows

        def on(places: Tensor) -> Any:
            def gathered(x: Tensor) -> Tensor:
                if x.shape[:2] != (1, len(homes)):
                    return x
                return x[0].index_select(0, places.flatten()).unflatten(0, places.shape)

            arguments, keywords = tree_map_only(Tensor, gathered, (inputs, options))
            return forward(mixer, *arguments, **keywords)

        def joined(*parts: Tensor | None) -> Tensor | None:
            rows = [part.flatten(0, 1) for part in parts if part is not None]
            return torch.cat(rows).index_select(0, homes)[None] if rows else None

        # The memory plan counts a shared token once, so its copies must not outlast the layer.
        again = torch.is_grad_enabled() and sum(map(torch.numel, groups)) > 1.5 * len(homes)
        outputs = [checkpoint(on, places, use_reentrant=False) if again else on(places) for places in groups]
        return tree_map(joined, *outputs)

    return run
