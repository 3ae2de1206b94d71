"""Decoding for a CPU, and for models with their own cache: rows start together, and leave as they end."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Protocol

import numpy as np
import torch

from tunery.core.users_code import give_way
from tunery.models.backends import PADDED
from tunery.models.batch import Indices
from tunery.models.networks.causal import CausalNetwork
from tunery.models.networks.network import Network
from tunery.models.recurrent.mixers import state_bytes
from tunery.sampling.cache import token_bytes
from tunery.sampling.drawing import draw
from tunery.sampling.generator import Request, Rules, Sample
from tunery.sampling.memory import Memory
from tunery.sampling.prepacked import prepacked
from tunery.sampling.resuming import ResumingDecoder
from tunery.sampling.stock_decoder import StockDecoder, pads_left
from tunery.sampling.tree_decoder import TreeDecoder, fill_gaps

_PACKING_REPAID_AT = 16


class Decoder(Protocol):
    """A network part-way through some rows."""

    logits: torch.Tensor
    """[rows, vocabulary]: of each row's next token."""

    def advance(self, keep: Indices, tokens: torch.Tensor) -> None:
        """Continue the rows `keep`, in that order, each followed by its token."""
        ...


class Waves:
    def __init__(self, network: Network, rules: Rules) -> None:
        self.network, self.rules, self.networks = network, rules, rules.networks(network)
        # Fixed by the kind of device, not by what is free, so that a run rounds the same way every time.
        self.rows = 1 if network.alone else network.device.micro_batch_tokens // 16

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[Request, Sample]]:
        most = self.rows
        with torch.compiler.set_stance("force_eager"), ExitStack() as stack:
            for network in self.networks:
                if network.backend.scan == "rows":  # only the model's own cache knows that state
                    stack.enter_context(network.taking(PADDED))
                if max(request.room for request in requests) >= _PACKING_REPAID_AT:
                    stack.enter_context(prepacked(text_layers(network)))
            for group in self._groups(requests):
                while group:
                    self.rows = self._fitting(group[:most])
                    yield from self._run(group[: self.rows])
                    group = group[self.rows :]

    def _groups(self, requests: Sequence[Request]) -> list[Sequence[Request]]:
        """The requests that may share a wave."""
        lengths, network = {len(request.prompt) for request in requests}, self.network
        padded = len(lengths) > 1 and network.causal and not network.backend.packed
        if not padded or pads_left(network, requests[0].prompt):
            return [requests]
        return [[r for r in requests if len(r.prompt) == length] for length in sorted(lengths)]

    def _fitting(self, requests: Sequence[Request]) -> int:
        """As many rows as keep their keys and values within 1 GB on a CPU and 16 GB on an accelerator."""
        budget = self.network.device.micro_batch_tokens * 2**20 // token_bytes(self.network)
        state = state_bytes(self.network.mixers) / token_bytes(self.network)
        prompts: set[bytes] = set()
        longest = room = 0
        for count, request in enumerate(requests):
            prompts.add(request.prompt.tobytes())
            longest, room = max(longest, len(request.prompt)), max(room, request.room)
            if count and len(prompts) * longest + (count + 1) * (room + state) > budget:
                return count
        return len(requests)

    def _run(self, wave: Sequence[Request]) -> Iterator[tuple[Request, Sample]]:
        put, stop_ids = self.network.device.put, list(self.rules.stop_ids)
        decoders = [_open(network, wave, self.rules.memories.get(network)) for network in self.networks]
        rooms, rows = np.array([request.room for request in wave]), np.arange(len(wave))
        uniforms = np.stack([np.resize(request.uniforms(), rooms.max()) for request in wave])
        ids, logprobs = np.empty_like(uniforms, np.int32), np.empty_like(uniforms)
        for step in range(rooms.max()):
            give_way()
            draws = put(torch.from_numpy(uniforms[rows, step, None]))
            tokens, found = draw([decoder.logits for decoder in decoders], draws, self.rules)
            ids[rows, step], logprobs[rows, step] = tokens[:, 0].tolist(), found[:, 0].tolist()
            stopped = np.isin(ids[rows, step], stop_ids)
            ended = stopped | (rooms[rows] == step + 1)
            for place, row in zip(np.flatnonzero(ended).tolist(), rows[ended], strict=True):
                answer = ids[row, : step + 1].copy()
                for decoder in decoders:
                    if isinstance(decoder, ResumingDecoder):
                        decoder.remember(place, wave[row], answer)
                yield wave[row], Sample(answer, logprobs[row, : step + 1].copy(), bool(stopped[place]))
            if not len(keep := fill_gaps(~ended)):
                return
            rows, tokens = rows[keep], tokens[put(torch.from_numpy(keep))]
            for decoder in decoders:
                decoder.advance(keep, tokens)


def text_layers(network: Network) -> Iterator[torch.nn.Module]:
    """Those to prepack. An image's features must not depend on who asked for them first."""
    return (layer for layer in network.stock.modules() if layer not in network.senses)


def _open(network: Network, wave: Sequence[Request], memory: Memory | None) -> Decoder:
    distinct = {request.prompt.tobytes(): request.prompt for request in wave}
    places = {key: place for place, key in enumerate(distinct)}
    owners = np.array([places[request.prompt.tobytes()] for request in wave])
    if memory and network.backend.packed:
        return ResumingDecoder(memory, list(distinct.values()), owners, np.array([r.episode for r in wave]))
    if isinstance(network, CausalNetwork) and network.backend.packed:
        return TreeDecoder(network, list(distinct.values()), owners)
    return StockDecoder(network, list(distinct.values()), owners)
