"""The start-up check that lets fast backends run on architectures and devices that we have never seen."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from tunery.core.errors import in_brief
from tunery.core.types import Example
from tunery.devices.device import is_out_of_memory
from tunery.models.backends import PADDED, Backend, Blockwise
from tunery.models.batch import example_of, sort_key
from tunery.models.networks.network import TOLERANCE, Network
from tunery.models.weights.masters import Weights

_MUTED, _HEARD = [0, 2], [1, 3, 4]
"""Of the probe's sequences, the muted lie just before a new document and just before a new branch."""
_LONG = 12
"""A long probe has this many times the tokens: over 500, as kernels treat one or two tiles apart."""


class Objection(NamedTuple):
    reason: str
    certain: bool = True
    """Whether no rounding can explain it."""


def disagreement(network: Network, errors: Mapping[str, float]) -> Objection | None:
    """`errors` has that of a result, and may then have that of a gradient, each under its name."""
    for (name, error), most in zip(errors.items(), TOLERANCE[network.device.precision], strict=False):
        if not error <= most:  # NaN fails too
            return Objection(f"{name} differs from the standard implementation's by {error:.2g}", False)
    return None


class _Trial(NamedTuple):
    losses: torch.Tensor
    gradients: list[torch.Tensor]
    at_tokens: list[torch.Tensor]
    """The gradient at the embeddings, which frozen weights have too. A replayed graph does not show it."""
    leaks: bool


class Guard:
    """Compares backends with the standard implementation. Ranks share each verdict, to take one backend."""

    def __init__(self, network: Network, weights: Weights, sample: Sequence[Example], long: bool) -> None:
        self.network, self.weights, self.sample = network, weights, sample
        limit = getattr(network.stock.config.get_text_config(), "max_position_embeddings", None) or 0
        limit = network.rope.limit or limit  # a rescaled batch would bypass the graphs that it is to check
        self.scale = 1 if not long else _LONG if limit <= 0 else min(_LONG, max(1, (limit - 2) // 14))
        self._expected: dict[int, _Trial] = {}
        self._expected_with_image: torch.Tensor | None = None

    def objection(self, backend: Backend) -> str | None:
        # In 16 bits, rounding now and then ruins a gradient. A bug ruins it on other tokens too.
        for attempt in range(1 if self.network.device.precision == "fp32" else 3):
            if attempt not in self._expected:
                with self.network.taking(PADDED):
                    self._expected[attempt] = self._trial(self.probe(attempt))
            found = self.verdict(partial(self._compare, backend, attempt))
            if found is None or found.certain:
                break
        if self.network.vision and not found:
            found = self.verdict(partial(self._compare_with_image, backend))
        return found.reason if found else None

    @torch.no_grad()
    def _compare_with_image(self, backend: Backend) -> Objection | None:
        """Two rows that share an image. It may be a thousand tokens, so they get no backward pass."""
        network, vision = self.network, self.network.vision
        assert vision and vision.sample is not None
        if vision.two_way and backend.packed and not isinstance(backend, Blockwise):
            return Objection("attention is bidirectional within an image")
        rows = [np.concatenate([vision.sample, example.parts[0].ids[1:9]]) for example in self.probe(0)[:2]]
        probe = [example_of(ids, len(vision.sample)) for ids in rows]

        def losses(backend: Backend) -> torch.Tensor:
            with network.without_dropout(), network.taking(backend):
                return network.probed(probe)

        if self._expected_with_image is None:
            self._expected_with_image = losses(PADDED)
        error = _relative([self._expected_with_image], [losses(backend)])
        return disagreement(network, {"after an image, its loss": error})

    def neighbours(self) -> Objection | None:
        """Whether a padded batch gives other results than its examples do one at a time."""
        network, probe = self.network, self.probe(0)
        with torch.no_grad(), network.without_dropout() if network.dropout else nullcontext():
            together, *apart = map(network.probed, (probe, *zip(probe)))
        error = _relative([torch.cat(apart)], [together])
        if error > TOLERANCE[network.device.precision][0]:
            return Objection(f"its loss changes by {error:.2g} in a batch with other examples")
        return None

    def verdict(self, check: Callable[[], Objection | None]) -> Objection | None:
        """What `check` finds, or fails with, on any process."""
        try:
            found = check()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            found = Objection(in_brief(error))
        return next(filter(None, self.network.device.team.gather(found)), None)

    def warm_up(self, backend: Backend, tokens: int) -> None:
        """A training micro-batch of about `tokens`: the compiler tunes its kernels to the first size."""
        count = -(-tokens // (46 * self.scale))
        examples = [example for number in range(count) for example in self.probe(number)]
        self.network.checkpoint_layers(len(self.network.blocks))
        try:
            with self.network.taking(backend):
                self._backward(self.network.probed(examples))
        finally:
            self.network.checkpoint_layers(0)

    def probe(self, number: int) -> list[Example]:
        """A few sequences, the last three of which branch from one prefix.

        They come from the data and start as it does: on random tokens, a real model's 16-bit gradient can
        be off by several times its size.
        """
        rows = [self.sample[(number + at) % len(self.sample)].parts[0].ids for at in range(self.scale)]
        rows = [ids[ids >= 0] for ids in rows]  # a piece of an image is no image
        stream = np.resize(np.concatenate([ids[1:] for ids in rows]), 46 * self.scale + number)[number:]
        *pieces, left, right = np.split(stream, np.array([13, 21, 30, 38]) * self.scale)
        sequences = sorted((np.concatenate([rows[0][:1], piece]) for piece in pieces), key=sort_key)
        twins = [np.concatenate([sequences[-1][: 6 * self.scale], piece]) for piece in (left, right)]
        sequences[-1:] = sorted([sequences[-1], *twins], key=sort_key)
        return [example_of(ids) for ids in sequences]

    def _compare(self, backend: Backend, attempt: int) -> Objection | None:
        with self.network.taking(backend):
            if backend.captured:  # the same tree with other tokens, so that the graph cannot hold these
                self._trial([example_of(np.abs(one.parts[0].ids - 1)) for one in self.probe(attempt)])
            found, expected = self._trial(self.probe(attempt)), self._expected[attempt]
        if found.leaks:
            return Objection("its layers carry state from one document to the next")
        seen = len(found.at_tokens)
        loss = _relative([expected.losses], [found.losses])
        gradient = _relative(
            expected.gradients + expected.at_tokens[:seen], found.gradients + found.at_tokens
        )
        return disagreement(self.network, {"its loss": loss, "its gradient": gradient})

    def _trial(self, probe: list[Example]) -> _Trial:
        """The muted examples' losses are left out, so any gradient at their tokens is a leak."""
        network = self.network
        with network.without_dropout() if network.dropout else nullcontext(), torch.enable_grad():
            batch = network.lay_out(probe)
            with _embeddings(network) as embedded:
                losses = network(type(network).probe, batch)[_HEARD]
            self._backward(losses)
        gradients = [_thinned(m.grad) for m in self.weights.masters.values() if m.grad is not None]
        if not embedded:
            return _Trial(losses.detach().float(), gradients, [], False)
        at_tokens = embedded[0].grad
        assert at_tokens is not None
        muted, heard = (np.concatenate([batch.branches[i].places for i in some]) for some in (_MUTED, _HEARD))
        leaks = network.backend.packed and bool(at_tokens[0, batch.tensor(np.setdiff1d(muted, heard))].any())
        # Backends lay tokens out differently, so the gradients at tokens are compared as one sum.
        # Gemma 3n's is NaN at padding, where it takes the root of an embedding of zeros.
        return _Trial(losses.detach().float(), gradients, [at_tokens.float().nansum((0, 1))], leaks)

    def _backward(self, losses: torch.Tensor) -> None:
        self.weights.zero_gradient()
        if losses.requires_grad:  # not in an encoder-decoder that is only scored
            (losses.mean() / (16 * self.scale)).backward()
        self.weights.collect_gradient()


def _thinned(gradient: torch.Tensor) -> torch.Tensor:
    """A copy of a small gradient, and an even sample of a big one, as whole copies might not fit."""
    return gradient.flatten()[:: 1 if gradient.numel() < 2**16 else 31].clone()


def _relative(expected: Sequence[torch.Tensor], found: Sequence[torch.Tensor]) -> float:
    if not expected and not found:
        return 0.0
    gaps = torch.stack([(a - b).norm(dtype=torch.float32) for a, b in zip(expected, found, strict=True)])
    return float(gaps.norm() / torch.stack([a.norm(dtype=torch.float32) for a in expected]).norm())


@contextmanager
def _embeddings(network: Network) -> Iterator[list[torch.Tensor]]:
    """Collect the token embeddings, as tensors that take a gradient even when their layer is frozen."""
    collected = []

    def collect(module: object, inputs: object, output: torch.Tensor) -> torch.Tensor:
        collected.append(output.requires_grad_())
        output.retain_grad()
        return output.clone()  # some models scale it in place

    layer = network.stock.get_input_embeddings()
    with nullcontext() if network.backend.captured else layer.register_forward_hook(collect):
        yield collected
