"""From a recipe to all that can be known without weights: its settings resolved, and its examples."""

import datetime
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from tunery.core.console import notice, warn
from tunery.core.errors import SettingError, TuneryError
from tunery.core.imports import is_reference
from tunery.core.types import Example
from tunery.data.feed import DataFeed, split
from tunery.data.overlap import overlap
from tunery.data.readers import Opened, open_source
from tunery.data.store import Store
from tunery.data.tokenizer import prepare_tokenizer
from tunery.methods import Method, find_method
from tunery.methods.choosing import choose_method
from tunery.models.loading import ModelRef, load_config, load_tokenizer, locate, position_limit
from tunery.run.folder import Run, is_run, read_json
from tunery.settings.data import Source
from tunery.settings.loading import LIVE
from tunery.settings.recipe import Recipe

HELD_OUT = "holdout"
_NOTABLE_OVERLAP = 0.01


@dataclass
class Job:
    method: Method
    base: ModelRef | None
    """The model that training starts from; None while that is a live object that has not been saved."""
    stores: dict[str, dict[str, Store]]
    """Under "train" and "eval", each source's examples by name."""

    @property
    def recipe(self) -> Recipe:
        return self.method.recipe

    @cached_property
    def sets(self) -> dict[str, dict[str, Sequence[Example]]]:
        """Like `stores`, with the held-out examples moved from training to evaluation."""
        train: dict[str, Sequence[Example]] = dict(self.stores["train"])
        evaluation: dict[str, Sequence[Example]] = dict(self.stores["eval"])
        if fraction := self.recipe.eval.holdout:
            for name, store in self.stores["train"].items():
                held_out = HELD_OUT if len(train) == 1 else f"{HELD_OUT}-{name}"
                train[name], evaluation[held_out] = split(
                    store, fraction, self.recipe.seed, self.method.running_text
                )
        return {"train": train, "eval": evaluation}

    @cached_property
    def data(self) -> DataFeed:
        recipe, sets = self.recipe, self.sets["train"]
        weights = {name: source.weight or 1.0 for name, source in zip(sets, recipe.data, strict=True)}
        weighted = any(source.weight for source in recipe.data)
        return DataFeed(sets, weights if weighted else None, recipe.batch_size, recipe.seed, recipe.shuffle)

    @property
    def steps(self) -> int:
        epochs = self.recipe.epochs or 0
        return self.recipe.steps or math.ceil(round(epochs * self.method.steps_per_epoch(self.data), 6))

    @property
    def longest(self) -> Example:
        stores = self.stores["train"].values()
        return max((store[int(store.lengths().argmax())] for store in stores), key=lambda found: found.tokens)


def store_path(folder: Path, kind: str, number: int) -> Path:
    return folder / "examples" / f"{kind}-{number}.arrow"


def find_model(name: str, revision: str | None = None, trust_remote_code: bool = False) -> ModelRef:
    """`locate`, which also takes a run folder, and a checkpoint whose run keeps its own base."""
    path = Path(name).expanduser()
    if is_run(path):
        return locate(str(Run(path).model), None, trust_remote_code)
    kept = path.absolute().parent.parent / "base"
    base = locate(str(kept), None, trust_remote_code) if is_run(kept.parent) and kept.is_dir() else None
    return locate(name, revision, trust_remote_code, base)


def new_method(recipe: Recipe, opened: Sequence[Opened]) -> tuple[Method, ModelRef | None]:
    """The method, which holds the resolved recipe, and the model that it starts from. No row is prepared."""
    base = None
    if isinstance(recipe.model, str):
        base = find_model(recipe.model, recipe.revision, recipe.trust_remote_code)
        recipe = recipe.model_copy(update={"model": base.name, "revision": base.revision})
    elif not isinstance(getattr(recipe.model, "config", None), PreTrainedConfig):
        raise SettingError(f"model: {recipe.model!r:.60} is not a hub id, a folder or a transformers model.")
    config = load_config(base) if base else recipe.model.config
    tokenizer = prepare_tokenizer(_find_tokenizer(recipe, base), recipe)
    if recipe.method is None:
        chosen, reason = choose_method(recipe, opened, config)
        notice(f"Method: {chosen}, as {reason}. For another, give --method.")
        recipe = recipe.model_copy(update={"method": chosen})
    kind = find_method(str(recipe.method), config)
    recipe = _resolve(recipe, kind, position_limit(config, tokenizer))
    return kind(recipe, tokenizer, config), base


def new_job(recipe: Recipe) -> Job:
    opened = [open_source(source) for source in recipe.sources]
    opened_eval = {name: open_source(source, evaluation=True) for name, source in recipe.eval_sources.items()}
    method, base = new_method(recipe, opened)
    recipe = method.recipe
    stores: dict[str, dict[str, Store]] = {"train": {}, "eval": {}}
    for source, rows in zip(recipe.sources, opened, strict=True):
        name = rows.name if rows.name not in stores["train"] else f"{rows.name}-{len(stores['train']) + 1}"
        stores["train"][name] = method.prepare(source, rows, evaluation=False)
        notice(stores["train"][name].account.summary())
    method.adopt(stores["train"])
    for name, source in recipe.eval_sources.items():
        stores["eval"][name] = method.prepare(source, opened_eval[name], evaluation=True)
        notice(f"To evaluate on, {stores['eval'][name].account.summary()}")
    job = Job(method, base, stores)
    if method.running_text:
        _warn_of_overlap(job)
    return job


def reopen_job(run: Run, recipe: Recipe) -> Job:
    """The job of an existing run, from its own copies of the tokenizer and the examples."""
    kept = run.path / "base"
    if kept.is_dir() or recipe.lora or not run.checkpoints:
        base = locate(str(kept) if kept.is_dir() else recipe.model, recipe.revision, recipe.trust_remote_code)
    else:  # a full checkpoint needs no base, which may be out of reach by now
        base = ModelRef(recipe.model, recipe.revision, recipe.trust_remote_code)
    latest = (
        find_model(str(run.checkpoint("last")), None, recipe.trust_remote_code) if run.checkpoints else base
    )
    own = latest if run.checkpoints else ModelRef(str(run.path / "tokenizer"), None, recipe.trust_remote_code)
    config = load_config(latest)
    method = find_method(str(recipe.method), config)(recipe, load_tokenizer(own), config)
    stores = {
        kind: {name: Store(store_path(run.path, kind, number)) for number, name in enumerate(digests)}
        for kind, digests in read_json(run.path / "run.json")["data"].items()
    }
    method.adopt(stores["train"])
    return Job(method, base, stores)


def warn_of_changed_data(job: Job) -> None:
    for source, store in zip(job.recipe.sources, job.stores["train"].values(), strict=True):
        try:
            changed = Path(source.path).exists() and open_source(source).digest() != store.account.digest
        except (TuneryError, OSError):
            changed = True
        if changed:
            warn(
                f"{source.path} has changed since the run began. The run goes on with its own copy of the "
                "old data; to train on the new, start a new run with this one as --model."
            )


def _warn_of_overlap(job: Job) -> None:
    for name, held_out in job.sets["eval"].items():
        # A store reads fastest in order, and what is held out of it is its end.
        trained = (islice(store, len(job.sets["train"][key])) for key, store in job.stores["train"].items())
        if (share := overlap(chain.from_iterable(trained), held_out)) >= _NOTABLE_OVERLAP:
            warn(
                f"{share:.0%} of the evaluation text '{name}' is in the training data too, so its loss will "
                "look better than it is. Remove the repeats, or give other text with --eval.data."
            )


def _find_tokenizer(recipe: Recipe, base: ModelRef | None) -> Any:
    name = recipe.tokenizer
    if name is None and base:
        return load_tokenizer(base)
    if name is None and not (name := recipe.model.name_or_path):
        raise SettingError(
            "tokenizer: this live model was not loaded from anywhere, so give its tokenizer too."
        )
    if isinstance(name, str):
        folder = Path(name).expanduser()
        only_files = folder.is_dir() and not is_run(folder)
        trust = recipe.trust_remote_code
        return load_tokenizer(
            ModelRef(str(folder), None, trust) if only_files else find_model(name, None, trust)
        )
    return getattr(name, "tokenizer", name)  # a processor holds one


def _resolve(recipe: Recipe, kind: type[Method], limit: int | None) -> Recipe:
    """Fill in what the recipe leaves open, and make its paths independent of the working directory."""
    chosen = {"date": datetime.date.today().isoformat(), **kind.defaults(recipe)}
    if recipe.steps:
        del chosen["epochs"]
    chosen = {key: value for key, value in chosen.items() if getattr(recipe, key) is None}
    length = recipe.max_length or chosen["max_length"]
    if limit and length > limit:
        if recipe.max_length:
            warn(f"max_length is {length}, but the model has {limit} positions. Using {limit}.")
        chosen["max_length"] = limit
    if recipe.lora and recipe.lora.alpha is None:
        chosen["lora"] = recipe.lora.model_copy(update={"alpha": 2.0 * recipe.lora.rank})
    return _anchored(recipe.model_copy(update=chosen))


def _anchored(value: Any, key: str = "") -> Any:
    if hasattr(value, "model_copy"):
        skipped = {"path"} if isinstance(value, Source) and not isinstance(value.path, str) else set()
        return value.model_copy(
            update={name: _anchored(item, name) for name, item in value if name not in skipped}
        )
    if isinstance(value, list):
        return [_anchored(item, key) for item in value]
    if isinstance(value, dict) and key == "data":
        return {name: _anchored(item) for name, item in value.items()}
    if isinstance(value, str) and not value.startswith(LIVE):
        file, name = value.rsplit(":", 1) if is_reference(value) else (value, None)
        if (name or key in ("path", "template", "tokenizer")) and Path(file).expanduser().exists():
            return str(Path(file).expanduser().absolute()) + (f":{name}" if name else "")
    return value
