"""What passes between the readers, the encoders and the token store."""

from dataclasses import dataclass
from typing import Any

from tunery.core.types import Example

COUNTED = 1000
"""A row's tokens are counted this far past max_length. A larger count is only a lower bound."""


@dataclass(slots=True)  # frozen, it would take three times as long to make
class Row:
    """One record, with the line (from 1) on which it starts. Without lines, `line` counts records."""

    file: str
    line: int
    fields: dict[str, Any]

    def dropped(self, reason: str) -> "Dropped":
        return Dropped(self.file, self.line, reason)


@dataclass(frozen=True, slots=True)
class Malformed:
    """A record that cannot be used. It stops the run unless `bad_rows` is skip. `reason` gives a remedy."""

    file: str
    line: int
    reason: str


@dataclass(frozen=True, slots=True)
class Dropped:
    """A well-formed row that leaves nothing to train on. `reason` names the setting responsible, if any."""

    file: str
    line: int
    reason: str


@dataclass(frozen=True, slots=True)
class Kept:
    """A row's example. `cut` counts the tokens that truncation removed."""

    file: str
    line: int
    example: Example
    cut: int = 0
    notices: tuple[str, ...] = ()
    """What the user should hear about the row."""


@dataclass(frozen=True)
class Detected:
    """What a source's first rows show. Its store keeps all of it, for a run that no longer has the rows."""

    shape: str
    """For people only: its wording may change, so nothing may depend on it."""
    bare_prompts: bool = False
    """Whether a model without a template gets each prompt as it is, rather than in our template."""
    text_pairs: bool = False
    """Whether a classifier reads two texts."""
    sampled: bool = False
    """Whether the model is trained on answers that it samples, and on none of the rows' tokens."""
