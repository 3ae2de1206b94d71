"""Settings for running text, masked models and classifiers."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from tunery.settings.base import Many, Section

TaskName = Literal["single_label", "multi_label", "regression"]


class TextSettings(Section):
    documents: Literal["file", "paragraph", "line"] = "file"
    """What one document of a text file is. Blank lines end paragraphs."""
    join_documents: bool = False
    """Let blocks run on from one document into the next, which then sees it. Otherwise none sees another."""
    mask_rate: Annotated[float, Field(gt=0, le=1)] = 0.15
    """The share of the tokens that a masked model has to fill in."""
    task: TaskName | None = None
    """What a classifier predicts: one label, any number of them, or a number. Default: detected."""
    labels: Many[str] | None = None
    """A classifier's labels, in order. They also name labels that the data numbers from 0. Default: found."""

    @field_validator("labels")
    @classmethod
    def _distinct(cls, labels: list[str] | None) -> list[str] | None:
        if labels and len(set(labels)) < len(labels):
            raise ValueError("name each label once")
        return labels or None
