"""Decoding for a GPU: a fixed number of slots, in which a row that ends gives its place to one that waits.

A step keeps its whole state on the device and has one shape, so it is captured once and then replayed. The
host looks every few steps, to collect completions and to seat more rows.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial

import numpy as np
import torch

from tunery.core.types import Ids
from tunery.core.users_code import give_way
from tunery.models.networks.causal import CausalNetwork
from tunery.models.networks.network import Network
from tunery.models.recurrent.mixers import state_bytes
from tunery.sampling.cache import RUN, Cache, Places, token_bytes
from tunery.sampling.drawing import draw
from tunery.sampling.generator import Request, Rules, Sample
from tunery.sampling.merging import merged, merged_bytes
from tunery.sampling.resuming import recall

MOST_SLOTS = 256
_STEPS_BETWEEN_LOOKS = 8
_LOGIT_BYTES = 16
"""A row's logits, with the copies that drawing makes."""
_MERGING_REPAID_AT = 32


def decoding_bytes(network: Network, slots: int, prompts: int, longest: int, room: int) -> float:
    """For `slots` rows that add `room` tokens to `prompts` distinct prompts of up to `longest`."""
    vocabulary = network.stock.config.get_text_config().vocab_size
    kept = (slots * room + prompts * longest) * token_bytes(network)
    return kept + (slots + prompts) * state_bytes(network.mixers) + slots * vocabulary * _LOGIT_BYTES


def slot_budget(network: Network) -> float:
    """The bytes that decoding may take. With episodes, their memory has half."""
    return network.sampling_bytes or 0.6 * network.device.free_memory()


class Slots:
    def __init__(self, network: CausalNetwork, rules: Rules) -> None:
        self.network, self.rules, self.networks = network, rules, rules.networks(network)
        self.rows = MOST_SLOTS

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[Request, Sample]]:
        decoder, device = self.network.decoder, self.network.device
        assert decoder
        seating, spare = self._seating(requests)
        with ExitStack() as stack:
            caches = []
            for network in self.networks:
                stack.enter_context(network.taking(decoder))
                if seating.room >= _MERGING_REPAID_AT and merged_bytes(network) <= spare:
                    stack.enter_context(merged(network))
                cache = Cache(network, decoder.kernel, seating.places, seating.holders)
                caches.append(stack.enter_context(closing(cache)))
            table, waiting = _Table(self.network, self.rules, seating), deque(requests)
            step: Callable[[], object] = partial(table.step, caches)
            for turn in range(len(requests)):
                seated, prompts = seating.seat(waiting)
                seating.shifts |= {cell: self.network.shift(prompt) for cell, prompt in prompts.items()}
                starts, holders = list(map(seating.start_of, prompts)), [seating.slots + c for c in prompts]
                for cache in caches:
                    if prompts and (memory := self.rules.memories.get(cache.network)):
                        episodes = list(map(seating.episodes_of, prompts))
                        recall(cache, memory, list(prompts.values()), episodes, starts, holders)
                    elif prompts:
                        cache.fill(list(prompts.values()), starts, holders)
                    cache.seat(seated, (seating.slots + seating.cell_of[seated]).tolist())
                table.load(seating, seated)
                if decoder.captured and not turn:
                    device.recurring_capture.rehearse(step)  # these are steps like any other
                    step = device.recurring_capture.record(step)[1]
                # Reading prompts holds up every row, so it waits for a quarter of the slots.
                busy = seating.busy
                alive = table.run(step, until=max(0, min(busy - 1, seating.slots * 3 // 4)) if waiting else 0)
                for slot, request, found in table.answers(seating.free(alive)):
                    for cache in caches:
                        self._remember(cache, slot * seating.room, request, found)
                    yield request, found
                if not waiting and not seating.busy:
                    return

    def _remember(self, cache: Cache, start: int, request: Request, found: Sample) -> None:
        """Give back the keys that the row wrote after `start`, where a slot writes once its row has ended.

        Not where layers carry state: a slot's has run on since then, so the completion is read again.
        """
        memory = self.rules.memories.get(cache.network)
        if memory and not cache.network.mixers:
            added = cache.stretch(memory.layers, slice(start + 1, start + len(found.ids)))
            memory.extend(request.episode, request.prompt, found.ids[:-1], added, ())

    def _seating(self, requests: Sequence[Request]) -> tuple["_Seating", float]:
        """As many slots as fit, and the bytes that they leave to each network."""
        budget = slot_budget(self.network) / (2 if self.rules.memories else 1)
        distinct = len({request.prompt.tobytes() for request in requests})
        longest, room = max(len(r.prompt) for r in requests), max(r.room for r in requests)
        for rows in range(min(self.rows, len(requests)), 0, -1):
            self.rows = rows
            # A group's last row keeps its prompt, so more prompts are held than full groups would need.
            prompts = min(distinct, rows, 4 * -(-rows * distinct // len(requests)))
            spare = budget / len(self.networks) - decoding_bytes(self.network, rows, prompts, longest, room)
            if spare >= 0:
                break
        return _Seating(max(2, self.rows), prompts, longest, room), spare  # one row would compile again


class _Seating:
    """On the host: which request sits in each slot, and which prompt lies in each cell of the cache."""

    def __init__(self, slots: int, cells: int, longest: int, room: int) -> None:
        self.slots, self.longest, self.room = slots, longest, room
        self.places, self.holders = slots * room + cells * longest, slots + cells
        self.requests: dict[int, Request] = {}
        self.cell_of = np.full(slots, -1)
        self._prompts = [b""] * cells
        self.shifts: dict[int, int] = {}
        """`Network.shift` of each cell's prompt."""

    @property
    def busy(self) -> int:
        return len(self.requests)

    def seat(self, waiting: deque[Request]) -> tuple[list[int], dict[int, Ids]]:
        """The slots that got a request, and the prompts to read, by their cells."""
        seated, prompts = [], {}
        for slot in np.flatnonzero(self.cell_of < 0).tolist()[: len(waiting)]:
            prompt = waiting[0].prompt
            if prompt.tobytes() not in self._prompts:
                if not len(unused := np.setdiff1d(np.arange(len(self._prompts)), self.cell_of)):
                    break
                self._prompts[unused[0]], prompts[unused[0]] = prompt.tobytes(), prompt
            self.cell_of[slot], self.requests[slot] = self._prompts.index(prompt.tobytes()), waiting.popleft()
            seated.append(slot)
        return seated, prompts

    def free(self, alive: Sequence[int]) -> dict[int, Request]:
        ended = {slot: self.requests.pop(slot) for slot in list(self.requests) if not alive[slot]}
        self.cell_of[list(ended)] = -1
        return ended

    def episodes_of(self, cell: int) -> list[int]:
        return [request.episode for slot, request in self.requests.items() if self.cell_of[slot] == cell]

    def start_of(self, cell: int) -> int:
        return self.slots * self.room + cell * self.longest

    def tables(self) -> np.ndarray:
        """By slot: its prompt's start, its length less 1, the row's room, its shift, and `run_ends`."""
        tables, start = np.zeros((5, self.slots), np.int32), 0
        for slot, cell in enumerate(self.cell_of):
            if request := self.requests.get(slot):
                tables[:4, slot] = (
                    self.start_of(cell),
                    len(request.prompt) - 1,
                    request.room,
                    self.shifts[cell],
                )
            if slot + 1 in (self.slots, start + RUN) or self.cell_of[slot + 1] != cell:
                start = slot + 1
            tables[4, slot] = start
        return tables


class _Table:
    """On the device: each slot's state. A slot without a live row computes too, and changes nothing."""

    def __init__(self, network: CausalNetwork, rules: Rules, seating: _Seating) -> None:
        self.rules, self.put = rules, network.device.put
        zeros, slots = partial(torch.zeros, device=network.device.torch), seating.slots
        self.tables, self.state = zeros(5, slots, dtype=torch.int32), zeros(3, slots, dtype=torch.int64)
        self.own_starts = self.put(torch.arange(slots, dtype=torch.int32) * seating.room)
        # One column more, for what a slot draws after its row has ended.
        self.uniforms, self.logprobs = zeros(2, slots, seating.room + 1)
        self.ids = zeros(slots, seating.room + 1, dtype=torch.int64)
        self.stop_ids = self.put(torch.tensor(sorted(rules.stop_ids), dtype=torch.int64))

    def load(self, seating: _Seating, seated: list[int]) -> None:
        self.tables.copy_(self.put(torch.from_numpy(seating.tables())))
        if requests := [seating.requests[slot] for slot in seated]:
            slots = self.put(torch.tensor(seated))
            # A prompt's last token is read as the row's first step.
            self.state[:, slots] = self.put(torch.tensor([[int(r.prompt[-1]), 0, 1] for r in requests])).T
            uniforms = np.stack([np.resize(request.uniforms(), seating.room + 1) for request in requests])
            self.uniforms[slots] = self.put(torch.from_numpy(uniforms))

    def step(self, caches: list[Cache]) -> None:
        (tokens, made, alive), (starts, counts, rooms, shifts, run_ends) = self.state, self.tables
        places = Places(starts, counts, self.own_starts, (made * alive).int(), run_ends, shifts)
        logits = [cache.network.head(cache.step(tokens, places)) for cache in caches]  # type: ignore[operator]
        drawn, logprobs = draw(logits, self.uniforms.gather(1, made[:, None]), self.rules)
        self.ids.scatter_(1, made[:, None], drawn)
        self.logprobs.scatter_(1, made[:, None], logprobs)
        tokens.copy_(drawn[:, 0])
        made += alive
        alive *= (drawn != self.stop_ids).all(1) & (made < rooms)

    def run(self, step: Callable[[], object], until: int) -> list[int]:
        """Step until no more than `until` rows are alive, and say which are."""
        while True:
            give_way()
            left = ((self.tables[2] - self.state[1]) * self.state[2]).tolist()
            if np.count_nonzero(left) <= until:
                return left
            for _ in range(min(_STEPS_BETWEEN_LOOKS, max(left))):
                step()

    def answers(self, ended: dict[int, Request]) -> Iterator[tuple[int, Request, Sample]]:
        made, ids, logprobs = (x.cpu().numpy() for x in (self.state[1], self.ids, self.logprobs))
        for slot, request in ended.items():
            found = ids[slot, : made[slot]].astype(np.int32)
            stopped = int(found[-1]) in self.rules.stop_ids
            yield slot, request, Sample(found, logprobs[slot, : made[slot]].copy(), stopped)
