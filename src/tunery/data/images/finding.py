"""What must be known of images before any row is encoded: whether there are some, and the processor."""

import copy
import json
import re
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from tunery.core.errors import ModelError
from tunery.core.types import Tokenizer
from tunery.data.images.processor import WHOLE
from tunery.data.readers.base import Opened
from tunery.data.schema.columns import Columns
from tunery.data.schema.formatting import Format
from tunery.data.schema.images import COLUMNS, listed

if TYPE_CHECKING:
    from transformers import ProcessorMixin

TEMPLATE_FILE = "chat_template.json"
"""Where older processors keep a template, which need not be their tokenizer's."""
_PART = re.compile(r"""['"](type['"]: ?['"](input_)?image|(image|inline_?[dD]ata|file_?[dD]ata)['"]: ?\{)""")


def has_images(opened: Opened, rows: int | None = None) -> bool:
    """By the look of its first `rows`, or of all."""
    given = {role: names for role, names in (opened.source.columns or {}).items() if role in COLUMNS}
    columns, formatted = Columns({"images": COLUMNS}, given), Format(opened.source).tables
    for row in () if opened.running_text else islice(opened.rows(), rows):
        for fields in formatted([row]):
            cells = (fields[name] for name in columns.match(fields).get("images", ()))
            if any(map(listed, cells)) or _PART.search(repr(fields)):
                return True
    return False


def with_template_for_images(
    tokenizer: Tokenizer, file: Path | None, sources: Iterable[Opened] | None
) -> Tokenizer:
    """With the processor's template in `file`, unless there are `sources` and none of them has an image."""
    try:
        template = json.loads(file.read_bytes())["chat_template"] if file else tokenizer.chat_template
    except (ValueError, KeyError, TypeError) as error:
        raise ModelError(
            f"{file} holds no chat template. Download it again, or give a `template`."
        ) from error
    if template != tokenizer.chat_template and (sources is None or any(map(has_images, sources))):
        tokenizer = copy.copy(tokenizer)
        tokenizer.chat_template = template
    return tokenizer


def tokenizer_of(processor: "ProcessorMixin") -> Tokenizer:
    """A live processor's tokenizer, with the rest riding along as it does with one that was loaded."""
    tokenizer = copy.copy(processor.tokenizer)
    tokenizer.processor_files = {WHOLE: processor.to_json_string().encode()}
    tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
    return tokenizer
