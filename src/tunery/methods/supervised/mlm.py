"""Masked language modelling (Devlin et al. 2019), with new masks in each epoch, as in RoBERTa.

Of the chosen tokens, 80% become the mask token, 10% a random one and 10% stay. No example has none.
Try: tunery train --model google-bert/bert-base-cased --data corpus.txt
"""

import zlib
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from transformers import PreTrainedConfig

from tunery.core.errors import ModelError, SettingError
from tunery.core.types import Example, Feed, Stateful, Tokenizer, Tokens
from tunery.data.encoders.text import TextEncoder
from tunery.data.store.feed import DataFeed
from tunery.loop.executor import Executor
from tunery.methods.method import FeedPlan, Method, Resolved, Scores
from tunery.methods.supervised import sft
from tunery.methods.supervised.text import with_holdout
from tunery.models.networks.encoder import MaskedNetwork, is_encoder
from tunery.models.networks.network import LanguageNetwork


class Masker:
    def __init__(self, tokenizer: Tokenizer, rate: float) -> None:
        self._rate, self._mask = rate, tokenizer.mask_token_id
        self._special = np.array(tokenizer.all_special_ids)
        self._ordinary = np.setdiff1d(np.arange(len(tokenizer)), self._special)

    def __call__(self, example: Example, *seed: int) -> Example:
        """A function of the example's tokens and `seed` alone, so no batching can change it."""
        ids = np.concatenate([part.ids for part in example.parts])
        eligible = np.concatenate([part.weights for part in example.parts]).astype(bool)
        eligible &= ~np.isin(ids, self._special)
        # numpy promises that a bit generator's raw stream never changes.
        bits = np.random.PCG64([zlib.crc32(ids.astype("<i4").tobytes()), *seed]).random_raw((3, len(ids)))
        choice, fate, substitute = (bits >> 11) / 2**53
        chosen = eligible & (choice <= max(self._rate, choice[eligible].min(initial=1)))
        random = self._ordinary[(substitute * len(self._ordinary)).astype(np.int64)]
        shown = np.select([chosen & (fate < 0.8), chosen & (fate < 0.9)], [self._mask, random], ids)
        ends = np.cumsum([len(part.ids) for part in example.parts])[:-1]
        pieces = zip(np.split(shown, ends), np.split(chosen, ends), example.parts, strict=True)
        parts = [Tokens(i.astype(np.int32), w.astype(np.float32), labels=part.ids) for i, w, part in pieces]
        return replace(example, parts=tuple(parts))


class MaskedFeed(FeedPlan):
    def __init__(self, job: Resolved, data: DataFeed) -> None:
        super().__init__(job, data)
        self._mask = Masker(job.tokenizer, job.recipe.mask_rate)

    def start(self, objective: object, executor: Executor, steps: int) -> tuple[Feed, Mapping[str, Stateful]]:
        return self, {}

    def examples(self, step: int) -> list[Example]:
        epoch = self.data.epoch_of(step) + 1  # from 1, as a seed ignores final zeros and evaluation has none
        return [self._mask(example, self.job.recipe.seed, epoch) for example in self.data.examples(step)]


def _network(config: PreTrainedConfig) -> type[LanguageNetwork]:
    if not is_encoder(config):
        raise SettingError(
            f"method: mlm needs a masked LM such as BERT, and {config.model_type} is not one. "
            "A causal LM learns raw text with --method text."
        )
    return MaskedNetwork


def _resolve(job: Resolved) -> Resolved:
    if job.tokenizer.mask_token_id is None:
        raise ModelError("The tokenizer has no mask token, which mlm needs. Name one with --tokenizer.")
    return sft.resolve(job.with_defaults(max_length=512))


METHOD = Method(
    network=_network,
    encoder=lambda job, opened, evaluation: TextEncoder(job.tokenizer, job.recipe, opened, wrap=True),
    objective=sft.objective,
    # Every evaluation of every run hides the same tokens, so their losses compare.
    scores=lambda job: Scores(sft.METRICS, shown=Masker(job.tokenizer, job.recipe.mask_rate)),
    feed=MaskedFeed,
    resolve=_resolve,
    adapt=with_holdout,
    check=sft.check_loss,
    reads=(*sft.READS_DROPOUT, "documents", "join_documents", "mask_rate", "loss"),
    running_text=True,
)
