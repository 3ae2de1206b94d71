"""Images in rows. Each becomes a mark in its message's text, so that a chat stays text until it is tokenized.

Whoever reads a row calls `take_image`. The encoder provides the `Intake`, which knows the row's file.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Protocol

from tunery.data.schema.columns import Cells
from tunery.data.schema.messages import ChatMessage, RowError, fold, parsed

TAG = "<image>"
"""Where datasets put the next image of their column."""
COLUMNS = ("images", "image", "image_paths", "image_path", "image_files", "image_file", "imgs", "img")
OPENING = "\ufdd0"  # Unicode keeps this character and the next out of all texts
MARK = re.compile(rf"{OPENING}([0-9a-f]{{15}}):(\d+)x(\d+)\ufdd1")
"""An image's key, width and height."""
UNSEEN = (
    "and this model or method reads no images. Use sft, dpo or grpo on a vision-language model, or remove "
    "the images if the text does not need them (a `format` function can)."
)
SLOT = f"{OPENING}next\ufdd1"
"""An image part that holds none."""


class Intake(Protocol):
    def take(self, image: object, field: str) -> str:
        """The mark of a path, an address, bytes or a PIL image."""

    def check(self, message: ChatMessage) -> None:
        """Refuse a text that would pass for an image."""


_INTAKE: ContextVar[Intake | None] = ContextVar("intake", default=None)


@contextmanager
def taking(intake: Intake | None) -> Iterator[None]:
    token = _INTAKE.set(intake)
    try:
        yield
    finally:
        _INTAKE.reset(token)


def mark(key: int, width: int, height: int) -> str:
    return f"{OPENING}{key:015x}:{width}x{height}\ufdd1"


def take_image(image: object, field: str) -> str:
    """A part that holds no image stands for the next one of the row's column."""
    if (intake := _INTAKE.get()) is None:
        raise RowError(f"'{field}' holds images, {UNSEEN}")
    return SLOT if image is None else intake.take(image, field)


def with_images(chat: list[ChatMessage], cells: Cells) -> list[ChatMessage]:
    """`chat` with the column's images at its empty parts, or else its tags, or else before its question."""
    name = cells.name("images")
    marks = [take_image(image, name) for image in listed(cells.get("images"))]
    if (intake := _INTAKE.get()) is None:
        return chat
    asked = "".join(said.text for said in chat if said.role != "assistant")
    tag = SLOT if SLOT in asked else TAG
    count = asked.count(tag) if marks or tag == SLOT else 0
    if marks and not chat:
        raise _no_prompt(name)
    if marks and not count and OPENING not in asked:
        first = next((i for i, said in enumerate(chat) if said.role == "user"), 0)
        chat = [
            *chat[:first],
            replace(chat[first], text="".join(marks) + chat[first].text),
            *chat[first + 1 :],
        ]
    elif count != len(marks):
        places = "image parts to fill" if tag == SLOT else f"{TAG} marks"
        raise RowError(
            f"the number of {places} is {count}, and '{name}' holds {len(marks)}. Make them agree."
        )
    elif marks:
        left = iter(marks)
        chat = [
            said
            if said.role == "assistant"
            else replace(said, text=re.sub(tag, lambda _: next(left), said.text))
            for said in chat
        ]
    for said in chat:
        if said.role == "assistant" and OPENING in said.text:
            raise RowError(
                "a response holds an image, and a model generates only text. Move it to the prompt."
            )
        intake.check(said)
    return chat


def refuse_without_chat(cells: Cells) -> None:
    """A model that reads no images takes a text as it is, whatever is beside it."""
    if _INTAKE.get() and listed(cells.get("images")):
        raise _no_prompt(cells.name("images"))


def _no_prompt(column: str) -> RowError:
    return RowError(
        f"'{column}' holds images, and the row has no prompt to show them with. "
        "Add one, or remove them (a `format` function can do either)."
    )


def refuse_images(fields: Mapping[str, object]) -> None:
    """For a method that reads only text, on a model that users may expect to see the images too."""
    for name, cell in fields.items():
        if fold(name) in COLUMNS and listed(cell):
            raise RowError(f"'{name}' holds images, {UNSEEN}")


def listed(cell: object) -> Sequence[object]:
    cell = parsed(cell)
    if isinstance(cell, list | tuple):
        return [image for image in cell if image is not None]
    return (
        []
        if cell is None or isinstance(cell, int | float) or (isinstance(cell, str | Mapping) and not cell)
        else [cell]
    )
