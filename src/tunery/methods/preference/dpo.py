"""Direct Preference Optimization (Rafailov et al., 2023, arXiv:2305.18290), equation 7.

An answer's score is beta times its log-probability ratio to the reference, and the chosen one should
outscore the rejected one. No departures from the paper. A pair's prompt is computed once.

Try: tunery train --method dpo --model HuggingFaceTB/SmolLM2-135M-Instruct --data pairs.jsonl
"""

from functools import partial

import torch

from tunery.data.encoders.pairs import PairEncoder
from tunery.data.encoders.prompts import BasePromptEncoder
from tunery.data.readers.base import Opened
from tunery.data.store.prepare import Encoder
from tunery.methods.learning_rates import dpo_rate
from tunery.methods.method import Method, Resolved, against_reference
from tunery.methods.preference.losses import PAIR_METRICS, Preference
from tunery.methods.supervised import sft
from tunery.models.batch import Batch
from tunery.models.networks.frozen import Reference
from tunery.models.networks.network import LanguageNetwork


def rewards(reference: Reference, beta: float, network: LanguageNetwork, batch: Batch) -> torch.Tensor:
    """[parts]"""
    # The reference goes first, so that its activations are gone before the policy's are kept.
    before = reference.logprobs(network, batch)
    return beta * batch.sum_by_part(network.predict(batch).logprobs() - before)


def _objective(job: Resolved, policy: LanguageNetwork) -> Preference[LanguageNetwork]:
    return Preference(partial(rewards, Reference(policy, job.base, job.tokenizer), job.recipe.beta))


def encoder(kind: type[BasePromptEncoder], job: Resolved, opened: Opened, evaluation: bool) -> Encoder:
    return kind(job.tokenizer, job.recipe, opened.source, sft.start_token(job), job.keeps_columns(evaluation))


def with_rate(job: Resolved) -> Resolved:
    return sft.resolve(job.with_defaults(lr=dpo_rate(job)))


METHOD: Method = Method(
    network=sft.network,
    encoder=partial(encoder, PairEncoder),
    objective=_objective,
    scores=partial(sft.scores, PAIR_METRICS),
    resolve=lambda job: with_rate(against_reference(job)),
    adapt=sft.adapt,
    configure=sft.configure,
    reads=(*sft.READS_ANSWERS, "beta"),
)
