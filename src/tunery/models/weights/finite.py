"""Whether weights hold NaN or an infinity."""

from collections.abc import Iterable

import torch


def is_finite(tensors: Iterable[torch.Tensor]) -> bool:
    # The extremes take no copy, and unlike a sum they cannot overflow.
    ends = [torch.stack(t.detach().aminmax()).float() for t in tensors if t.is_floating_point() and t.numel()]
    return not ends or bool(torch.stack(ends).isfinite().all())


def first_not_finite(model: torch.nn.Module) -> str | None:
    """Of a sharded model, in this process's shards."""
    own = ((name, p.to_local() if hasattr(p, "to_local") else p) for name, p in model.named_parameters())
    return next((name for name, weight in own if not is_finite([weight])), None)
