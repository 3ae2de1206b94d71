"""The one way to sample: prompts in, completions out, on the generator that suits the network."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np
import torch

from tunery.core.errors import TrainingError
from tunery.core.types import Ids, PreTrainedModel, Tokenizer
from tunery.devices.device import is_out_of_memory
from tunery.models.batch import sort_key
from tunery.models.loading.pretrained import eos_ids
from tunery.models.networks.causal import CausalNetwork
from tunery.models.networks.network import Network
from tunery.sampling.generator import Generator, Guide, Request, Rules, Sample
from tunery.sampling.memory import Memory
from tunery.sampling.prepacked import prepacked
from tunery.sampling.slots import Slots, slot_budget
from tunery.sampling.waves import Waves, text_layers

Ended = Callable[[Request, Sample], None]


def sample(
    network: Network,
    prompts: Sequence[Ids],
    *,
    max_new_tokens: int,
    stop_ids: Collection[int],
    temperature: float = 0.0,
    seeds: Sequence[int] | None = None,
    guide: Guide | None = None,
) -> list[Sample]:
    """Continue each prompt, with dropout off. For an encoder-decoder, the prompt is the encoder's input.

    A row ends at a stop token, after `max_new_tokens` or at the model's position limit, so a prompt that
    fills the model gets no tokens. Its randomness comes from its own seed, whatever the other rows are.
    """
    if seeds is None:
        seeds = torch.randint(2**62, (len(prompts),)).tolist() if temperature else [0] * len(prompts)
    requests = [
        Request(np.asarray(prompt, np.int32), _room(network, prompt, max_new_tokens), seed)
        for prompt, seed in zip(prompts, seeds, strict=True)
    ]
    return answer_requests(network, Rules(frozenset(stop_ids), temperature, guide), requests)


def answer_requests(
    network: Network, rules: Rules, requests: Sequence[Request], ended: Ended = lambda *_: None
) -> list[Sample]:
    """`ended` is called with each completion as early as possible, while other rows still decode."""
    with torch.no_grad(), ExitStack() as stack:
        for each in rules.networks(network):
            stack.enter_context(each.without_dropout())
        if not (network.rope.layers and network.causal):
            return _generate(network, rules, requests, ended)
        answers = _across_the_limit(network, rules, requests)
    for request, found in zip(requests, answers, strict=True):
        ended(request, found)
    return answers


@contextmanager
def in_turns(network: Network, rules: Rules) -> Iterator[Rules]:
    """Rules under which each episode's keys are kept between its turns. The weights must not change."""
    networks, device = rules.networks(network), network.device
    budget = slot_budget(network) / 2 if network.decoder else device.micro_batch_tokens * 2**20
    with ExitStack() as stack:
        for each in () if network.decoder else networks:
            stack.enter_context(prepacked(text_layers(each)))  # once, and not for each turn
        causal = [each for each in networks if isinstance(each, CausalNetwork)]
        yield rules._replace(memories={each: Memory(each, budget / len(causal)) for each in causal})


def _across_the_limit(network: Network, rules: Rules, requests: Sequence[Request]) -> list[Sample]:
    """A row longer than the limit would rescale the others' rotary embeddings, so the short ones go first.

    One that outgrows the limit is read again with the long ones, as its keys are of the short scale.
    """
    limit = network.rope.limit
    short = [replace(r, room=min(r.room, limit + 1 - len(r.prompt))) for r in requests]
    starts = _generate(network, rules, short)
    rests = []
    for request, start in zip(requests, starts, strict=True):
        room = 0 if start.stopped else request.room - len(start.ids)
        rests.append(Request(np.concatenate([request.prompt, start.ids]), room, request.seed, len(start.ids)))
    return [
        Sample(np.r_[start.ids, end.ids], np.r_[start.logprobs, end.logprobs], start.stopped or end.stopped)
        for start, end in zip(starts, _generate(network, rules._replace(memories={}), rests), strict=True)
    ]


def _generate(
    network: Network, rules: Rules, requests: Sequence[Request], ended: Ended = lambda *_: None
) -> list[Sample]:
    nothing = Sample(np.empty(0, np.int32), np.empty(0, np.float32), stopped=False)
    answers = {request: nothing for request in requests if request.room <= 0}
    generator: Generator = Waves(network, rules)
    if isinstance(network, CausalNetwork) and network.decoder and network.backend.packed:
        generator = Slots(network, rules)
    while waiting := [request for request in requests if request not in answers]:
        try:
            for request, found in generator.generate(sorted(waiting, key=lambda r: sort_key(r.prompt))):
                answers[request] = found
                ended(request, found)
            continue
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        for memory in rules.memories.values():
            memory.clear()
        network.device.release_memory()  # outside the handler, whose traceback holds the tensors
        generator.rows //= 2
        if not generator.rows:
            raise TrainingError("Out of memory while generating one completion. Lower --max-new-tokens.")
    return [answers[request] for request in requests]


def _room(network: Network, prompt: Ids, max_new_tokens: int) -> int:
    config = network.stock.config
    limit = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    used = 1 if config.is_encoder_decoder else len(prompt)
    return min(max_new_tokens, limit - used) if limit > 0 else max_new_tokens


def stop_tokens(model: PreTrainedModel, tokenizer: Tokenizer) -> set[int]:
    """Where a model that its method has configured ends a completion."""
    return {*eos_ids(model), tokenizer.eos_token_id} - {None}


def answer_text(tokenizer: Tokenizer, found: Sample, continuing: Ids | None = None) -> str:
    """Special tokens stay, as tool calls and reasoning are marked with them; only the framing goes.

    Outer blanks go too, unless the completion is `continuing` a prompt: then the two form one text.
    """
    framing = {tokenizer.bos_token_id, tokenizer.pad_token_id}
    ids = [token for token in found.ids[: -1 if found.stopped else None].tolist() if token not in framing]
    if continuing is None:
        return tokenizer.decode(ids).strip()
    # The whole prompt: its last token alone may be half a character, and garble the bytes after it.
    lead = continuing[continuing >= 0].tolist()
    before, text = (tokenizer.decode(x, clean_up_tokenization_spaces=False) for x in (lead, lead + ids))
    return text[len(before) :]
