"""The one sampling loop, for evaluation, chat and rollouts. It reads nothing from a generation config."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from tunery.core.errors import TrainingError
from tunery.core.types import Ids
from tunery.devices.brands import is_out_of_memory
from tunery.models.batch import Indices, sort_key
from tunery.models.network import CausalNetwork, Network
from tunery.models.sampling_cache import TreeDecoder, fill_gaps
from tunery.models.sampling_layers import prepacked
from tunery.models.sampling_stock import StockDecoder

_PACKING_REPAID_AT = 16

Guide = tuple[Network, Callable[[torch.Tensor], torch.Tensor]]
"""A second network that reads along, and what turns its logits [rows, vocabulary] into the allowed tokens."""


@dataclass(frozen=True, eq=False)
class Sample:
    ids: Ids
    """With the stop token, if one came."""
    logprobs: NDArray[np.float32]
    """Of each id, at the sampling temperature (1 when greedy) and after the guide's mask."""
    stopped: bool


class Decoder(Protocol):
    """A network part-way through some rows."""

    logits: torch.Tensor
    """[rows, vocabulary]: of each row's next token."""

    def advance(self, keep: Indices, tokens: torch.Tensor) -> None:
        """Go on with the rows `keep`, in that order, each followed by its token."""
        ...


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
    rows = [
        _Row(prompt, _room(network, prompt, max_new_tokens), seed)
        for prompt, seed in zip(prompts, seeds, strict=True)
    ]
    waiting = sorted((row for row in rows if row.room > 0), key=lambda row: sort_key(row.prompt))
    # Fixed by the kind of device, not by what is free, so that a run rounds the same way every time.
    most = network.device.micro_batch_tokens // 16
    with torch.no_grad(), torch.compiler.set_stance("force_eager"), ExitStack() as stack:
        for each in [network, *([guide[0]] if guide else [])]:
            stack.enter_context(each.without_dropout())
            if waiting and max_new_tokens >= _PACKING_REPAID_AT:
                stack.enter_context(prepacked(each.stock))
        while waiting:
            wave = _first_wave(network, waiting[:most])
            try:
                _run_wave(network, wave, frozenset(stop_ids), temperature, guide)
                del waiting[: len(wave)]
                continue
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            # Outside the handler, whose traceback holds the tensors.
            network.device.release_memory()
            if not (most := len(wave) // 2):
                raise TrainingError("Out of memory while generating one answer. Lower --max-new-tokens.")
    return [
        Sample(np.array(row.ids, np.int32), np.array(row.logprobs, np.float32), row.stopped) for row in rows
    ]


def stop_tokens(model: Any, tokenizer: Any) -> set[int]:
    """Where a model that its method has configured ends an answer."""
    known = model.generation_config.eos_token_id
    return {*(known if isinstance(known, list) else [known]), tokenizer.eos_token_id} - {None}


def answer_text(tokenizer: Any, found: Sample, continuing: Ids | None = None) -> str:
    """Special tokens stay, as tool calls and reasoning are marked with them; only the framing goes.

    Outer blanks go too, unless the answer is `continuing` a prompt: then the two together are the text.
    """
    framing = {tokenizer.bos_token_id, tokenizer.pad_token_id}
    ids = [token for token in found.ids[: -1 if found.stopped else None].tolist() if token not in framing]
    if continuing is None:
        return tokenizer.decode(ids).strip()
    # The whole prompt: its last token alone may be half a character, and garble the bytes after it.
    lead = continuing.tolist()
    before, text = (tokenizer.decode(x, clean_up_tokenization_spaces=False) for x in (lead, lead + ids))
    return text[len(before) :]


class _Row:
    def __init__(self, prompt: Ids, room: int, seed: int) -> None:
        self.prompt, self.room, self.seed = np.asarray(prompt, np.int32), room, seed
        self.restart()

    def restart(self) -> None:
        self.random = np.random.default_rng(self.seed)
        self.ids: list[int] = []
        self.logprobs: list[float] = []
        self.stopped = False


def _room(network: Network, prompt: Ids, max_new_tokens: int) -> int:
    config = network.stock.config
    limit = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    used = 1 if config.is_encoder_decoder else len(prompt)
    return min(max_new_tokens, limit - used) if limit > 0 else max_new_tokens


def _first_wave(network: Network, rows: list[_Row]) -> list[_Row]:
    """As many rows as keep their keys and values within 1 GB on a CPU and 16 GB on a large accelerator."""
    config = network.stock.config.get_text_config()
    heads = getattr(config, "num_attention_heads", None) or 1
    width = config.hidden_size * (getattr(config, "num_key_value_heads", None) or heads) // heads
    token_bytes = 2 * max(len(network.blocks), 1) * width * network.device.dtype.itemsize
    budget = network.device.micro_batch_tokens * 2**20 // token_bytes
    prompts: set[bytes] = set()
    longest = room = 0
    for count, row in enumerate(rows):
        prompts.add(row.prompt.tobytes())
        longest, room = max(longest, len(row.prompt)), max(room, row.room)
        if count and len(prompts) * longest + (count + 1) * room > budget:
            return rows[:count]
    return rows


def _open(network: Network, rows: Sequence[_Row]) -> Decoder:
    distinct = {row.prompt.tobytes(): row.prompt for row in rows}
    places = {key: place for place, key in enumerate(distinct)}
    owners = np.array([places[row.prompt.tobytes()] for row in rows])
    if isinstance(network, CausalNetwork) and network.path != "plain":
        return TreeDecoder(network, list(distinct.values()), owners)
    return StockDecoder(network, list(distinct.values()), owners)


def _run_wave(
    network: Network, rows: list[_Row], stop_ids: frozenset[int], temperature: float, guide: Guide | None
) -> None:
    for row in rows:
        row.restart()
    decoders = [_open(network, rows), *([_open(guide[0], rows)] if guide else [])]
    while True:
        logits = decoders[0].logits.float()
        if guide:
            logits = logits.masked_fill(~guide[1](decoders[1].logits), -torch.inf)
        probabilities = (logits if temperature in (0, 1) else logits / temperature).softmax(-1)
        if temperature:
            draws = np.array([row.random.random(1, np.float32) for row in rows])
            tokens = _draw(probabilities, network.device.put(torch.from_numpy(draws)))
        else:
            tokens = logits.max(-1, keepdim=True).indices
        logprobs = probabilities.gather(1, tokens).log()
        for row, (token,), (logprob,) in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
            row.ids.append(token)
            row.logprobs.append(logprob)
            row.stopped = token in stop_ids
        keep = fill_gaps(np.array([not row.stopped and len(row.ids) < row.room for row in rows]))
        if not len(keep):
            return
        rows = [rows[place] for place in keep]
        tokens = tokens[network.device.put(torch.from_numpy(keep))]
        for decoder in decoders:
            decoder.advance(keep, tokens)


def _draw(probabilities: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
    """[rows, 1]: the token at which each row's cumulative probability passes its uniform draw."""
    cumulative = probabilities.cumsum(-1)
    tokens = torch.searchsorted(cumulative, draws * cumulative[:, -1:], right=True)
    tokens.clamp_(max=probabilities.shape[1] - 1)
    # A parallel sum can step up by its rounding at a token that has no probability.
    impossible = probabilities.gather(1, tokens) == 0
    return torch.where(impossible, probabilities.argmax(-1, True), tokens) if impossible.any() else tokens
