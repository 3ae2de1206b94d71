"""Finding a recipe's teacher, and refusing one that cannot teach this student. No weights are loaded."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from transformers import PreTrainedConfig

from tunery.core.console import warn
from tunery.core.errors import ModelError, SettingError
from tunery.core.types import Tokenizer
from tunery.data.chat.tokenizer import has_own_template, prepare_tokenizer
from tunery.methods.distill.distill import is_decoder
from tunery.methods.method import Companion, Resolved
from tunery.models.loading.locating import ModelRef
from tunery.models.loading.pretrained import load_config, load_tokenizer, position_limit
from tunery.run.pretrained.base import find_model

R = TypeVar("R", bound=Resolved)
_DIGEST = "sha256:"
"""What a `teacher_revision` starts with if it pins a folder."""


class FoundTeacher(NamedTuple):
    ref: ModelRef
    revision: str
    config: PreTrainedConfig
    tokenizer: Tokenizer

    @property
    def positions(self) -> int | None:
        return position_limit(self.config, self.tokenizer)


@contextmanager
def about_teacher() -> Iterator[None]:
    """The loaders' errors are worded for `model`."""
    try:
        yield
    except ModelError as error:
        reason = str(error).removeprefix("model: ").replace("--revision", "--teacher-revision")
        reason = reason.replace("Name a tokenizer with --tokenizer", "Save its tokenizer there")
        raise ModelError(f"teacher: {reason}") from error


def find_teacher(job: Resolved) -> FoundTeacher:
    """The one that the recipe pins, if it does."""
    name, pin = job.recipe.teacher, job.recipe.teacher_revision
    assert name
    if job.recipe.method != "distill":
        raise SettingError(
            f"teacher: {job.recipe.method} does not use one. Give --method distill, or no teacher. "
            "`tunery eval RUN --teacher TEACHER` compares any run with a teacher."
        )
    of_folder = bool(pin and pin.startswith(_DIGEST))
    with about_teacher():
        ref = find_model(name, None if of_folder else pin, job.recipe.trust_remote_code)
        config, tokenizer = load_config(ref), load_tokenizer(ref)
    if not is_decoder(config):
        raise SettingError(f"teacher: {name} is not a decoder that predicts tokens. Choose one that is.")
    _refuse_other_tokens(job, tokenizer)
    revision = ref.revision or f"{_DIGEST}{ref.pinned().digest}"
    if pin and pin != revision and (of_folder or not ref.revision):
        raise ModelError(
            f"teacher: {name} is not the model that teacher_revision pins, so it has changed or is another. "
            "To resume or evaluate, put the run's teacher back, or name its new place with --teacher. "
            "To learn from this one, start a new run, with no teacher_revision."
        )
    return FoundTeacher(ref, revision, config, tokenizer)


def _refuse_other_tokens(job: Resolved, teacher: Tokenizer) -> None:
    own, theirs = ({at: token for token, at in each.get_vocab().items()} for each in (job.tokenizer, teacher))
    if own == theirs:
        return
    at = min(at for at in own.keys() | theirs.keys() if own.get(at) != theirs.get(at))
    mine, its = (repr(each[at]) if at in each else "no token" for each in (own, theirs))
    added = own.get(at) in (*job.recipe.new_tokens, job.recipe.eos_token or "")
    name, data = shlex.quote(str(job.recipe.teacher)), job.recipe.data[0].path
    file = shlex.quote(data) if isinstance(data, str) and len(job.recipe.data) == 1 else "FILE"
    raise SettingError(
        f"teacher: {job.recipe.teacher} has other tokens than the student, so their distributions cannot be "
        f"compared: id {at} is {its} for the teacher and {mine} for the student. "
        f"{'Leave out new_tokens and eos_token' if added else 'Choose a teacher with the same tokenizer'}, "
        f"or have this one generate the answers:\n  tunery predict {name} --data {file} --to answers.jsonl\n"
        "Then train on answers.jsonl with --method sft and no teacher."
    )


def with_pinned_teacher(job: R) -> R:
    """For a new job. Its rows must also fit the teacher's positions."""
    recipe = job.recipe
    if not recipe.teacher:
        return job
    found = find_teacher(job)
    as_it_is = recipe.changed(template=None, new_tokens=[], eos_token=None)
    template = prepare_tokenizer(found.tokenizer, as_it_is).chat_template
    if has_own_template(found.tokenizer) and template != job.tokenizer.chat_template:
        warn(
            "The teacher's chat template is not the student's, and it reads chats in the student's. "
            "If they render chats differently, give the teacher's as --template."
        )
    if found.positions and found.positions < (recipe.max_length or 0):
        if job.asked and job.asked.max_length:
            warn(f"max_length is {recipe.max_length}, but the teacher has only {found.positions} positions.")
        job = job.with_settings(max_length=found.positions)
    job = job.with_settings(teacher=found.ref.name, teacher_revision=found.revision)
    return job.beside(Companion("teacher", found.ref))
