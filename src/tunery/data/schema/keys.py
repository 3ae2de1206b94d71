"""Objects whose every key is accounted for: used, known to be harmless, named to the user, or refused."""

import re
import reprlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from tunery.data.schema.messages import RowError, as_text, fold, parsed, wrong_type
from tunery.data.schema.notices import note

_WORD_BREAK = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|[\s-]+")
_MEDIA = re.compile(r"((chosen|rejected)_)?(image|img|audio|video)s?(_(path|file)s?)?|pixel_values")
_ABOUT_LOSS = re.compile(r"(^|_)(loss|mask|train|weight|learn)(s|ed|ing|able)?(_|$)")
_TRUTH = {"true": True, "yes": True, "1": True, "1.0": True}
_TRUTH |= {"false": False, "no": False, "0": False, "0.0": False}

_SCALES = ("weight", "loss_weight", "loss_scale")
_SWITCHES = ("loss", "train", "training", "trainable", "learn", "compute_loss", "loss_mask", "step_loss_mask")
_FLAGS = frozenset((*_SCALES, *_SWITCHES, "masked", "mask"))
_HARMLESS = {
    *("id", "uuid", "index", "object", "model", "timestamp", "created", "created_at", "usage", "logprobs"),
    *("annotations", "citations", "cache_control", "signature", "thought_signature", "encrypted_content"),
    *("response_metadata", "usage_metadata", "artifact", "stop_sequence", "caller"),
}
"""What a provider records about a message. No model reads or writes it."""
_ALL_WENT_WELL = {
    "status": ("success", "completed"),
    "is_error": (False,),
    "example": (False,),
    "stop_reason": ("end_turn", "tool_use", "stop_sequence"),
    "finish_reason": ("stop", "tool_calls", "function_call"),
}
"""Keys that are harmless with these values only."""


@lru_cache(4096)
def snake(name: object) -> str:
    """The form in which keys are compared: `toolUse`, `Tool use` and `tool_use` are one."""
    return _WORD_BREAK.sub("_", str(name).strip()).casefold()


def is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str | list | tuple | dict) and not value)


def truth(value: object) -> bool | None:
    """A flag, as JSON or a table writes it. None if `value` is no flag."""
    return _TRUTH.get(fold(value)) if isinstance(value, str | int | float) else None


def is_about_loss(name: object) -> bool:
    return bool(_ABOUT_LOSS.search(snake(name)))


@lru_cache(4096)
def _is_media(name: object) -> bool:
    return bool(_MEDIA.fullmatch(snake(name)))


def refuse_media(fields: Mapping[str, Any], prefix: str = "", but: Collection[str] = ()) -> None:
    """Without its picture, a row would teach the model to make up what it shows."""
    for name, value in fields.items():
        if (
            name not in but
            and _is_media(name)
            and not is_empty(parsed(value))
            and not isinstance(value, int | float)
        ):
            raise RowError(
                f"'{prefix}{name}' holds images, audio or video that cannot be trained on. Images belong "
                "in a user message or in one column of the row. If the text does not need them, remove "
                "it (a `format` function can)."
            )


class Keys:
    """An object at `field` of a row. Reading a key takes it out, and `close` accounts for the rest."""

    def __init__(self, value: object, field: str) -> None:
        if not isinstance(value, Mapping):
            raise wrong_type(value, field, "an object")
        self.field = field
        # Tables pad an object with nulls for the keys of its neighbours.
        self.left = {snake(key): item for key, item in value.items() if item is not None}

    def __contains__(self, key: str) -> bool:
        return key in self.left

    def take(self, *spellings: str) -> Any:
        """The value of the first spelling that has one. A second that says something else stays."""
        found = None
        for key in spellings:
            if key in self.left and (is_empty(found) or self.left[key] == found):
                found = self.left.pop(key)
        return found

    def text(self, *spellings: str) -> str:
        value = self.take(*spellings)
        return "" if is_empty(value) else as_text(value, f"{self.field}.{spellings[0]}")

    def need(self, *spellings: str) -> str:
        return as_text(self.take(*spellings), f"{self.field}.{spellings[0]}")

    def lift(self, key: str) -> None:
        """Move the keys of the object under `key` up to this one. Where they clash, they keep their path."""
        if key in self.left:
            for name, value in Keys(self.left.pop(key), f"{self.field}.{key}").left.items():
                own = self.left.get(name)
                self.left[name if is_empty(own) or own == value else f"{key}.{name}"] = value

    def weight(self) -> float | None:
        """What its training flags come to, if it has any."""
        if isinstance(self.left.get("label"), bool):  # any other label is a name
            self.left["train"] = self.left.pop("label") and self.left.get("train", True)
        if _FLAGS.isdisjoint(self.left):
            return None
        given = {key: self.left.pop(key) for key in list(self.left) if key in _FLAGS}
        weights = {self._weight(key, value) for key, value in given.items() if value != ""}
        if 0 not in weights and len(weights - {1}) > 1:
            raise RowError(f"'{self.field}' has different weights in {' and '.join(given)}. Keep one.")
        return 0.0 if 0 in weights else min(weights - {1} or weights, default=None)

    def _weight(self, key: str, value: Any) -> float:
        flag = truth(value)
        if flag is None and key in _SCALES:
            with suppress(TypeError, ValueError, OverflowError):
                if 0 <= float(value) < 1e30:
                    return float(value)
            raise wrong_type(value, f"{self.field}.{key}", "a number that is 0 or more")
        if flag is None:
            raise wrong_type(value, f"{self.field}.{key}", "true or false")
        if key == "mask":  # tools disagree on which way it points
            note(
                "`mask` is read so that true and 0 hide a message from the loss, and false and 1 train it. "
                "To be explicit, write `train`."
            )
        hides = key == "masked" or (key == "mask" and fold(value).isalpha())
        return float(flag != hides)

    def unused(self) -> dict[str, Any]:
        """The keys that nobody took, and that say something."""
        return {
            key: value
            for key, value in self.left.items()
            if not (key in _HARMLESS or is_empty(value) or value in _ALL_WENT_WELL.get(key, ()))
        }

    def close(self, what: str) -> None:
        if not self.left:
            return
        unused = self.unused()
        refuse_media(unused, f"{self.field}.")
        for key, value in unused.items():
            if is_about_loss(key) and (not isinstance(value, str) or truth(value) is not None):
                raise RowError(
                    f"'{self.field}.{key}' seems to say what is trained, in a way that is not supported. "
                    "Give whole messages a `weight`, or remove it (a `format` function can)."
                )
            note(f"the key {reprlib.repr(key)} of {what} is not used.")
