"""Settings for running text."""

from typing import Literal

from tunery.settings.base import Section


class TextSettings(Section):
    documents: Literal["file", "paragraph", "line"] = "file"
    """What one document of a text file is. Blank lines end paragraphs. Documents never see each other."""
