"""Odds Ratio Preference Optimization (Hong et al., 2024, arXiv:2403.07691), which needs no reference.

The chosen answer is imitated, and its odds should exceed the rejected one's; beta is the paper's lambda. The
imitation term is each chosen answer's own mean over its tokens, so that no pair depends on its batch.

Try: tunery train --method orpo --model HuggingFaceTB/SmolLM2-135M-Instruct --data pairs.jsonl
"""

from dataclasses import replace
from functools import partial

import torch

from tunery.methods.method import Resolved, without_dropout
from tunery.methods.preference import dpo
from tunery.methods.preference.losses import Preference, bradley_terry, mean_logprobs
from tunery.methods.supervised import sft

_SUREST = -1e-7
"""A certain answer's odds would be infinite."""


def _log_odds(logprobs: torch.Tensor) -> torch.Tensor:
    return logprobs - torch.log(-torch.expm1(logprobs.clamp(max=_SUREST)))


def loss(beta: float, chosen: torch.Tensor, rejected: torch.Tensor) -> torch.Tensor:
    return beta * bradley_terry(_log_odds(chosen), _log_odds(rejected)) - chosen


def _resolve(job: Resolved) -> Resolved:
    """It stands in for supervised training too, so its rate is higher than DPO's."""
    return sft.resolve(without_dropout(job).with_defaults(lr=1e-4 if job.recipe.lora else 8e-6))


METHOD = replace(
    dpo.METHOD,
    objective=lambda job, network: Preference(mean_logprobs, partial(loss, job.recipe.beta)),
    resolve=_resolve,
)
