"""Warning of the settings that do nothing. Each field says what it `Needs`, and here each need is tested."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from tunery.core.console import warn
from tunery.core.imports import is_reference
from tunery.core.types import Answered, Example
from tunery.data.chat.codec import added_around
from tunery.data.chat.tokenizer import has_own_template
from tunery.data.images.showing import readable
from tunery.data.readers import Opened
from tunery.data.readers.columnar import Parquet
from tunery.data.readers.delimited import Delimited
from tunery.data.readers.files import Files
from tunery.data.readers.jsons import JsonFile
from tunery.data.readers.prose import Prose
from tunery.data.readers.workbook import Workbook
from tunery.data.store.prompts import question_end
from tunery.data.store.store import Store
from tunery.devices.distributed.rendezvous import given_place
from tunery.methods.method import Resolved
from tunery.metrics import spelled
from tunery.models.loading.dropout import with_dropout
from tunery.run.resolving import today
from tunery.settings.base import Section
from tunery.settings.data import Reading, Source
from tunery.settings.recipe import FIELDS, Recipe
from tunery.settings.rl import EARLIER_DEFAULTS
from tunery.settings.scopes import Needs, Scope, fields

_SAMPLE = 1000
"""The examples of a source that are looked at, spread evenly, before a setting is said to reach none."""


@dataclass(frozen=True)
class Setting:
    """A value that the user gave, in its job. It reaches `sources`, of which a resume has only the stores."""

    job: Resolved
    sources: Sequence[tuple[Opened | None, Store]]
    steps: int | None
    """None if the job only evaluates."""
    key: str = ""
    value: Any = None

    @property
    def recipe(self) -> Recipe:
        return self.job.recipe

    @property
    def opened(self) -> list[Opened]:
        return [rows for rows, _ in self.sources if rows]

    @property
    def readers(self) -> list[object]:
        return [reader for rows in self.opened if isinstance(rows, Files) for reader in rows.readers]

    def has_reader(self, *kinds: type) -> bool:
        return any(isinstance(reader, kinds) for reader in self.readers)

    def examples(self) -> Iterator[Example]:
        for _, store in self.sources:
            yield from (store[index] for index in range(0, len(store), -(-len(store) // _SAMPLE)))

    def text(self, example: Example) -> str:
        first = example.parts[0]
        return readable(self.job.tokenizer, first.ids if first.context is None else first.context)

    @cached_property
    def _question_end(self) -> str:
        return question_end(self.job.tokenizer, self.recipe.template_args)

    def is_chat(self, example: Example) -> bool:
        """Whether a chat template rendered it. One that marks no turns leaves nothing to tell that by."""
        if self._question_end:
            return self._question_end in self.text(example)
        return isinstance(example.info, Answered)

    def template_has(self, name: str) -> bool:
        found = self.job.tokenizer.chat_template or ""
        templates = found.values() if isinstance(found, dict) else [found]
        return any(re.search(rf"\b{re.escape(name)}\b", template) for template in templates)


def _method_reads(s: Setting) -> bool:
    return s.key in s.job.method.reads or f"{s.key}={s.value}" in s.job.method.reads


def _reuses_rollouts(s: Setting) -> bool:
    rollout = s.recipe.rollout
    return (rollout.passes or 1) * (rollout.size or 0) > s.recipe.batch_size


def _has_dropout(s: Setting) -> bool:
    return with_dropout(s.job.config, 0.25).to_dict() != with_dropout(s.job.config, 0.5).to_dict()


def _has_exact_match(s: Setting) -> bool:
    names = [*s.recipe.eval.metrics, *(reward.path for reward in s.recipe.rewards)]
    return any(isinstance(name, str) and spelled(name) == "exact_match" for name in names)


def _is_on_hub(rows: Opened) -> bool:
    path = rows.source.path
    return not isinstance(rows, Files) and isinstance(path, str) and not is_reference(path)


def _has_splits(s: Setting) -> bool:
    """Files are chosen by their names where there may be several, and a JSON object by its keys."""
    several = any(rows.files and not Path(rows.source.path).expanduser().is_file() for rows in s.opened)
    keyed = any(isinstance(reader, JsonFile) and not reader.by_line for reader in s.readers)
    return several or keyed or any(rows.split for rows in s.opened)


def _has_delimiters(s: Setting) -> bool:
    return s.has_reader(Delimited) or (str(s.value).lower() == "none" and s.has_reader(Prose))


def _takes_system(s: Setting) -> bool:
    tokenizer = s.job.tokenizer
    # By words, and as the tokenizer spells them, since a template may trim or escape the text.
    words = re.findall(r"\w+", tokenizer.decode(tokenizer.encode(s.value, add_special_tokens=False)))
    return any(all(word in text for word in words[:50]) for text in map(s.text, s.examples()))


def _has_plain_text(s: Setting) -> bool:
    if s.job.config.is_encoder_decoder or "template" not in s.job.method.reads:
        return True
    if not s.job.tokenizer.chat_template and "max_new_tokens" not in s.job.method.reads:
        return False  # a reward model without a template reads a pair as its tokenizer frames it
    return any(store.account.bare_prompts for _, store in s.sources) or not all(map(s.is_chat, s.examples()))


def _has_bare_prompts(s: Setting) -> bool:
    return any(store.account.bare_prompts for _, store in s.sources) or any(
        isinstance(example.info, Answered) and not s.is_chat(example) for example in s.examples()
    )


def _lacks_ending(s: Setting) -> bool:
    tokenizer = s.job.tokenizer
    framed = s.recipe.add_special_tokens and (s.job.config.is_encoder_decoder or s.job.method.running_text)
    return not framed or tokenizer.eos_token_id not in added_around(tokenizer)[1]


def _has_opening(s: Setting) -> bool:
    """Our own template prints the tokenizer's BOS only if this is on."""
    return _has_plain_text(s) or not (has_own_template(s.job.tokenizer) or not s.job.tokenizer.chat_template)


NEEDS: Mapping[Needs, tuple[Callable[[Setting], object], str]] = {
    Needs.TRAINING: (lambda s: s.steps is not None, "nothing is trained here"),
    Needs.METHOD: (_method_reads, ""),
    Needs.ADAMW: (lambda s: s.job.method.uses_adamw, ""),
    Needs.REUSE: (_reuses_rollouts, "each rollout makes one update. Raise --rollout.passes to reuse it"),
    Needs.STEP: (lambda s: min(s.value) <= s.steps, "the run ends before that step"),
    Needs.PROCESSES: (
        lambda s: not s.value or s.recipe.devices > 1 or given_place(),
        "there is one process. Give --devices",
    ),
    Needs.EPISODES: (lambda s: s.recipe.has_episodes, "there are no tools and no environment"),
    Needs.HUB_MODEL: (lambda s: s.job.base and s.job.base.revision, "the model is not from the hub"),
    Needs.DROPOUT: (_has_dropout, "the model has no dropout"),
    Needs.ONE_SEQUENCE: (
        lambda s: s.value != "all" or not s.job.config.is_encoder_decoder,
        "an encoder-decoder cannot learn its prompts",
    ),
    Needs.EVALUATION: (
        lambda s: s.steps is None or s.recipe.eval.data or s.recipe.eval.holdout,
        "there is nothing to evaluate on. Give --eval.data or --eval.holdout",
    ),
    Needs.PROMPTS: (lambda s: any(e.prompt is not None for e in s.examples()), "no row has a prompt"),
    Needs.BEST: (lambda s: s.recipe.eval.best, "there is no --eval.best"),
    Needs.INTERVAL: (
        lambda s: s.recipe.eval.every or s.recipe.callbacks,
        "only the last step is evaluated. Give --eval.every",
    ),
    Needs.EXACT_MATCH: (_has_exact_match, "exact_match is not among the metrics or rewards"),
    Needs.HUB_DATA: (lambda s: any(map(_is_on_hub, s.opened)), "the data is not a hub dataset"),
    Needs.SPLITS: (_has_splits, "the data has no splits"),
    Needs.MIXTURE: (
        lambda s: len(s.job.rows) > 1 and s.steps and s.opened[0] in s.job.rows,
        "it takes several sources to train on",
    ),
    Needs.TEXT_FILE: (
        lambda s: any(not isinstance(reader, Parquet | Workbook) for reader in s.readers),
        "the data is not a text file",
    ),
    Needs.DELIMITED: (_has_delimiters, "the data is not a delimited table"),
    Needs.TABLE: (lambda s: s.has_reader(Delimited, Workbook), "the data is not a table"),
    Needs.WORKBOOK: (lambda s: s.has_reader(Workbook), "the data is not a workbook"),
    Needs.COLUMNS: (
        lambda s: not (s.job.method.running_text and all(rows.running_text for rows in s.opened)),
        "running text has no columns",
    ),
    Needs.RUNNING_TEXT: (
        lambda s: any(rows.running_text for rows in s.opened),
        "the data is not running text, so each row is a document",
    ),
    Needs.IMAGES: (lambda s: any(store.account.images for _, store in s.sources), "no row has an image"),
    Needs.CHATS: (lambda s: any(map(s.is_chat, s.examples())), "no row goes through the chat template"),
    Needs.NO_SYSTEM: (_takes_system, "the chats have system prompts of their own"),
    Needs.VARIABLE: (lambda s: s.template_has(s.key.partition(".")[2]), "the template has no such variable"),
    Needs.DATE: (lambda s: s.template_has("strftime_now"), "the template prints no date"),
    Needs.BARE_PROMPTS: (
        _has_bare_prompts,
        "it is for a causal model's rows with texts in `prompt` and `completion`, and no system prompt",
    ),
    Needs.PLAIN_TEXT: (_has_plain_text, "the model's template or tokenizer formats every row"),
    Needs.ENDING: (_lacks_ending, "the tokenizer adds the end token itself. Give --no-add-special-tokens"),
    Needs.OPENING: (_has_opening, "the model's template or tokenizer formats every row"),
}
"""For each need, whether it is met, and what to say if not. Without a reason, it is the method's doing."""


def warn_of_unused(
    job: Resolved,
    asked: Section,
    sources: Sequence[tuple[Opened | None, Store]],
    steps: int | None,
    before: Section | None = None,
) -> None:
    """What was asked for is what differs from the defaults, or from an existing run's recipe `before`."""
    found: dict[str, list[str]] = {}
    for name, setting, needs in _given(Setting(job, sources, steps), asked, before):
        if any(name.startswith(f"{section}.") for names in found.values() for section in names):
            continue
        for need in needs:
            met, reason = NEEDS[need]
            if need is Needs.VARIABLE:
                each = (replace(setting, key=f"{name}.{variable}") for variable in setting.value)
                unmet = [one.key for one in each if not met(one)]
            else:
                unmet = [] if met(setting) else [name]
            if unmet:
                found.setdefault(reason, []).extend(unmet)
                break
    for reason, names in found.items():
        if reason:
            warn(f"{', '.join(names)} {'do' if names[1:] else 'does'} nothing, as {reason}.")
        else:
            # Elsewhere, `beta` is GRPO's KL coefficient too.
            hint = " Its KL penalty is set with --kl." * ("beta" in names and "kl" in job.method.reads)
            warn(f"{job.recipe.method} does not use {', '.join(names)}.{hint}")


def _given(whole: Setting, asked: Section, before: Section | None) -> Iterator[tuple[str, Setting, Needs]]:
    """Each setting under its name for the user. The recipe's reach the sources without their own."""
    recipe = whole.recipe
    for key, field in FIELDS.items():
        value, needs = _value(asked, key, field), _needs(field)
        if needs is Needs.NOTHING or value == _value(before, key, field) or _asks_nothing(value, field):
            continue
        if _is_filled_in(key, value, asked):
            continue
        sources = whole.sources
        if key in Reading.model_fields:
            own = getattr(recipe, key)
            sources = [pair for pair in sources if not pair[0] or getattr(pair[0].source, key) == own]
        # Where every source overrides it, it is a default that the user knows to be unused.
        if sources:
            yield key, replace(whole, sources=sources, key=key, value=value), needs
    for rows, store in whole.sources:
        for key, field in fields(Source) if rows else ():
            assert rows
            value, needs = getattr(rows.source, key), _needs(field)
            if needs is Needs.NOTHING or _asks_nothing(value, field):
                continue
            if key not in Reading.model_fields or value != getattr(recipe, key):
                setting = replace(whole, sources=[(rows, store)], key=key, value=value)
                yield f"{key} of {rows.name}", setting, needs


def _needs(field: FieldInfo) -> Needs:
    return next((mark for mark in field.metadata if isinstance(mark, Needs)), Needs.NOTHING)


def _value(settings: BaseModel | None, key: str, field: FieldInfo) -> Any:
    value: Any = settings
    for name in key.split("."):
        if value is None:
            return field.default
        value = getattr(value, name)
    return value


def _asks_nothing(value: object, field: FieldInfo) -> bool:
    """The default, or what turns an option off, as `dropout: 0` does. `header: 0` is a choice."""
    if isinstance(value, int | float | str) and field.default is None and Scope.FILES not in field.metadata:
        return not value
    return value is None or (not field.is_required() and value == field.default)


def _is_filled_in(key: str, value: object, asked: Section) -> bool:
    """Whether a run chose it: today's date, or the date and the earlier defaults in a recipe.yaml."""
    recorded = len(asked.model_fields_set) > 0.75 * len(Recipe.model_fields)  # it spells out every key
    if key == "date":
        return recorded or value == today()
    if not (recorded and isinstance(value, Section)):
        return False
    given = value.model_dump(exclude_defaults=True)
    return all((f"{key}.{name}", item) in EARLIER_DEFAULTS.items() for name, item in given.items())
