"""Settings of distillation."""

from typing import Self

from pydantic import model_validator

from tunery.settings.base import Section, Text
from tunery.settings.scopes import Adjustable, Always, ByMethod, OfLearning, OfTokens


class Distillation(Section):
    teacher: Always[Adjustable[Text | None]] = None
    """The model that distill learns from: a hub id, a model's folder or a run folder."""
    teacher_revision: ByMethod[OfLearning[str | None]] = None
    """The teacher's branch, tag or commit on the hub. A run records the commit, or a folder's digest."""
    on_policy: ByMethod[OfTokens[bool]] = False
    """The student samples a completion for every prompt, even where the row has one."""

    @model_validator(mode="after")
    def _distill_has_a_teacher(self) -> Self:
        if getattr(self, "method", None) == "distill" and not self.teacher:
            raise ValueError("distill needs a model to learn from: add --teacher MODEL")
        return self
