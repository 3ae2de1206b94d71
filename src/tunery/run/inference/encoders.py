"""Encoding new rows as a model's training rows were encoded, whether or not they have answers."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from tunery.core.types import Prompted
from tunery.data.chat.tokenizer import has_own_template
from tunery.data.encoders import labelled
from tunery.data.encoders.pairs import ScoredPairEncoder, has_pair
from tunery.data.encoders.unanswered import AnswerEncoder, UnansweredEncoder, UnlabelledEncoder
from tunery.data.readers.base import Opened
from tunery.data.schema import shapes
from tunery.data.schema.columns import Columns, Roles, names_in
from tunery.data.schema.formatting import Format
from tunery.data.schema.messages import fold
from tunery.data.store.fates import Distinct
from tunery.data.store.prepare import Encoder
from tunery.methods.classify.classify import expected
from tunery.methods.episodes.rollouts import episode_encoder, refuse_unless_playable
from tunery.methods.supervised import sft
from tunery.models.networks.classifier import ClassifierNetwork
from tunery.run.inference.targets import with_eval
from tunery.run.job import Job, prepare_eval
from tunery.settings.data import Source

_SAMPLE_ROWS = 200
_ANSWERS = {
    *(name for role in ("completion", "reasoning", "desirable") for name in (role, *shapes.ROLES[role])),
    *(name for role in ("chosen", "rejected") for name in ScoredPairEncoder.roles[role]),
    *labelled.ROLES["label"],
}
"""The keys of `columns` that name what a model is to predict, or say how good that is."""


def holds_answers(opened: Opened) -> bool:
    """Whether the rows are for a reward model, rather than for a regression, which has the same head."""
    names = _names(opened)
    roles = {*Columns(ScoredPairEncoder.roles, None).match(names), *map(fold, opened.source.columns or ())}
    return "text" not in roles and bool({"messages", "rejected", "completion"} & roles)


def with_rows(job: Job, rows: Distinct, own_columns: bool) -> Job:
    """`job` with these rows as its only set to evaluate on. Without `own_columns`, `columns` is the run's."""
    refuse_unless_playable(job)
    # One row must not cost the others their predictions.
    long_rows = job.recipe.long_rows.replace("fail", "drop")
    job = job.with_settings(bad_rows="skip", long_rows=long_rows)
    encoder = _encoder(job, rows, own_columns)
    method = replace(job.method, encoder=lambda *_: encoder)
    if not issubclass(job.network, ClassifierNetwork):
        # The method's own objective may load a reference, a teacher or reward models.
        method = replace(method, objective=sft.METHOD.objective)
    job = replace(job, method=method)
    return with_eval(job, prepare_eval(job, {rows.name: rows}, job.stores["train"], scored=False))


def _encoder(job: Job, rows: Opened, own_columns: bool) -> Encoder:
    names, recipe = _names(rows), job.recipe

    def reading(roles: Roles) -> Source:
        return _readable(rows.source, names, roles, own_columns)

    if recipe.method == "reward":
        source = reading(ScoredPairEncoder.roles)
        if has_pair(Columns(ScoredPairEncoder.roles, source.columns).match(names)):
            return ScoredPairEncoder(job.tokenizer, recipe, source)
        return AnswerEncoder(job.tokenizer, recipe, reading(AnswerEncoder.roles))
    if issubclass(job.network, ClassifierNetwork):
        wanted = replace(expected(job, rows, evaluation=True), keep_columns=False)
        return UnlabelledEncoder(job.tokenizer, recipe, reading(labelled.ROLES), wanted)
    if recipe.has_episodes:
        return episode_encoder(job, reading(UnansweredEncoder.roles))
    return _prompt_encoder(job, reading(UnansweredEncoder.roles), names)


def _names(rows: Opened) -> list[str]:
    return names_in(Format(rows.source).tables(islice(rows.rows(), _SAMPLE_ROWS)))


def _readable(source: Source, names: Sequence[str], roles: Roles, own_columns: bool) -> Source:
    """New rows need no answers, and may have the usual names in place of the run's."""
    known, has = {name for role in roles for name in (role, *roles[role])}, set(map(fold, names))
    given = source.columns or {}
    present = {key for key, of in given.items() if {*map(fold, [of] if isinstance(of, str) else of)} <= has}
    asked = {key for key in given if fold(key) not in _ANSWERS}
    if not (own_columns or asked & present):
        asked = set()
    # An answer that is there keeps its role, or its column could be taken for a part of the prompt.
    kept = asked | {key for key in present if fold(key) in known}
    return source.changed(columns={key: of for key, of in given.items() if key in kept} or None)


def _prompt_encoder(job: Job, source: Source, names: Sequence[str]) -> UnansweredEncoder:
    stores, own = job.stores["train"].values(), has_own_template(job.tokenizer)
    # A model that has learned to answer is asked a text, and any other goes on from it.
    firsts = [store[0] for store in stores]
    answers = [
        e.prompt is not None and not (isinstance(e.info, Prompted) and e.info.continued) for e in firsts
    ]
    columns = Columns(UnansweredEncoder.roles, source.columns)
    roles = columns.match(names)
    only_text = "text" in roles.keys() - columns.given.keys() and not roles.keys() & {"prompt", "messages"}
    if only_text and (any(answers) if stores else own):
        source = source.changed(columns={**(source.columns or {}), "prompt": roles["text"]})
    # Training also looked at the answer's column to tell whether a prompt is bare, so its choice stands.
    learned_bare = not any(answers) or any(store.account.bare_prompts for store in stores)
    bare = job.recipe.bare_prompts if own else learned_bare
    return UnansweredEncoder(job.tokenizer, job.recipe, source, sft.start_token(job), bare)
