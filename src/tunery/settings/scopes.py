"""What each setting decides, and who reads it. Its field says so once, and all lists of keys are derived."""

import typing
from collections.abc import Iterator
from enum import Flag, auto
from typing import Annotated

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from tunery.settings.base import T


class Scope(Flag):
    ADJUSTABLE = auto()
    """A resume may change it. Any other setting decided the examples, or the shape of what was saved."""
    LEARNING = auto()
    MODEL = auto()
    """Which model a run holds, so its evaluation cannot change it either."""
    SOURCE = auto()
    """Which rows are read."""
    FILES = auto()
    """How bytes become rows. It enters their digest, which run folders keep."""
    MEANING = auto()
    """What rows mean, and so how a run reads new ones."""
    TOKENS = auto()
    """How rows become examples. It enters the cache's key."""
    TEMPLATE = auto()
    """The same, but it enters the key only by what it does to the chat template."""
    CHAT = auto()
    """A chat with a run's model takes the run's value."""
    FRAMING = auto()
    """How a prompt is put to the model, beyond what its tokenizer saves. A run from a run inherits it."""

    EXAMPLES = SOURCE | FILES | MEANING | TOKENS | TEMPLATE


class Needs(Flag):
    """What a job must have for a setting to do anything. run/unused.py tests and explains each, in order."""

    NOTHING = auto()
    TRAINING = auto()
    METHOD = auto()
    """A method that names the key in its `reads`."""
    ADAMW = auto()
    REUSE = auto()
    STEP = auto()
    PROCESSES = auto()
    EPISODES = auto()

    HUB_MODEL = auto()
    DROPOUT = auto()
    ONE_SEQUENCE = auto()

    EVALUATION = auto()
    PROMPTS = auto()
    BEST = auto()
    INTERVAL = auto()
    EXACT_MATCH = auto()

    HUB_DATA = auto()
    SPLITS = auto()
    MIXTURE = auto()
    TEXT_FILE = auto()
    DELIMITED = auto()
    TABLE = auto()
    WORKBOOK = auto()
    COLUMNS = auto()
    RUNNING_TEXT = auto()
    IMAGES = auto()

    CHATS = auto()
    NO_SYSTEM = auto()
    VARIABLE = auto()
    DATE = auto()
    BARE_PROMPTS = auto()
    PLAIN_TEXT = auto()
    ENDING = auto()
    OPENING = auto()


Adjustable = Annotated[T, Scope.ADJUSTABLE]
OfLearning = Annotated[T, Scope.LEARNING]
OfModel = Annotated[T, Scope.MODEL]
OfSource = Annotated[T, Scope.SOURCE]
OfFiles = Annotated[T, Scope.FILES]
OfMeaning = Annotated[T, Scope.MEANING]
OfTokens = Annotated[T, Scope.TOKENS]
OfTemplate = Annotated[T, Scope.TEMPLATE]
InChat = Annotated[T, Scope.CHAT]
Framing = Annotated[T, Scope.FRAMING]

Always = Annotated[T, Needs.NOTHING]
InTraining = Annotated[T, Needs.TRAINING]
InEval = Annotated[T, Needs.EVALUATION]
ByMethod = Annotated[T, Needs.METHOD]


def fields(section: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every key with its field, dotted inside sections."""
    for name, field in section.model_fields.items():
        yield prefix + name, field
        if name != "data":
            for kind in (field.annotation, *typing.get_args(field.annotation)):
                if isinstance(kind, type) and issubclass(kind, BaseModel):
                    yield from fields(kind, f"{prefix}{name}.")


def keys(section: type[BaseModel], scope: Scope | Needs) -> list[str]:
    """The keys that are in any part of `scope`. A section's key stands for all of its own."""
    return [
        key
        for key, field in fields(section)
        if any(type(mark) is type(scope) and mark.value & scope.value for mark in field.metadata)
    ]
