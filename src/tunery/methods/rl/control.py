"""The coefficient of the KL penalty (Ziegler et al., 2019, arXiv:1909.08593, section 2.2)."""

from typing import Any

from tunery.settings.rl import Kl

_GAIN = 0.1
_LARGEST_ERROR = 0.2


class KlControl:
    def __init__(self, settings: Kl) -> None:
        self.coefficient, self._target = settings.coefficient, settings.target

    def observe(self, kl: float) -> None:
        """After a rollout with this KL per token, move towards the target, if there is one."""
        if self._target:
            self.coefficient *= 1 + _GAIN * min(max(kl / self._target - 1, -_LARGEST_ERROR), _LARGEST_ERROR)

    def state_dict(self) -> dict[str, Any]:
        return {"coefficient": self.coefficient}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.coefficient = state["coefficient"]
