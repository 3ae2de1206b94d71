"""Kahneman-Tversky Optimization (Ethayarajh et al., 2024, arXiv:2402.01306), from single rated answers.

An answer's reward is beta times its log-probability ratio to the reference. A desirable one should rise above
a baseline, and an undesirable one fall below it. The baseline is the mean reward of answers put after other
rows' prompts. The paper takes it over a micro-batch; here it is over the whole step, and 0 in evaluation.

Try: tunery train --method kto --model HuggingFaceTB/SmolLM2-135M-Instruct --data thumbs.jsonl
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from tunery.core.console import warn
from tunery.core.metric import Metric, ratio
from tunery.core.types import Example, Rated
from tunery.data.encoders.rated import RatedEncoder
from tunery.loop.objective import Loss, Mean, Sweep
from tunery.methods.method import Companion, Resolved, Stores
from tunery.methods.preference import dpo
from tunery.methods.supervised import sft
from tunery.models.batch import Batch
from tunery.models.networks.frozen import Reference
from tunery.models.networks.network import LanguageNetwork
from tunery.settings.rl import RewardSettings

_LOPSIDED = 1.5
"""The paper advises a ratio of 1 to 4/3 between the weighted labels."""


@dataclass(frozen=True)
class Kto:
    reference: Reference
    settings: RewardSettings
    max_length: int
    baseline: float = 0.0

    def count(self, example: Example) -> float:
        return 1.0

    def for_step(self, examples: Sequence[Example], sweep: Sweep) -> "Kto":
        if len(examples) == 1:  # there is no other prompt to put its answer after
            return self
        mismatched = [self._answered(example, examples[at - 1]) for at, example in enumerate(examples)]
        rewards = sweep(lambda network, batch: self._rewards(network, batch).tolist(), mismatched)
        return replace(self, baseline=max(0.0, float(np.mean(rewards))))

    def __call__(self, network: LanguageNetwork, batch: Batch) -> Loss:
        losses, rewards, good = self._judged(network, batch)
        metrics = {
            "desirable_reward": Mean((rewards * good).sum(), good.sum()),
            "undesirable_reward": Mean((rewards * (1 - good)).sum(), (1 - good).sum()),
            "baseline": Mean(self.baseline * len(losses), len(losses)),
        }
        return Loss(losses, metrics)

    def records(self, network: LanguageNetwork, batch: Batch) -> list[dict[str, Any]]:
        losses, rewards, good = self._judged(network, batch)
        # A reward of 0, which every row has before the first update, is half right.
        right = (rewards.sign() * (2 * good - 1) + 1) / 2
        rows = torch.stack([losses, rewards, right], 1).tolist()
        return [dict(zip(("loss", "reward", "accuracy"), row, strict=True)) for row in rows]

    def _rewards(self, network: LanguageNetwork, batch: Batch) -> torch.Tensor:
        return dpo.rewards(self.reference, self.settings.beta, network, batch)

    def _judged(self, network: LanguageNetwork, batch: Batch) -> tuple[torch.Tensor, ...]:
        """[examples] each: the loss, the reward, and 1 for a desirable answer."""
        good = np.array([example.read(Rated).desirable for example in batch.examples])
        weights = np.where(good, self.settings.desirable_weight, self.settings.undesirable_weight)
        known = np.array([good, weights, np.full(len(good), self.baseline)], np.float32)
        desirable, weight, baseline = batch.tensor(known)
        rewards = self._rewards(network, batch)
        return weight * torch.sigmoid((1 - 2 * desirable) * (rewards - baseline)), rewards, desirable

    def _answered(self, example: Example, other: Example) -> Example:
        """`example`'s prompt with `other`'s answer."""
        (own,), (theirs,) = example.parts, other.parts
        asked = own.ids[: example.read(Rated).prompt_length]
        ids = np.concatenate([asked, theirs.ids[other.read(Rated).prompt_length :]])[: self.max_length]
        weights = (np.arange(len(ids)) >= len(asked)).astype(np.float32)
        return replace(example, parts=(replace(own, ids=ids, weights=weights),))


def _objective(job: Resolved, policy: LanguageNetwork) -> Kto:
    assert job.recipe.max_length
    return Kto(Reference(policy, job.base, job.tokenizer), job.recipe, job.recipe.max_length)


def _resolve(job: Resolved) -> Resolved:
    """For the baseline, the reference and the model each read as many rows again."""
    return replace(dpo.METHOD.resolve(job), companions=(Companion("reference", passes=3),))


def _check(job: Resolved, train: Stores) -> None:
    """Warn if one label outweighs the other, as they are drawn from the sources."""
    recipe = job.recipe
    if recipe.batch_size == 1:
        warn("kto takes its baseline from a step's other rows, so with a batch_size of 1 it is always 0.")
    weighted, drawn = any(source.weight for source in recipe.data), np.zeros(2)
    for source, store in zip(recipe.data, train.values(), strict=True):
        counts = np.bincount([info.desirable for info in store.infos(Rated)], minlength=2)
        drawn += counts * ((source.weight or 1) / len(store) if weighted else 1)
    bad, good = drawn / drawn.sum()
    if not (good and bad):
        instead = "To imitate them, give --method sft." if good else "Add some that are desirable."
        warn(f"Every response is {'un' * (not good)}desirable, and kto learns from having both. {instead}")
        return
    tilt = good * recipe.desirable_weight / (bad * recipe.undesirable_weight)
    if not 1 / _LOPSIDED <= tilt <= _LOPSIDED:
        flag = f"--undesirable-weight {recipe.undesirable_weight * tilt:.3g}"
        if tilt < 1:
            flag = f"--desirable-weight {recipe.desirable_weight / tilt:.3g}"
        warn(
            f"{good:.0%} of the responses are desirable, and with these weights the {'un' * int(tilt < 1)}"
            f"desirable ones count {max(tilt, 1 / tilt):.3g} times as much as the others. "
            f"To balance them, give {flag}."
        )


def _mean_rewards(good: float, bad: float) -> Metric:
    """`good` times the desirable answers' mean reward, plus `bad` times the undesirable ones'."""
    return Metric(
        lambda records: [
            (r["reward"], 1, 0, 0) if r["desirable"] else (0, 0, r["reward"], 1) for r in records
        ],
        lambda sums: (good and good * sums[0] / sums[1]) + (bad and bad * sums[2] / sums[3]),
    )


_METRICS = {
    "loss": ratio("loss"),
    "accuracy": ratio("accuracy"),
    "margin": _mean_rewards(1, -1),
    "desirable_reward": _mean_rewards(1, 0),
    "undesirable_reward": _mean_rewards(0, 1),
}

METHOD = replace(
    dpo.METHOD,
    encoder=partial(dpo.encoder, RatedEncoder),
    objective=_objective,
    scores=partial(sft.scores, _METRICS),
    resolve=_resolve,
    check=_check,
    reads=(*dpo.METHOD.reads, "desirable_weight", "undesirable_weight"),
)
