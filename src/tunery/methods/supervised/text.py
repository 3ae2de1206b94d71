"""Language modelling on raw text: every token of a block but its first is predicted from those before it.

Try: tunery train --model distilbert/distilgpt2 --data corpus.txt
"""

import math
from dataclasses import replace
from functools import partial

from transformers import PreTrainedConfig

from tunery.core.console import notice
from tunery.core.errors import SettingError
from tunery.core.metric import ratio
from tunery.data.chat.tokenizer import with_plain_template
from tunery.data.encoders.text import TextEncoder
from tunery.methods.method import Resolved, Stores
from tunery.methods.supervised import sft
from tunery.models.networks.causal import CausalNetwork
from tunery.models.networks.encoder import is_encoder
from tunery.models.networks.network import LanguageNetwork

_HELD_OUT_SHARE = 0.05
_HELD_OUT_TOKENS = 2**16
"""Enough to measure a loss to about 0.01, so a larger corpus does not make each evaluation longer."""


def with_holdout(job: Resolved, train: Stores) -> Resolved:
    """Choose the share of the text to evaluate on, unless the recipe says what to evaluate on."""
    if job.recipe.eval.data or job.recipe.eval.holdout is not None:
        return job
    if min(map(len, train.values())) * _HELD_OUT_SHARE < 1:
        share = 0.0
        notice("There is too little text to hold some out. To evaluate, give --eval.data or --eval.holdout.")
    else:
        tokens = sum(int(store.lengths().sum()) for store in train.values())
        share = float(f"{min(_HELD_OUT_SHARE, _HELD_OUT_TOKENS / tokens):.2g}")
        notice(f"Holding out the last {100 * share:g}% of the text to evaluate on (--eval.holdout).")
    return job.with_settings(eval=job.recipe.eval.changed(holdout=share))


def _network(config: PreTrainedConfig) -> type[LanguageNetwork]:
    if is_encoder(config):
        raise SettingError(f"method: {config.model_type} is a masked LM. Train it with --method mlm.")
    if config.is_encoder_decoder:
        raise SettingError(
            f"method: {config.model_type} is an encoder-decoder, which learns from prompts and targets, "
            "not from raw text. Give it such rows, or choose a causal LM."
        )
    return CausalNetwork


def _adapt(job: Resolved, train: Stores) -> Resolved:
    """A chat with the model will continue the user's text."""
    return replace(with_holdout(job, train), tokenizer=with_plain_template(job.tokenizer))


_METRICS = sft.METRICS | {"bits_per_byte": ratio("loss", "bytes", lambda nats: nats / math.log(2))}

METHOD = replace(
    sft.METHOD,
    network=_network,
    encoder=lambda job, opened, evaluation: TextEncoder(job.tokenizer, job.recipe, opened),
    scores=partial(sft.scores, _METRICS),
    # Every block is this long, not just the longest.
    resolve=lambda job: sft.resolve(job.with_defaults(max_length=1024)),
    adapt=_adapt,
    reads=(
        *sft.READS_DROPOUT,
        *("documents", "join_documents", "eos_token", "append_eos", "max_new_tokens", "loss"),
    ),
    running_text=True,
)
