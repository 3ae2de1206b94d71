"""From `Resolved` to a `Job`: all that can be known without weights, the examples included."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from tunery.core.console import notice, warn
from tunery.core.errors import SettingError, TuneryError
from tunery.core.images import images_in
from tunery.core.types import Example, Ids, PreTrainedModel, Prompted
from tunery.data.images.album import StoredAlbum
from tunery.data.images.finding import has_images
from tunery.data.images.processor import find_processor
from tunery.data.readers import open_source
from tunery.data.readers.base import Opened
from tunery.data.store.feed import DataFeed, Subset
from tunery.data.store.prepare import prepare
from tunery.data.store.store import Store
from tunery.methods.method import FeedPlan, Resolved, Stores
from tunery.models.loading.senses import Sight
from tunery.models.networks.causal import CausalNetwork
from tunery.run.holdout import HeldOut, new_split, saved_split, warn_of_overlap
from tunery.run.pretrained.lineage import warn_of_other_framing
from tunery.run.pretrained.teacher import with_pinned_teacher
from tunery.run.resolving import resolve, resolve_again
from tunery.run.unused import warn_of_unused
from tunery.settings.data import Source
from tunery.settings.recipe import Recipe
from tunery.storage.folder import Run, record_of

HELD_OUT = "holdout"
_GLANCE = 200  # rows


@dataclass(frozen=True, kw_only=True)
class Job(Resolved):
    stores: Mapping[str, Stores]
    """Under "train" and "eval", each source's examples by name."""
    sets: Mapping[str, Mapping[str, Sequence[Example]]]
    """Like `stores`, with the held-out examples moved from training to evaluation."""
    held_out: HeldOut

    @cached_property
    def data(self) -> DataFeed:
        recipe, sets = self.recipe, self.sets["train"]
        weights = {name: source.weight or 1.0 for name, source in zip(sets, recipe.data, strict=True)}
        weighted = any(source.weight for source in recipe.data)
        return DataFeed(sets, weights if weighted else None, recipe.batch_size, recipe.seed, recipe.shuffle)

    @cached_property
    def album(self) -> StoredAlbum | None:
        """The images of all its examples, if they have any."""
        sets = [one for kind in (*self.stores.values(), *self.sets.values()) for one in kind.values()]
        stores = list(dict.fromkeys(one for one in sets if isinstance(one, Store) and one.account.images))
        processor = find_processor(self.tokenizer)
        return StoredAlbum(processor, stores) if stores and processor else None

    @property
    def sight(self) -> Sight:
        """Which of the model's image layers train."""
        if not any(store.account.images for store in self.stores["train"].values()):
            return Sight.NONE
        return Sight.TOWER if self.recipe.train_vision else Sight.PROJECTOR

    @cached_property
    def first_image(self) -> Ids:
        """A row of the data, up to the token that follows its first image."""
        stores = (store for found in self.stores.values() for store in found.values() if store.account.images)
        ids = next(part.ids for example in chain(*stores) for part in example.parts if part.ids.min() < 0)
        end = images_in(ids)[0].places[-1] + 1
        return ids[: end + (end < len(ids) and ids[end] >= 0)]

    @cached_property
    def first_image_inputs(self) -> Mapping[str, Tensor] | None:
        return self.album.inputs(images_in(self.first_image)[0].key) if self.album else None

    @cached_property
    def feed(self) -> FeedPlan:
        return self.method.feed(self, self.data)

    @cached_property
    def outline(self) -> PreTrainedModel:
        return self.network.outline(self.config, self.recipe.trust_remote_code)

    @property
    def steps(self) -> int:
        return self.recipe.steps or math.ceil(round((self.recipe.epochs or 0) * self.feed.steps_per_epoch, 6))

    @cached_property
    def longest(self) -> Example:
        stores = self.stores["train"].values()
        return max((store[int(store.lengths().argmax())] for store in stores), key=lambda found: found.tokens)

    def read_from(self, run: Run) -> None:
        """Leave the cache for the run's copies: on NFS, being open saves no file from eviction."""
        for kind, stores in self.stores.items():
            for number, store in enumerate(stores.values()):
                store.read_from(store_path(run.path, kind, number))


def store_path(folder: Path, kind: str, number: int) -> Path:
    return folder / "examples" / f"{kind}-{number}.arrow"


def store_numbers(record: Mapping[str, Any], kind: str) -> dict[str, int]:
    """The sets of a run.json have their files in order, unless a resume has changed them."""
    return record.get(f"{kind}_files", {name: number for number, name in enumerate(record["data"][kind])})


def prepare_job(resolved: Resolved) -> Job:
    resolved = with_pinned_teacher(resolved)
    train = _prepare_train(resolved)
    resolved = resolved.method.adapt(resolved, train)
    if not resolved.method.suits(resolved, train):
        train = _prepare_train(resolved)
    resolved.method.check(resolved, train)
    check_rewards(resolved, train)
    evaluation = prepare_eval(resolved, resolved.eval_rows, train)
    job = job_of(resolved, {"train": train, "eval": evaluation}, new_split(resolved, train))
    sources = zip([*job.rows, *job.eval_rows.values()], [*train.values(), *evaluation.values()], strict=True)
    warn_of_unused(job, job.asked or job.recipe, list(sources), job.steps)
    warn_of_other_framing(job, train)
    warn_of_overlap(job, job.sets["train"], job.sets["eval"], new_run=True)
    return job


def new_job(recipe: Recipe) -> Job:
    return prepare_job(resolve(recipe))


def reopen_job(run: Run, recipe: Recipe) -> Job:
    """The job of an existing run, from its own copies of the tokenizer and the examples."""
    record = record_of(run)
    resolved = replace(resolve_again(run, recipe), lineage=record.get("lineage"))
    stores = {
        kind: {name: Store(store_path(run.path, kind, n)) for name, n in store_numbers(record, kind).items()}
        for kind in record["data"]
    }
    resolved = resolved.method.adapt(resolved, stores["train"])
    return job_of(resolved, stores, saved_split(run, resolved, stores["train"]))


def job_of(resolved: Resolved, stores: Mapping[str, Stores], held_out: HeldOut) -> Job:
    train: dict[str, Sequence[Example]] = dict(stores["train"])
    evaluation: dict[str, Sequence[Example]] = dict(stores["eval"])
    for name, indices in held_out.items():
        own, store = HELD_OUT if len(train) == 1 else f"{HELD_OUT}-{name}", train[name]
        if own in evaluation:
            raise SettingError(f"eval.data: eval.holdout names its set '{own}'. Rename yours.")
        train[name] = Subset(store, np.delete(np.arange(len(store)), indices))
        evaluation[own] = Subset(store, indices)
    return Job(**vars(resolved), stores=stores, sets={"train": train, "eval": evaluation}, held_out=held_out)


def named(sources: Sequence[Opened]) -> dict[str, Opened]:
    found: dict[str, Opened] = {}
    for rows in sources:
        found[rows.name if rows.name not in found else f"{rows.name}-{len(found) + 1}"] = rows
    return found


def _prepare_train(job: Resolved) -> Stores:
    return {name: _store(job, rows) for name, rows in named(job.rows).items()}


def prepare_eval(job: Resolved, sources: Mapping[str, Opened], train: Stores, scored: bool = True) -> Stores:
    stores = {name: _store(job, rows, evaluation=scored) for name, rows in sources.items()}
    for store in stores.values() if train else ():
        if all(store.account.text_pairs != trained.account.text_pairs for trained in train.values()):
            kind = "pairs" if store.account.text_pairs else "single texts"
            warn(f"{store.name} has {kind}, and the model is trained on none. Check --columns.text_pair.")
    return stores


def _store(job: Resolved, rows: Opened, evaluation: bool = False) -> Store:
    takes_images = issubclass(job.network, CausalNetwork) and not (
        job.method.running_text or job.recipe.teacher
    )
    if not takes_images and find_processor(job.tokenizer) and has_images(rows, _GLANCE):
        raise _unseen(job, rows.name)
    store = prepare(rows, job.method.encoder(job, rows, evaluation), bad_rows=job.recipe.bad_rows)
    if store.account.images and not (takes_images and getattr(job.config, "vision_config", None)):
        raise _unseen(job, store.name)
    notice("To evaluate on, " * evaluation + store.account.summary())
    return store


def _unseen(job: Resolved, name: str) -> SettingError:
    return SettingError(
        f"{name} has images, which {job.recipe.method} cannot take with this model. Use sft, dpo or grpo on "
        "a vision-language model, or remove them (a `format` function can)."
    )


def check_rewards(job: Resolved, train: Stores) -> None:
    if job.rewards:
        job.rewards.check(info for store in train.values() for info in store.infos(Prompted))


def is_at_hand(source: Source) -> bool:
    """Whether it is a live object, or a file or folder that is there."""
    return not isinstance(source.path, str) or Path(source.path).exists()


def warn_of_changed_data(job: Job) -> None:
    for source, store in zip(job.recipe.sources, job.stores["train"].values(), strict=True):
        try:
            rows = open_source(source) if is_at_hand(source) else None
            changed = rows and (
                rows.digest() != store.account.digest or store.changed_images(list(map(str, rows.files)))
            )
        except (TuneryError, OSError):
            changed = True
        if changed:
            name = source.path if isinstance(source.path, str) else store.name
            warn(
                f"{name}{', or an image that it names,' * bool(store.account.images)} has changed "
                "since the run began. The run continues with its own copy of the "
                "old data; to train on the new, start a new run with this one as --model."
            )


def warn_of_unused_changes(job: Job, asked: Recipe, before: Recipe, steps: int | None) -> None:
    """For an existing run, whose own settings were checked when it began."""
    stores = [store for found in job.stores.values() for store in found.values()]
    warn_of_unused(job, asked, [(None, store) for store in stores], steps, before)
