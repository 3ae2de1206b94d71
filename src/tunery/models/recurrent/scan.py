"""The recurrence of gated DeltaNet and Mamba 2, over the pieces of a tree or for one more token.

For each head, `state = exp(decay) * state + strength * outer(key, value)`, and the output is `query @ state`.
The delta rule has queries and keys of length 1, and takes from the value what the state holds for its key.
Within a chunk that is a few matmuls (Yang et al., 2024, arXiv:2412.06464), and only chunks wait for others.
"""

from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tunery.models.recurrent.pieces import Level, Pieces

_EPSILON = 1e-6


class Scan(NamedTuple):
    query: Tensor
    key: Tensor
    """[tokens, key heads, key dim]. Each serves some neighbouring heads."""
    value: Tensor
    """[tokens, heads, value dim]"""
    decay: Tensor
    strength: Tensor
    """[tokens, heads]"""
    delta: bool

    def zeros(self, count: int) -> Tensor:
        """States before any token."""
        _, heads, width = self.value.shape
        return self.value.new_zeros(count, heads, self.key.shape[2], width, dtype=torch.float32)


def _for_heads(states: Tensor, heads: int, dim: int = 1) -> Tensor:
    count = heads // states.shape[dim]
    return states if count == 1 else states.repeat_interleave(count, dim, output_size=heads)


def _inverse_length(squares: Tensor) -> Tensor:
    return (squares + _EPSILON).rsqrt()


def _from_parents(states: Tensor, level: Level) -> Tensor:
    return states if level.parents is None else states.index_select(0, level.parents)


def _keep(kept: Tensor, states: Tensor, level: Level) -> None:
    if level.kept:
        kept[level.kept[0]] = states[level.kept[1]]


def in_chunks(scan: Scan, pieces: Pieces, start: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The outputs and the kept states, from plain float32 matmuls on any device. Roots start from `start`."""
    size, heads = pieces.size, scan.value.shape[1]
    assert size

    def chunked(states: Tensor) -> Tensor:
        """[chunks, heads, size, dim]"""
        states = states.index_select(0, pieces.places).unflatten(0, (-1, size)).transpose(1, 2)
        return states.float().contiguous()

    query, key, value = map(chunked, scan[:3])
    # Padding neither fades the state nor writes to it.
    decay, strength = (chunked(x[..., None]) * pieces.real.view(-1, 1, size, 1) for x in scan[3:5])
    # What is left at token i of what token j wrote. A difference of running sums would lose digits.
    fading = decay.expand(-1, -1, -1, size).tril(-1).cumsum(2).exp().tril()
    reading = since_start = decay.cumsum(2).exp()
    mixing, writing = _for_heads(query @ key.mT, heads) * fading, fading[:, :, -1, :, None]
    correction: tuple[Tensor, ...] = ()
    if scan.delta:  # lengths go into the small matrices, which saves passes over the wide ones
        overlaps = _for_heads(key @ key.mT, heads)
        of_key = _inverse_length(overlaps.diagonal(dim1=2, dim2=3))[..., None]
        squares = torch.linalg.vector_norm(query, dim=3, keepdim=True).square()
        of_query = _for_heads(_inverse_length(squares), heads) * key.shape[3] ** -0.5
        system = overlaps * fading * (strength * of_key.square())
        solved = torch.linalg.solve_triangular(
            system, (strength * of_key)[..., 0].diag_embed(), upper=False, unitriangular=True
        )
        correction, mixing, reading = (solved, -since_start * of_key), mixing * of_query, reading * of_query
    else:
        mixing, writing = mixing * strength.mT, writing * strength
    parts = _for_heads(query, heads), _for_heads(key, heads), value, mixing, reading, writing
    counts = [heads * len(level.lengths) for level in pieces.levels]
    by_level = [x.flatten(0, 1).split(counts) for x in (*parts, since_start[:, :, -1:], *correction)]

    outputs, kept = [], scan.zeros(pieces.kept)
    states = scan.zeros(len(pieces.levels[0].lengths)) if start is None else start
    for level, *chunks in zip(pieces.levels, *by_level, strict=True):
        output, states = _chunk(_from_parents(states, level).flatten(0, 1), *chunks)
        outputs.append(output.unflatten(0, (-1, heads)).transpose(1, 2))
        _keep(kept, states := states.unflatten(0, (-1, heads)), level)
    return torch.cat(outputs).flatten(0, 1).index_select(0, pieces.homes), kept


def _chunk(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, mixing: Tensor, reading: Tensor,
    writing: Tensor, lasting: Tensor, *correction: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    if correction:
        solved, recalling = correction
        value = solved.bmm(value.addcmul(key.bmm(state), recalling))
    output = (query.bmm(state) * reading).baddbmm_(mixing, value)
    return output, (state * lasting).baddbmm_(key.mT, value * writing)


def fla(module: str, name: str) -> Any:
    """A function of flash-linear-attention, which takes seconds to import."""
    return getattr(import_module(f"fla.{module}"), name)


def with_fla(scan: Scan, pieces: Pieces, ends: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """The same from flash-linear-attention, one call a level. `ends` are on the device and on the host."""
    heads, dtype = scan.value.shape[1], scan.value.dtype
    inputs = {"q": _for_heads(scan.query, heads), "k": _for_heads(scan.key, heads), "g": scan.decay.float()}
    name = "gated_delta_rule" if scan.delta else "simple_gla"
    kernel = fla(f"ops.{name}", f"chunk_{name}")
    options: dict[str, Any]
    if scan.delta:
        inputs |= {"v": scan.value, "beta": scan.strength}
        options = {"use_qk_l2norm_in_kernel": True}
    else:
        inputs["v"], options = (scan.value * scan.strength[..., None]).to(dtype), {"scale": 1.0}
    counts = [sum(level.lengths) for level in pieces.levels]
    by_level = {name: x.index_select(0, pieces.places)[None].split(counts, 1) for name, x in inputs.items()}
    outputs, states, kept = [], None, scan.zeros(pieces.kept)
    for depth, level in enumerate(pieces.levels):
        output, states = kernel(
            **{name: parts[depth] for name, parts in by_level.items()},
            initial_state=None if states is None else _from_parents(states, level),
            output_final_state=True,
            cu_seqlens=ends[depth][0],
            cu_seqlens_cpu=ends[depth][1],
            **options,
        )
        outputs.append(output[0])
        _keep(kept, states, level)
    return torch.cat(outputs).index_select(0, pieces.homes), kept


def step(scan: Scan, states: Tensor) -> Tensor:
    """One token for each of `states`, which change in place."""
    heads, state = scan.value.shape[1], states.flatten(0, 1)
    query, key, value = (_for_heads(x.float(), heads).flatten(0, 1)[:, None] for x in scan[:3])
    state.mul_(scan.decay.float().exp().reshape(-1, 1, 1))
    if scan.delta:
        query, key = (x * _inverse_length(x.square().sum(2, keepdim=True)) for x in (query, key))
        query, value = query * key.shape[2] ** -0.5, value - key.bmm(state)
    state.addcmul_(key.mT, value * scan.strength.reshape(-1, 1, 1))
    return query.bmm(state).view(scan.value.shape)
