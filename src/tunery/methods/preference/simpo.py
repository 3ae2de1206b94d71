"""Simple Preference Optimization (Meng et al., 2024, arXiv:2405.14734), which needs no reference.

An answer's score is beta times the mean log-probability of its tokens, and the chosen one should outscore the
rejected one by gamma. No departures from the paper.

Try: tunery train --method simpo --model HuggingFaceTB/SmolLM2-135M-Instruct --data pairs.jsonl
"""

from dataclasses import replace

from tunery.methods.method import Resolved, without_dropout
from tunery.methods.preference import dpo
from tunery.methods.preference.losses import Preference, bradley_terry, mean_logprobs
from tunery.models.networks.network import LanguageNetwork


def _objective(job: Resolved, policy: LanguageNetwork) -> Preference[LanguageNetwork]:
    return Preference(
        lambda network, batch: job.recipe.beta * mean_logprobs(network, batch),
        lambda chosen, rejected: bradley_terry(chosen, rejected + job.recipe.simpo_gamma),
    )


METHOD = replace(
    dpo.METHOD,
    objective=_objective,
    resolve=lambda job: dpo.with_rate(without_dropout(job)),
    reads=(*dpo.METHOD.reads, "simpo_gamma"),
)
