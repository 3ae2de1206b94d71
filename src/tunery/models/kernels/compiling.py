"""torch.compile as we use it: whole graphs, compiled once for any number of tokens."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from tunery.core.console import notice
from tunery.core.errors import in_brief
from tunery.devices.device import is_out_of_memory

if TYPE_CHECKING:
    from transformers.modeling_layers import GradientCheckpointingLayer

uncompiled = torch._disable_dynamo
"""`torch.compiler.disable`, which would import the compiler as it decorates."""

graphs_built = 0


def build(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    # Padding is chosen by timing matmuls at one size, and these graphs serve all sizes.
    options = {"shape_padding": False, "triton.mix_order_reduction": False}
    from torch._inductor import config  # takes a second to import

    known = config.get_config_copy()
    patches = {name: value for name, value in options.items() if name in known}
    inductor: Any = torch._dynamo.lookup_backend("inductor")
    return inductor(graph, inputs, config_patches=patches)


def _counted(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    global graphs_built
    graphs_built += 1
    return build(graph, inputs)


@cache
def compiled(function: Callable[..., Any], whole: bool = True) -> Callable[..., Any]:
    """Only the sizes marked with `of_any_size` may vary, so widths stay constants in the kernels."""
    # Each kind of layer, mode and model in a process is a graph of the same function.
    torch._dynamo.config.recompile_limit = max(64, torch._dynamo.config.recompile_limit)
    return torch.compile(function, backend=_counted, fullgraph=whole, dynamic=not whole)


def of_any_size(tensor: Tensor, *dims: int) -> Tensor:
    for dim in dims:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)
    return tensor


def _forward(block: nn.Module, *arguments: object, **options: object) -> Any:
    return type(block).forward(block, *arguments, **options)


class CompiledBlocks:
    """The forward pass of a model's blocks. They share their code, so one graph serves them all.

    Hooks and checkpointing stay outside the graph. The guard checks the graph that trains. Those without a
    gradient are built when evaluation, a reference or the sampler first needs them, and are checked here.
    """

    def __init__(self, whole: bool, tolerance: float, dropout: bool) -> None:
        self.whole, self.tolerance, self.dropout = whole, tolerance, dropout
        self.for_training_only = False

    def __call__(
        self, block: "GradientCheckpointingLayer", states: Tensor, *arguments: object, **options: object
    ) -> Any:
        if not torch.is_grad_enabled():
            return self._infer(block, states, *arguments, **options)
        if not states.requires_grad and any(parameter.requires_grad for parameter in block.parameters()):
            states = states.detach().requires_grad_()  # or the first block would need a graph of its own
        if not (block.gradient_checkpointing and block.training):
            return self._run(block, states, *arguments, **options)
        return block._gradient_checkpointing_func(partial(self._run, block, **options), states, *arguments)

    def _run(self, block: "GradientCheckpointingLayer", *arguments: Any, **options: object) -> Any:
        rows, tokens = arguments[0].shape[-3:-1]  # Gemma 3n stacks several streams in front
        of_any_size(arguments[0], arguments[0].ndim - 2)
        for tensor in tree_leaves((arguments, options)):
            if isinstance(tensor, Tensor) and tensor.shape[:2] == (rows, tokens):
                of_any_size(tensor, 1)
        checkpointed, block.gradient_checkpointing = block.gradient_checkpointing, False
        try:
            return compiled(_forward, self.whole)(block, *arguments, **options)
        finally:
            block.gradient_checkpointing = checkpointed

    def _infer(self, block: "GradientCheckpointingLayer", *arguments: object, **options: object) -> Any:
        eager, before = partial(_forward, block, *arguments, **options), graphs_built
        if self.for_training_only:
            return eager()
        try:
            output = self._run(block, *arguments, **options)
            if graphs_built == before or (self.dropout and block.training):
                return output
            expected, found = (tree_leaves(x)[0].float() for x in (eager(), output))
            if (error := float((found - expected).norm() / expected.norm())) <= self.tolerance:
                return output
            reason = f"a block's output differs by {error:.2g}"
        except Exception as failure:
            if is_out_of_memory(failure):
                raise
            eager()  # an error that is not the compiler's comes again here
            reason = in_brief(failure)
        self.for_training_only = True
        notice(f"Inference is not compiled, which costs speed: {reason}.")
        return eager()
