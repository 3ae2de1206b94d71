"""Keeping evaluation apart from training: a run's holdout, and a warning of what is on both sides."""

from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from tunery.core.console import notice, warn
from tunery.core.errors import DataError, StorageError
from tunery.core.types import Example
from tunery.data.store.feed import Subset, held_out_count, split
from tunery.data.store.holdout import Indices, hold_out
from tunery.data.store.overlap import cached_overlap, overlap
from tunery.data.store.prompts import Keys, count_trained, prompt_keys, question_end
from tunery.data.store.store import Store
from tunery.methods.method import Resolved, Stores
from tunery.storage.folder import Run, record_of
from tunery.storage.staging import staged

HeldOut = Mapping[str, Indices]
"""For each training source, the examples that are evaluated on instead."""
Sets = Mapping[str, Sequence[Example]]
LISTED = {"split": "listed"}
"""In run.json, it says that the run has `_FILE`. A run without it split by the seed alone."""
_FILE = "examples/holdout-{}.npy"
_NOTABLE_OVERLAP = 0.01


def new_split(job: Resolved, train: Stores) -> HeldOut:
    share = job.recipe.eval.holdout
    if not share or job.method.running_text:
        return _by_seed(job, train)
    end = _question_end(job)
    found = hold_out([prompt_keys(store, end) for store in train.values()], share, _seed(job))
    for (name, store), indices in zip(train.items(), found, strict=True):
        if not len(indices):
            raise DataError(
                f"eval.holdout: {name} has too few different prompts to hold some out. "
                "Give a validation set with --eval.data."
            )
        if not 0.8 <= len(indices) / held_out_count(len(store), share) <= 1.25:
            notice(
                f"Holding out {len(indices):,} of the {len(store):,} examples of {name}, "
                "as those with the same prompt stay together."
            )
    return dict(zip(train, found, strict=True))


def _seed(job: Resolved) -> int:
    return job.recipe.seed if job.recipe.eval.holdout_seed is None else job.recipe.eval.holdout_seed


def _by_seed(job: Resolved, train: Stores) -> HeldOut:
    share, seed, contiguous = job.recipe.eval.holdout, _seed(job), job.method.running_text
    return {name: split(store, share, seed, contiguous)[1].indices for name, store in train.items() if share}


def write_split(folder: Path, held_out: HeldOut) -> None:
    for number, indices in enumerate(held_out.values()):
        with staged(folder / _FILE.format(number)) as stage, stage.open("wb") as file:
            np.save(file, indices.astype("<i8"))


def saved_split(run: Run, job: Resolved, train: Stores) -> HeldOut:
    if not job.recipe.eval.holdout or not LISTED.items() <= record_of(run).items():
        return _by_seed(job, train)
    found = {}
    for number, name in enumerate(train):
        try:
            found[name] = np.load(file := run.path / _FILE.format(number), allow_pickle=False)
        except (OSError, ValueError, EOFError) as error:
            raise StorageError(
                f"Cannot read {file}, which lists the held-out examples. Restore it from a copy of the run."
            ) from error
    return found


def warn_of_overlap(job: Resolved, train: Sets, evaluation: Sets, new_run: bool) -> None:
    """Each set is a store, or a subset of one."""
    if not train or not evaluation:
        return
    if job.method.running_text:
        _warn_of_shared_text(train, evaluation, new_run)
        return
    end = _question_end(job)
    trained = np.concatenate([_keys(examples, end) for examples in train.values()])
    for name, examples in evaluation.items():
        asked, same = count_trained(trained, _keys(examples, end))
        if len(asked):
            what = "are trained on too"
            if same < len(asked):
                what = f"have a prompt that is trained on too ({same:,} with the same answer)"
            warn(
                f"{len(asked):,} of the {len(examples):,} examples in '{name}' {what}, so its scores may "
                f"look better than they are. The first is its example {asked[0] + 1:,}. Remove the repeats, "
                "or give other rows."
            )


def _warn_of_shared_text(train: Sets, evaluation: Sets, cached: bool) -> None:
    for name, held_out in evaluation.items():
        if cached:
            share = cached_overlap(
                [(store_of(examples), len(examples)) for examples in train.values()], held_out
            )
        else:
            share = overlap(chain.from_iterable(train.values()), held_out)
        if share >= _NOTABLE_OVERLAP:
            warn(
                f"{share:.0%} of the evaluation text '{name}' is in the training data too, so its loss will "
                "look better than it is. Remove the repeats, or give other text with --eval.data."
            )


def _question_end(job: Resolved) -> list[int]:
    text = question_end(job.tokenizer, job.recipe.template_args) if "template" in job.method.reads else ""
    return job.tokenizer.encode(text, add_special_tokens=False)


def store_of(examples: Sequence[Example]) -> Store:
    store = examples.whole if isinstance(examples, Subset) else examples
    assert isinstance(store, Store)
    return store


def _keys(examples: Sequence[Example], end: list[int]) -> Keys:
    keys = prompt_keys(store_of(examples), end)
    return keys[examples.indices] if isinstance(examples, Subset) else keys
