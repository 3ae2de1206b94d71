"""What every group of settings has in common."""

import os
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict
from pydantic.json_schema import SkipJsonSchema

T = TypeVar("T")


class Section(BaseModel):
    """Settings are immutable, refuse unknown keys, and take their help text from their docstrings."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        defer_build=True,
    )


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_list(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple) else [value]


Text = Annotated[str, BeforeValidator(_as_text)]
"""A string, or a path object."""
Named = Annotated[Any, BeforeValidator(_as_text)]
"""A name or path; in Python, also the live object."""
Function = str | SkipJsonSchema[Callable[..., Any]]
"""`file.py:name` or `module:name`; in Python, also the live function."""
Many = Annotated[list[T], BeforeValidator(_as_list)]
"""A list, where one item may stand alone."""
