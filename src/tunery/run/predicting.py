"""Putting new rows to a model as its training rows were put, whether or not they have answers."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from tunery.core.console import notice, warn
from tunery.core.errors import DataError, ModelError
from tunery.core.types import Prompted
from tunery.data.chat.tokenizer import has_own_template
from tunery.data.encoders import labelled
from tunery.data.encoders.base import RowEncoder
from tunery.data.encoders.pairs import ScoredPairEncoder, has_pair
from tunery.data.encoders.unanswered import AnswerEncoder, UnansweredEncoder, UnlabelledEncoder
from tunery.data.readers.base import Opened
from tunery.data.rows import Malformed, Row
from tunery.data.schema import shapes
from tunery.data.schema.columns import Columns, Roles, names_in
from tunery.data.schema.formatting import Format
from tunery.data.schema.messages import fold
from tunery.evaluation import predictors
from tunery.methods.classify.classify import expected
from tunery.methods.supervised import sft
from tunery.models.loading.digests import model_digest
from tunery.models.loading.locating import ModelRef
from tunery.models.networks.classifier import ClassifierNetwork
from tunery.models.networks.encoder import is_encoder
from tunery.run.job import Job
from tunery.run.live import weights_digest
from tunery.run.targets import Target
from tunery.settings.data import Source
from tunery.settings.hardware import Hardware
from tunery.settings.loading import as_plain
from tunery.settings.recipe import Recipe
from tunery.settings.scopes import Needs, keys

_SAMPLE_ROWS = 200
_ANSWERS = {
    *(name for role in ("completion", "reasoning", "desirable") for name in (role, *shapes.ROLES[role])),
    *(name for role in ("chosen", "rejected") for name in ScoredPairEncoder.roles[role]),
    *labelled.ROLES["label"],
}
"""The keys of `columns` that name what a model is to predict, or say how good that is."""


@dataclass(frozen=True)
class Asking:
    job: Job
    target: Target
    opened: Opened
    encoder: RowEncoder[Any]
    predictor: predictors.Predictor

    def identity(self) -> dict[str, Any]:
        """All that decides the predictions, under the names by which the user hears of a change."""
        recipe, opened = self.job.recipe, self.opened
        idle = {*Hardware.model_fields, *keys(Recipe, Needs.TRAINING), "data", "model", "tokenizer", "eval"}
        found = {key: value for key, value in as_plain(recipe).items() if key not in idle - {"precision"}}
        found["the model"] = self._model()
        found["the data"] = [opened.digest(), Format(opened.source).digest(opened)]
        found["how rows become tokens"] = hashlib.sha256(self.encoder.fingerprint().encode()).hexdigest()
        return json.loads(json.dumps(found))

    def _model(self) -> list[str]:
        ref: ModelRef | None = self.job.base
        if ref is None:
            return [weights_digest(self.job.recipe.model)]
        if self.target.folder:  # an adapter's base is pinned by its run
            return [model_digest(self.target.folder)]
        found = []
        while ref:
            found.append(ref.revision or model_digest(Path(ref.name)))
            ref = ref.base
        return found


def rows_of(opened: Opened) -> Iterator[Row | Malformed]:
    """Each line of a text file is one row, without its line break."""
    if not opened.running_text:
        yield from opened.rows()
        return
    for (file, line), found in groupby(opened.rows(), lambda row: (row.file, row.line)):
        pieces = list(found)
        text = "".join(piece.fields["text"] for piece in pieces if isinstance(piece, Row))
        bad = (piece for piece in pieces if isinstance(piece, Malformed))
        yield next(bad, Row(file, line, {"text": text.removesuffix("\n")}))


def holds_answers(opened: Opened) -> bool:
    """Whether the rows are for a reward model, rather than for a regression, which has the same head."""
    names = _names(opened.source, _sample(opened))
    roles = {*Columns(ScoredPairEncoder.roles, None).match(names), *map(fold, opened.source.columns or ())}
    return "text" not in roles and bool({"messages", "rejected", "completion"} & roles)


def ask(
    job: Job, target: Target, opened: Opened, own_columns: bool, temperature: float, top_k: int | None
) -> Asking:
    """Without `own_columns`, any `columns` are the run's."""
    if job.recipe.long_rows == "fail":  # one row must not cost the others their predictions
        job = job.with_settings(long_rows="drop")
    sample = _sample(opened)
    names, recipe = _names(opened.source, sample), job.recipe

    def reading(roles: Roles) -> Source:
        return _readable(opened.source, names, roles, own_columns)

    encoder: RowEncoder[Any]
    if recipe.method == "reward":
        source, predictor = reading(ScoredPairEncoder.roles), predictors.REWARDING
        if has_pair(Columns(ScoredPairEncoder.roles, source.columns).match(names)):
            encoder = ScoredPairEncoder(job.tokenizer, recipe, source)
        else:
            encoder = AnswerEncoder(job.tokenizer, recipe, reading(AnswerEncoder.roles))
    elif issubclass(job.network, ClassifierNetwork):
        wanted = replace(expected(job, opened, evaluation=True), keep_columns=False)
        encoder = UnlabelledEncoder(job.tokenizer, recipe, reading(labelled.ROLES), wanted)
        predictor = predictors.classifying(job, top_k)
    elif is_encoder(job.config):
        raise ModelError(f"{target.name} neither writes answers nor classifies. Train it with labels first.")
    else:
        encoder = _prompt_encoder(job, reading(UnansweredEncoder.roles), names)
        predictor = predictors.answering(job, temperature)
        # The method's own objective may load a reference, a teacher or reward models.
        job = replace(job, method=replace(job.method, objective=sft.METHOD.objective))
    if not sample:
        raise DataError(f"{opened.name} has no row that can be read. {_first_fault(opened)}")
    detected, trained = encoder.detect(sample), job.stores["train"].values()
    notice(f"{opened.name}: {detected.shape}.")
    if trained and all(store.account.text_pairs != detected.text_pairs for store in trained):
        kind = "pairs" if detected.text_pairs else "single texts"
        warn(f"{opened.name} has {kind}, and the model is trained on none. Check --columns.text_pair.")
    if top_k and "top_k" not in predictor.columns:
        warn("top_k does nothing, as the model does not choose among labels.")
    if temperature and issubclass(job.network, ClassifierNetwork):
        warn("temperature does nothing, as the model writes no text.")
    return Asking(job, target, opened, encoder, predictor)


def _sample(opened: Opened) -> list[Row]:
    return list(islice((row for row in rows_of(opened) if isinstance(row, Row)), _SAMPLE_ROWS))


def _first_fault(opened: Opened) -> str:
    bad = next((row for row in opened.rows() if isinstance(row, Malformed)), None)
    return f"{bad.file}:{bad.line}: {bad.reason}" if bad else "Give data that has at least one."


def _names(source: Source, sample: Sequence[Row]) -> list[str]:
    return names_in(Format(source).tables(sample))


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
    encoder = UnansweredEncoder(job.tokenizer, job.recipe, source, sft.start_token(job))
    # Training also looked at the answer's column to tell whether a prompt is bare, so its choice stands.
    learned_bare = not any(answers) or any(store.account.bare_prompts for store in stores)
    encoder.sequences.own_template = not (job.recipe.bare_prompts if own else learned_bare)
    return encoder
