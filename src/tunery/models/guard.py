"""The start-up check that lets the fast path run on architectures and devices that we have never seen."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from tunery.core.console import notice
from tunery.core.types import Example, Ids, Tokens
from tunery.devices.brands import is_out_of_memory
from tunery.models.batch import sort_key
from tunery.models.loading import has_dropout
from tunery.models.network import Network, Path
from tunery.models.weights import Weights

TOLERANCE = {"fp32": (1e-4, 1e-3), "fp16": (1e-2, 0.1), "bf16": (3e-2, 0.25)}
"""The relative difference that rounding explains, in the losses and in the gradient."""

_LEAK = "its layers carry state from one document to the next"
_FAILURE = "it does not run without padding"
_MUTED, _HEARD = [0, 2], [1, 3, 4]
"""Of the probe's sequences, the muted lie just before a new document and just before a new branch."""


def choose_path(network: Network, weights: Weights, sample: Sequence[Example]) -> str | None:
    """Put the network on the fastest path that agrees with the stock model. If none does, say why.

    Several processes share each verdict: they must take one path, and when sharded make the same passes.
    """
    paths: list[Path] = ["blockwise"] if network.fast else []
    if paths and network.device.flex_attention and not has_dropout(network.model, adapters=False):
        paths.insert(0, "flex")
    reason = None
    network.take("plain")
    with network.without_dropout(), torch.enable_grad():
        for path in paths:
            if (reason := _objection(network, weights, sample, path)) is None:
                network.take(path)
                break
            if path == "flex":
                notice(f"Flex attention is not used, which costs speed: {reason}.")
    return reason


def _objection(network: Network, weights: Weights, sample: Sequence[Example], path: Path) -> str | None:
    # In 16 bits, rounding now and then spoils a gradient. A fault spoils it on other tokens too.
    for attempt in range(1 if network.device.precision == "fp32" else 3):
        probe = _probe_examples(sample[attempt % len(sample)].parts[0].ids, attempt)
        expected = _trial(network, weights, probe)
        try:
            with network.taking(path):
                reason = _difference(network, expected, _trial(network, weights, probe))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            reason = f"{_FAILURE} ({type(error).__name__}: {str(error)[:120]})"
        reason = next(filter(None, network.device.team.gather(reason)), None)
        if reason is None or reason.startswith((_LEAK, _FAILURE)):  # no rounding explains these
            break
    return reason


def _probe_examples(ids: Ids, offset: int) -> list[Example]:
    """A few short sequences, the last three of which branch from one prefix.

    They are cut from the data and open as it does: on random tokens, a real model's 16-bit gradient can be
    off by several times its size.
    """
    stream = np.resize(ids[1:], 46 + offset)[offset:]
    sequences = [np.concatenate([ids[:1], piece]) for piece in np.split(stream[:30], [13, 21])]
    sequences.sort(key=sort_key)
    twins = [np.concatenate([sequences[-1][:6], piece]) for piece in np.split(stream[30:], 2)]
    sequences[-1:] = sorted([sequences[-1], *twins], key=sort_key)
    return [Example((Tokens(ids, (np.arange(len(ids)) > 0).astype(np.float32)),)) for ids in sequences]


class _Trial(NamedTuple):
    losses: torch.Tensor
    gradients: list[torch.Tensor]
    leaks: bool


def _trial(network: Network, weights: Weights, probe: list[Example]) -> _Trial:
    """The muted examples' losses are left out, so any gradient at their tokens has leaked from another's."""
    batch = network.lay_out(probe)
    with _embeddings(network) as embedded:
        losses = network(type(network).probe, batch)[_HEARD]
    weights.zero_gradient()
    (losses.mean() / 16).backward()
    at_tokens = embedded[0].grad
    assert at_tokens is not None
    # The paths lay tokens out differently, so the gradients at tokens are compared as one sum.
    gradients = [at_tokens.float().sum((0, 1))]
    gradients += [_thinned(master.grad) for master in weights.masters.values() if master.grad is not None]
    muted, heard = (np.concatenate([batch.branches[i].places for i in some]) for some in (_MUTED, _HEARD))
    leaks = network.path != "plain" and bool(at_tokens[0, batch.tensor(np.setdiff1d(muted, heard))].any())
    return _Trial(losses.detach().float(), gradients, leaks)


def _thinned(gradient: torch.Tensor) -> torch.Tensor:
    """A copy of a small gradient, and an even sample of a big one, as whole copies might not fit."""
    return gradient.flatten()[:: 1 if gradient.numel() < 2**16 else 31].clone()


def _difference(network: Network, expected: _Trial, found: _Trial) -> str | None:
    loss_tolerance, gradient_tolerance = TOLERANCE[network.device.precision]
    if found.leaks:
        return _LEAK
    error = _relative([expected.losses], [found.losses])
    if not error <= loss_tolerance:
        return f"its loss without padding differs from the stock model's by {error:.2g}"
    error = _relative(expected.gradients, found.gradients)
    if not error <= gradient_tolerance:
        return f"its gradient without padding differs from the stock model's by {error:.2g}"
    return None


def _relative(expected: Any, found: Any) -> float:
    gaps = torch.stack([(a - b).norm(dtype=torch.float32) for a, b in zip(expected, found, strict=True)])
    return float(gaps.norm() / torch.stack([a.norm(dtype=torch.float32) for a in expected]).norm())


@contextmanager
def _embeddings(network: Network) -> Iterator[list[torch.Tensor]]:
    """Collect the token embeddings, as tensors that take a gradient even when their layer is frozen."""
    collected = []

    def collect(module: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        collected.append(output.requires_grad_())
        output.retain_grad()
        return output.clone()  # some models scale it in place

    with network.stock.get_input_embeddings().register_forward_hook(collect):
        yield collected
