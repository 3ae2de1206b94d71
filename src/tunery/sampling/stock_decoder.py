"""Decoding with `transformers`' own code and KV cache: recurrent models, encoder-decoders, padded runs."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import Cache
from transformers.modeling_outputs import BaseModelOutput

from tunery.core.images import image_keys
from tunery.core.types import Ids
from tunery.devices.device import is_out_of_memory
from tunery.models.batch import Indices
from tunery.models.networks.network import TOLERANCE, Network
from tunery.models.networks.seq2seq import decoder_start


def pads_left(network: Network, prompt: Ids) -> bool:
    """Whether padding leaves a row as it is. RWKV reads padding, and BART's decoder counts its positions."""
    if network.pads_left is None:
        prompt = prompt[prompt >= 0]
        short, rows = prompt[:8], np.arange(2)
        found = []
        for other in (short, np.resize(prompt, 24)):
            decoder = StockDecoder(network, [short, other], rows)
            decoder.advance(rows, decoder.ids[:, -1:])
            found.append(decoder.logits[0].float().log_softmax(0))
        gap = (found[0] - found[1]).nan_to_num().abs().mean()
        network.pads_left = bool(gap <= TOLERANCE[network.device.precision][1])
    return network.pads_left


class StockDecoder:
    """`prompts` are distinct, and each is read once; `owners[row]` is the row's prompt."""

    logits: torch.Tensor

    def __init__(self, network: Network, prompts: Sequence[Ids], owners: Indices) -> None:
        self.network = network
        self.model: Any = network.stock
        self.accepted = inspect.signature(self.model.forward).parameters
        self.cache: Cache | None = None
        self.encoded: torch.Tensor | None = None
        config = self.model.config
        ids = np.zeros((2, len(prompts), max(map(len, prompts))), np.int64)
        for row, prompt in enumerate(prompts):
            # A decoder continues from the last column, so its padding is on the left.
            where = slice(len(prompt)) if config.is_encoder_decoder else slice(-len(prompt), None)
            ids[0, row, where], ids[1, row, where] = prompt, 1
        self.ids, self.mask = network.device.put(torch.from_numpy(ids))
        self.positions: torch.Tensor | None = None
        """[axes, rows, tokens], for a model that gives an image's tokens their rows and columns."""
        self.images: dict[str, object] = {}
        if network.vision and (keys := image_keys(np.concatenate(prompts))):
            self.images = network.vision.encoded(keys)
            if network.vision.has_axes:
                found = [network.vision.positions(prompt) for prompt in prompts]
                axes = [np.pad(own, ((0, 0), (ids.shape[2] - own.shape[1], 0))) for own in found]
                self.positions = network.device.put(torch.from_numpy(np.stack(axes, 1)))
        if config.is_encoder_decoder:
            self.encoded = self.model.get_encoder()(input_ids=self.ids, attention_mask=self.mask)[0]
            self.ids = self.ids.new_full((len(prompts), 1), decoder_start(config))
        self.use_cache, self.padded = True, len(set(map(len, prompts))) > 1
        try:
            self._run()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self.use_cache = False  # xLSTM's cache fits only some sizes
            self._run()
        self._select(owners)

    def advance(self, keep: Indices, tokens: torch.Tensor) -> None:
        self._select(keep)
        self.ids = torch.cat([self.ids, tokens], 1)
        if self.positions is not None:
            self.positions = torch.cat([self.positions, self.positions[..., -1:] + 1], 2)
        if self.encoded is None:
            self.mask = torch.cat([self.mask, torch.ones_like(tokens)], 1)
        self._run()

    def _select(self, rows: Indices) -> None:
        if np.array_equal(rows, np.arange(len(self.ids))):
            return
        index: Any = self.network.device.put(torch.from_numpy(rows))
        self.ids, self.mask, self.logits = self.ids[index], self.mask[index], self.logits[index]
        if self.encoded is not None:
            self.encoded = self.encoded[index]
        if self.positions is not None:
            self.positions = self.positions[:, index]
        if self.cache is not None:
            self.cache.reorder_cache(index)
            if states := getattr(self.cache, "linear_cache", None):  # MiniMax's, which that leaves out
                states[:] = [state[index] if len(state) else state for state in states]

    def _run(self) -> None:
        first = self.cache is None
        inputs: dict[str, Any] = {"attention_mask": self.mask, "use_cache": self.use_cache}
        if self.encoded is not None:
            inputs["encoder_outputs"] = BaseModelOutput(last_hidden_state=self.encoded)
        elif self.positions is not None:
            inputs["position_ids"] = self.positions
        elif self.padded and "position_ids" in self.accepted:  # else the model's own: RoBERTa's start at 2
            inputs["position_ids"] = (self.mask.cumsum(1) - 1).clamp(min=0)
        if "logits_to_keep" in self.accepted:
            inputs["logits_to_keep"] = 1
        inputs = self.model.prepare_inputs_for_generation(
            self.network.plain(self.ids),
            next_sequence_length=None if first else 1,
            cache=self.cache,
            is_first_iteration=first,
            **inputs,
        )
        if first and self.network.vision and self.images:
            inputs |= self.images | self.network.vision.types(self.ids)
        output = self.model(**inputs)
        self.logits = output.logits[:, -1]
        # A model that keeps its state in some other form reads all its tokens again at each step.
        self.cache = next((value for value in output.values() if isinstance(value, Cache)), None)
