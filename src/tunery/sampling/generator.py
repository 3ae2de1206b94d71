"""What a generator is asked for, and what it gives."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from tunery.core.types import Ids
from tunery.models.networks.network import Network
from tunery.sampling.memory import Memory

Guide = tuple[Network, Callable[[torch.Tensor], torch.Tensor]]
"""A second network that reads along, and what turns its logits [rows, vocabulary] into the allowed tokens."""


@dataclass(frozen=True, eq=False)
class Request:
    prompt: Ids
    room: int
    """The most tokens to add."""
    seed: int
    drawn: int = 0
    """How many of the prompt's last tokens this row has drawn itself."""
    episode: int = 0
    """Whose turn this is, where the rules have memories."""

    def uniforms(self) -> NDArray[np.float32]:
        """One for each token. They are the row's own, so no other row can change its completion."""
        return np.random.default_rng(self.seed).random(self.drawn + self.room, np.float32)[self.drawn :]


class Rules(NamedTuple):
    stop_ids: frozenset[int]
    temperature: float
    """0 is greedy."""
    guide: Guide | None
    memories: Mapping[Network, Memory] = {}
    """For the networks that keep an episode's KV cache from one turn to the next."""

    def networks(self, policy: Network) -> list[Network]:
        return [policy, self.guide[0]] if self.guide else [policy]


@dataclass(frozen=True, eq=False)
class Sample:
    ids: Ids
    """With the stop token, if one came."""
    logprobs: NDArray[np.float32]
    """Of each id, at the sampling temperature (1 when greedy) and after the guide's mask."""
    stopped: bool


class Generator(Protocol):
    rows: int
    """How many rows it decodes at a time. It lowers this to what it uses, and so may its caller."""

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[Request, Sample]]:
        """The completions, as they end. The requests are sorted by prompt."""
        ...
