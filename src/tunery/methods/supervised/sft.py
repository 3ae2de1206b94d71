"""Supervised fine-tuning: the cross-entropy of the trained tokens, divided by their total weight.

An encoder-decoder, such as T5 or BART, reads the prompt with its encoder. The other methods that generate
take their prompts, end tokens and templates from here.

Try: tunery train --model HuggingFaceTB/SmolLM2-135M-Instruct --data examples/demo/train.jsonl
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedConfig

from tunery.core.errors import SettingError
from tunery.core.metric import Metric, ratio
from tunery.core.types import Example, PreTrainedModel
from tunery.data.chat.template import Chat
from tunery.data.chat.tokenizer import with_plain_template
from tunery.data.encoders.seq2seq import Seq2SeqEncoder, with_source_template
from tunery.data.encoders.supervised import SupervisedEncoder
from tunery.data.readers.base import Opened
from tunery.data.store.prepare import Encoder
from tunery.loop.objective import Loss, Mean
from tunery.methods.learning_rates import supervised_rate
from tunery.methods.method import Method, Resolved, Scores, Stores
from tunery.methods.supervised.user_loss import REFERENCE, UserLoss
from tunery.models.batch import Batch
from tunery.models.loading.pretrained import eos_ids
from tunery.models.networks.causal import CausalNetwork
from tunery.models.networks.encoder import is_encoder
from tunery.models.networks.frozen import Reference
from tunery.models.networks.network import LanguageNetwork
from tunery.models.networks.predictions import label_logprobs
from tunery.models.networks.seq2seq import Seq2SeqNetwork, decoder_start
from tunery.sampling.sampler import answer_text

METRICS = {
    "loss": ratio("loss", "count"),
    "perplexity": ratio("loss", "count", then=np.exp),
    "token_accuracy": ratio("correct", "count"),
}
READS_ROWS = ("long_rows", "system", "template", "template_args", "date", "eos_token", "append_eos")
"""The keys of every method whose rows are prompts and answers."""
READS_ANSWERS = (*READS_ROWS, "max_new_tokens", "eval.samples")
"""Those of one whose model also generates."""
READS_DROPOUT = ("dropout", "lora.dropout")


class CrossEntropy:
    def count(self, example: Example) -> float:
        return example.weight

    def __call__(self, network: LanguageNetwork, batch: Batch) -> Loss:
        return Loss(batch.sum_by_example(-network.predict(batch).logprobs() * batch.weights))

    def records(self, network: LanguageNetwork, batch: Batch) -> list[dict[str, Any]]:
        def judge(logits: torch.Tensor, targets: slice) -> torch.Tensor:
            labels = batch.labels[targets]
            return torch.stack([-label_logprobs(logits, labels), logits.argmax(-1) == labels], 1)

        judged = network.predict(batch).map(judge) * batch.weights[:, None]
        losses, correct = (batch.sum_by_example(column).tolist() for column in judged.T)
        return [
            {"loss": loss, "correct": right, "count": example.weight}
            for loss, right, example in zip(losses, correct, batch.examples, strict=True)
        ]


@dataclass(frozen=True)
class OwnLoss(CrossEntropy):
    """Trains on the user's `loss`. Evaluation keeps the cross-entropy, so that runs compare."""

    function: UserLoss
    reference: Reference | None

    def __call__(self, network: LanguageNetwork, batch: Batch) -> Loss:
        sizes = [sum(np.count_nonzero(part.weights) for part in example.parts) for example in batch.examples]
        before: Sequence[torch.Tensor | None] = [None] * len(sizes)
        if self.reference:  # under LoRA it shares the policy's layers, and so their dropout
            with network.without_dropout() if network.dropout else nullcontext():
                before = self.reference.logprobs(network, batch).split(sizes)
        logprobs = network.predict(batch).logprobs()
        each = zip(batch.examples, logprobs.split(sizes), before, strict=True)
        losses = torch.cat([self.function(e, own, old, f"an example of {e.source}") for e, own, old in each])
        check = partial(
            self.function.check_finite, logprobs=logprobs.detach(), where="an example of this step"
        )
        check("returned", losses)
        if logprobs.requires_grad:
            logprobs.register_hook(partial(check, "has the gradient"))
        # The function may give constants for a whole micro-batch, which must still have a backward pass.
        sums = batch.sum_by_example((losses + 0 * logprobs) * batch.weights)
        return Loss(sums, {"cross_entropy": Mean(-logprobs @ batch.weights, batch.weights.sum())})


def objective(job: Resolved, network: LanguageNetwork) -> CrossEntropy:
    """A network that is only scored needs no `loss`, whose file may be gone by then."""
    if not (job.recipe.loss and network.training):
        return CrossEntropy()
    if network.device.fixed_shapes:
        raise SettingError(
            f"loss: {network.device.kind} would recompile it for each length. Choose another --device."
        )
    function = UserLoss(job.recipe.loss)
    return OwnLoss(
        function, Reference(network, job.base, job.tokenizer) if function.takes_reference else None
    )


def check_loss(job: Resolved, train: Stores) -> None:
    if job.recipe.loss:
        function = UserLoss(job.recipe.loss)
        if function.takes_reference and job.recipe.from_scratch:
            raise SettingError(f"loss: from_scratch leaves no model to give {REFERENCE}. Leave out one.")
        function.rehearse(train)


def network(config: PreTrainedConfig) -> type[LanguageNetwork]:
    if is_encoder(config):
        raise SettingError(
            f"method: {config.model_type} is an encoder, which cannot generate text. "
            "Train it with --method classify or mlm, or choose a model that generates."
        )
    return Seq2SeqNetwork if config.is_encoder_decoder else CausalNetwork


def resolve(job: Resolved) -> Resolved:
    if job.config.is_encoder_decoder:  # T5 states no limit, and its attention is dense
        job = replace(job, tokenizer=with_source_template(job.tokenizer, job.recipe)).with_defaults(
            max_length=1024
        )
    return job.with_defaults(lr=supervised_rate(job))


def start_token(job: Resolved) -> int | None:
    return decoder_start(job.config) if job.config.is_encoder_decoder else None


def _encoder(job: Resolved, opened: Opened, evaluation: bool) -> Encoder:
    passed_on = UserLoss(job.recipe.loss).columns if job.recipe.loss and not evaluation else []
    start, keep_columns = start_token(job), job.keeps_columns(evaluation) or bool(passed_on)
    if start is None:
        return SupervisedEncoder(job.tokenizer, job.recipe, opened.source, keep_columns, passed_on)
    return Seq2SeqEncoder(job.tokenizer, job.recipe, opened.source, start, keep_columns, passed_on)


def adapt(job: Resolved, train: Stores) -> Resolved:
    """After bare prompts, the saved template gives bare prompts too, so that a chat asks as training did."""
    bare = all(store.account.bare_prompts for store in train.values())
    return replace(job, tokenizer=with_plain_template(job.tokenizer)) if bare else job


def configure(job: Resolved, model: PreTrainedModel) -> None:
    """Plain `generate` must start and stop where training did."""
    generation, tokenizer = model.generation_config, job.tokenizer
    generation._from_model_config = False  # or loading would rebuild it from config.json
    if job.config.is_encoder_decoder:
        generation.decoder_start_token_id = start_token(job)
        if job.recipe.eos_token:
            generation.eos_token_id = tokenizer.eos_token_id
        return
    stops = list(dict.fromkeys([*Chat(tokenizer, job.recipe.template_args).stop_ids(), *eos_ids(model)]))
    generation.eos_token_id = stops[0] if len(stops) == 1 else stops
    generation.pad_token_id = tokenizer.pad_token_id
    model.config.get_text_config().eos_token_id = tokenizer.eos_token_id


def scores(metrics: Mapping[str, Metric], job: Resolved) -> Scores:
    return Scores(metrics, lambda prompt, found: answer_text(job.tokenizer, found))


METHOD = Method(
    network=network,
    encoder=_encoder,
    objective=objective,
    scores=partial(scores, METRICS),
    resolve=resolve,
    adapt=adapt,
    check=check_loss,
    configure=configure,
    reads=(*READS_ANSWERS, *READS_DROPOUT, "train_on", "bare_prompts", "loss"),
)
