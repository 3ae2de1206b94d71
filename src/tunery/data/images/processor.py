"""A model's own processor: the tokens that stand for an image, and its vision encoder's inputs."""

import copy
import json
import sys
import tempfile
import threading
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tunery.core.errors import ModelError, in_brief
from tunery.core.images import image_ids, images_in
from tunery.core.types import Ids, Tokenizer
from tunery.data.schema.images import MARK
from tunery.data.schema.messages import RowError

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import BaseImageProcessor, ProcessorMixin

WHOLE, IMAGES = "processor_config.json", "preprocessor_config.json"


def find_processor(tokenizer: Tokenizer) -> "Processor | None":
    """The one whose files came with the tokenizer, if it takes images."""
    files = getattr(tokenizer, "processor_files", None) or {}
    takes_images = any(b'"image_processor_type"' in files.get(name, b"") for name in (WHOLE, IMAGES))
    return Processor(tokenizer, files) if takes_images else None


class Processor:
    """Nothing is loaded until an image comes. It can be used from threads."""

    def __init__(self, tokenizer: Tokenizer, files: Mapping[str, bytes]) -> None:
        self._tokenizer, self.files = tokenizer, files
        self._expansions: dict[tuple[int, int], str] = {}
        self._lock = threading.Lock()  # its tokenizer changes state in a call

    @cached_property
    def stock(self) -> Any:
        """With the image processor that needs only Pillow, and without the parts for video and audio."""
        import transformers
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        try:
            whole, images = (json.loads(self.files.get(name, "{}")) for name in (WHOLE, IMAGES))
            name = (self._tokenizer.init_kwargs | images | whole)["processor_class"]
            lenient = {"check_argument_for_proper_class": lambda *_: None}
            kind: Any = type(name, (getattr(transformers, name),), lenient)
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, IMAGES).write_text(json.dumps(whole.get("image_processor", images)), "utf-8")
                own = AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
            parts = {"image_processor": own, "tokenizer": copy.deepcopy(self._tokenizer)}
            return kind.from_dict(whole | dict.fromkeys(kind.get_attributes()) | parts)
        except (ImportError, AttributeError, KeyError, OSError, TypeError, ValueError) as error:
            raise ModelError(
                f"The model's processor cannot be loaded, so it takes no images ({in_brief(error)}). "
                "Install what it lacks, or choose a model whose processor is part of transformers."
            ) from error

    @property
    def token(self) -> str:
        """What a template prints for an image."""
        return str(self.stock.image_token)

    @cached_property
    def placeholder(self) -> int:
        return int(self.stock.image_token_ids[0])

    @cached_property
    def tokens(self) -> tuple[str, ...]:
        """Those that no text may hold."""
        return self.token, self._tokenizer.convert_ids_to_tokens(self.placeholder)

    def inputs(self, image: Image.Image) -> dict[str, "Tensor"]:
        found, names = self._call(image, return_tensors="pt"), self.stock.image_processor.model_input_names
        return {name: found[name] for name in names if hasattr(found.get(name), "shape")}

    def _call(self, image: Image.Image, **options: object) -> Any:
        with self._lock:
            return self.stock(images=[[image]], text=[self.token], **options)

    def expansion(self, width: int, height: int) -> str:
        """What the processor puts in the place of `token`."""
        if (width, height) not in self._expansions:
            try:
                if facts := _from_size(self.stock, width, height):
                    text = self.stock.replace_image_token(facts, 0)
                else:
                    found = self._call(
                        Image.new("RGB", (width, height)), return_text_replacement_offsets=True
                    )
                    text = found["text_replacement_offsets"][0][0]["replacement"]
            except ValueError as error:
                raise RowError(f"the model takes none of {width}×{height} ({error}). Crop it.") from error
            if text.count(self.tokens[1]) < 2:
                raise RowError(
                    "the model makes fewer than two tokens of it. Give a larger one or image_size."
                )
            self._expansions[width, height] = sys.intern(text)
        return self._expansions[width, height]

    def expand(self, text: str) -> str:
        return MARK.sub(lambda found: self.expansion(int(found[2]), int(found[3])), text)

    def name_images(self, text: str, expanded: list[int]) -> list[int]:
        """Given the ids of `expand(text)`, the same with each image's own placeholders."""
        own = [
            image_ids(int(key, 16), self.expansion(int(width), int(height)).count(self.tokens[1]))
            for key, width, height in MARK.findall(text)
        ]
        ids = np.array(expanded, np.int32)
        if np.count_nonzero(places := ids == self.placeholder) != sum(map(len, own)):
            raise RowError(f"the text holds {self.tokens[1]}, which the model would take for an image.")
        ids[places] = np.concatenate(own) if own else ()
        return ids.tolist()

    def covered(self, ids: Ids) -> NDArray[np.bool_]:
        """Which ids belong to an image or to the special tokens that frame it."""
        covered = np.zeros(len(ids), bool)
        for _, places in images_in(ids):
            start, stop = places[0], places[-1] + 1
            while start and ids[start - 1] in self._frame:
                start -= 1
            while stop < len(ids) and ids[stop] in self._frame:
                stop += 1
            covered[start:stop] = True
        return covered

    @cached_property
    def _frame(self) -> set[int]:
        printed = self.expansion(1024, 1024) + "".join(
            getattr(self.stock, f"vision_{side}_token", "") for side in ("start", "end")
        )
        return {
            id
            for token, id in self._tokenizer.get_added_vocab().items()
            if token.strip() and token in printed
        }


def _in_whole_tiles(images: "BaseImageProcessor") -> bool:
    """At other sizes, their own count of tiles can be wrong."""
    side, tile = images.size["longest_edge"], images.max_image_size["longest_edge"]
    return side < tile or side % tile == 0


def _from_size(stock: "ProcessorMixin", width: int, height: int) -> dict[str, Any] | None:
    """What these processors read of an image's tensors to write its tokens. Others are run on a blank one."""
    images = stock.image_processor
    match type(images).__name__.removesuffix("ImageProcessorPil"):
        case "Idefics3" | "SmolVLM" if images.do_resize and _in_whole_tiles(images):
            _, rows, columns = images.get_number_of_image_patches(height, width, {})
            return {"rows": [[rows]], "cols": [[columns]]}
        case "Qwen2VL" if images.do_resize:
            return {"image_grid_thw": np.array([images.get_number_of_image_patches(height, width, {})])}
        case "Gemma3":
            return {"num_crops": [0]}
        case "Gemma4":
            return {
                "num_soft_tokens_per_image": stock._get_num_multimodal_tokens(
                    [(height, width)]
                ).num_image_tokens
            }
    return None
