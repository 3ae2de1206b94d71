"""A frozen vision encoder's output for each image, kept in host memory."""

from collections import OrderedDict
from typing import NamedTuple, Self

from torch import Tensor

_RECENT_SHARE = 0.25


class Encoded(NamedTuple):
    """An image as it reaches the projector."""

    calls: list[tuple[str, Tensor]]
    """Each projector's name and input."""
    order: Tensor
    """[levels, placeholders]: which row of their joined outputs each feature is."""
    listed: bool = True
    """Whether the model takes a list of each image's features, rather than one tensor."""

    @property
    def nbytes(self) -> int:
        return sum(states.nbytes for _, states in self.calls) + self.order.nbytes


class TowerCache:
    """Epochs pass over all images, so evicting the oldest would keep none until its next turn.

    The first to come stay for the run. The rest take turns in a smaller part, which serves one step.
    """

    def __init__(self, room: float) -> None:
        self._staying: dict[int, Encoded] = {}
        self._recent: OrderedDict[int, Encoded] = OrderedDict()
        self.room, self._staying_bytes, self._recent_bytes = room, 0, 0

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __contains__(self, key: int) -> bool:
        return key in self._staying or key in self._recent

    def get(self, key: int) -> Encoded | None:
        if key in self._recent:
            self._recent.move_to_end(key)
        return self._staying.get(key) or self._recent.get(key)

    def put(self, key: int, encoded: Encoded) -> None:
        if self._staying_bytes + encoded.nbytes <= (1 - _RECENT_SHARE) * self.room:
            self._staying[key] = encoded
            self._staying_bytes += encoded.nbytes
            return
        self._recent[key] = encoded
        self._recent_bytes += encoded.nbytes
        while self._recent and self._recent_bytes > _RECENT_SHARE * self.room:
            self._recent_bytes -= self._recent.popitem(last=False)[1].nbytes
