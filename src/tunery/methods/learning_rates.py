"""The default learning rates that follow the model's size. docs/defaults.md has the runs that chose them."""

import math

from tunery.methods.method import Resolved
from tunery.settings.model import Lora


def supervised_rate(job: Resolved) -> float:
    # No one rate suits all sizes: Adam's step on a layer's output grows with its width.
    rate, lora = 0.12 / _hidden_size(job), job.recipe.lora
    return _rounded(min(6e-4, 10 * rate) * _for_scale(lora)) if lora else min(2e-4, round(rate, 6))


def rl_rate(job: Resolved, critic: bool) -> float:
    rate, lora = _policy_rate(job) * math.sqrt(min(job.recipe.batch_size, 64) / 16), job.recipe.lora
    rate *= 2 if critic else 1  # at GRPO's rate, they learn far more slowly
    return _rounded(10 * rate * _for_scale(lora) if lora else rate)


def dpo_rate(job: Resolved) -> float:
    return 5e-5 if job.recipe.lora else _rounded(max(2e-6, _policy_rate(job) / 5))


def _policy_rate(job: Resolved) -> float:
    """From what learns on the smallest models to the 1e-6 or so that is usual at 7B parameters."""
    return min(5e-5, 32 / _hidden_size(job) ** 2)


def _hidden_size(job: Resolved) -> int:
    return getattr(job.config.get_text_config(), "hidden_size", None) or 2048


def _for_scale(lora: Lora) -> float:
    """The rates are for an alpha of 32. A larger one multiplies each update."""
    alpha = (lora.alpha or 2 * lora.rank) * (math.sqrt(lora.rank) if lora.rslora else 1)
    return min(1, math.sqrt(32 / alpha))


def _rounded(rate: float) -> float:
    return float(f"{rate:.2g}")
