"""The start-up check that a model predicts each token from those before it, and from nothing else."""

from collections.abc import Sequence

import numpy as np
import torch

from tunery.core.errors import ModelError, TuneryError, in_brief
from tunery.core.types import Example
from tunery.devices.device import is_out_of_memory
from tunery.models.batch import example_of
from tunery.models.networks.causal import CausalNetwork
from tunery.models.networks.network import TOLERANCE, Network

_SHARED = 6


def refuse_unless_causal(network: Network, sample: Sequence[Example]) -> None:
    """Call it while the network is still on padded rows. A model that sees ahead would learn to copy."""
    if not isinstance(network, CausalNetwork):
        return
    name = type(network.stock).__name__
    # In 16 bits, rounding can send a token to another expert. Reading ahead shows on any tokens.
    probes = [_twins(sample, number) for number in range(3)]
    try:
        with torch.no_grad():
            if network.training:
                with torch.random.fork_rng(devices=[]):  # new heads are yet to be drawn
                    network.probed(probes[0])
            with network.without_dropout():
                ahead = all(any(network.device.team.gather(_reads_ahead(network, p))) for p in probes)
    except Exception as error:
        if isinstance(error, TuneryError) or is_out_of_memory(error):
            raise
        raise ModelError(
            f"model: {name} fails on plain token ids ({in_brief(error)}). Choose another model."
        ) from error
    if ahead:
        raise ModelError(
            f"model: {name} is not causal: its predictions change with later tokens, so it would learn to "
            "copy its labels. Choose a decoder, or for an encoder, --method mlm or classify."
        )


def _twins(sample: Sequence[Example], number: int) -> list[Example]:
    """Two rows of the data's tokens that start alike, and then differ in every token."""
    ids = sample[number % len(sample)].parts[0].ids
    ids = np.resize(np.roll(ids[ids >= 0], -number), 2 * _SHARED)
    other = np.concatenate([ids[:_SHARED], np.abs(ids[_SHARED:] - 1)])
    return [example_of(ids), example_of(other)]


def _reads_ahead(network: CausalNetwork, twins: Sequence[Example]) -> bool:
    first, second = network.logprobs(network.lay_out(twins)).float().view(2, -1)[:, : _SHARED - 1]
    return bool((first - second).norm() > TOLERANCE[network.device.precision][0] * first.norm().clamp(min=1))
