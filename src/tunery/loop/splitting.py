"""Splitting a step's examples into micro-batches. The split changes speed and memory, never the gradient."""

from collections.abc import Sequence
from itertools import pairwise

from tunery.core.types import Example
from tunery.models.batch import distinct_tokens, shared_length, sort_key
from tunery.models.networks.network import Network


def example_tokens(network: Network, example: Example) -> int:
    """The tokens that the example takes in a forward pass by itself."""
    if not network.backend.packed:
        return len(example.parts) * max(map(len, example.parts))
    if not network.sharing:
        return example.tokens
    rows = [part.ids for part in example.parts]
    return distinct_tokens(rows, [network.rope.scale(len(ids)) for ids in rows])


def micro_batches(network: Network, examples: Sequence[Example], budget: int) -> list[list[int]]:
    """Groups of indices, as few and as even as `budget` tokens allow. A longer example goes alone."""
    if network.alone:
        return [[index] for index in range(len(examples))]
    scales = [network.rope.scale(len(example.parts[0])) for example in examples]
    if network.sharing:
        order = sorted(range(len(examples)), key=lambda at: (scales[at], sort_key(examples[at].parts[0].ids)))
    else:
        order = sorted(range(len(examples)), key=lambda index: -max(map(len, examples[index].parts)))
    ordered = [examples[index] for index in order]
    alone = [example_tokens(network, example) for example in ordered]
    shared = [0] * len(ordered)
    if network.sharing:
        shared[1:] = (
            shared_length(examples[a].parts[0].ids, examples[b].parts[0].ids) * (scales[a] == scales[b])
            for a, b in pairwise(order)
        )

    def cut(limit: int) -> list[list[int]]:
        groups: list[list[int]] = []
        filled = width = 0
        for place, example in enumerate(ordered):
            added = alone[place] - shared[place] if network.backend.packed else len(example.parts) * width
            if not groups or filled + added > limit:
                groups.append([])
                filled, added, width = 0, alone[place], max(map(len, example.parts))
            groups[-1].append(order[place])
            filled += added
        return groups

    fewest, low, high = len(cut(budget)), 0, budget
    while low < high:  # the smallest limit that needs no more micro-batches
        middle = (low + high) // 2
        low, high = (low, middle) if len(cut(middle)) <= fewest else (middle + 1, high)
    return cut(high)
