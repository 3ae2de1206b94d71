"""The start-up check of decoding with a static KV cache."""

from collections.abc import Sequence

import numpy as np
import torch

from tunery.core.types import Example
from tunery.models.backends import PADDED
from tunery.models.batch import example_of
from tunery.models.guard import Objection
from tunery.models.networks.network import TOLERANCE, LanguageNetwork, Network
from tunery.sampling.sampler import sample

_TOKENS = 6


def decoding_objection(network: Network, probe: Sequence[Example]) -> Objection | None:
    """Sample a few tokens for two rows of each prompt, and score them on padded rows."""
    assert isinstance(network, LanguageNetwork)
    prompts = [example.parts[0].ids[: -_TOKENS + 1] for example in probe] * 2
    found = sample(
        network, prompts, max_new_tokens=_TOKENS, stop_ids=[], temperature=1, seeds=range(len(prompts))
    )
    rows = [np.concatenate([prompt, answer.ids]) for prompt, answer in zip(prompts, found, strict=True)]
    with torch.no_grad(), network.without_dropout(), network.taking(PADDED):
        batch = network.lay_out([example_of(ids, len(ids) - _TOKENS) for ids in rows])
        expected = network.logprobs(batch).cpu().numpy()
    gap = np.abs(np.concatenate([answer.logprobs for answer in found]) - expected).mean()
    if gap <= TOLERANCE[network.device.precision][1]:
        return None
    return Objection(f"its log-probabilities differ from the standard implementation's by {gap:.2g}")
