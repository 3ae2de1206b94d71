"""What a model and its tokenizer do with a few inputs, and whether an export does the same."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from transformers import PreTrainedModel

from tunery.core.errors import ModelError
from tunery.core.types import Tokenizer, Tokens
from tunery.data.chat.template import Chat
from tunery.data.schema.messages import Message, RowError
from tunery.models.loading.pretrained import eos_ids
from tunery.models.vision.features import stock_features
from tunery.models.weights.finite import first_not_finite
from tunery.settings.tokenizing import Tokenizing

TOLERANCES = {"fp32": 1e-4, "fp16": 2e-2, "bf16": 2e-1, "q8_0": 2e-1, "mixed precision": 5e-1}
"""How far rounding may move the logits: the root mean square of the change, relative to theirs."""

_LENGTH = 96
_ADDED = 2 * _LENGTH
"""The most added tokens that are tried."""
_ADVICE = "Try another --format; the run itself is intact."
# What tokenizers disagree on: digits, contractions, runs of whitespace, other scripts.
_TEXT = "It's 12345.6, I'LL say:\n\n  x  = [7,\t 89];\r\nnaïve Привет 你好 🙂 end"


@dataclass(frozen=True)
class Behaviour:
    logits: torch.Tensor
    prompts: list[list[int]]
    stops: list[int]


class Probe:
    """The inputs: a few training sequences for the model, and prompts made of them for the tokenizer."""

    def __init__(
        self,
        sequences: Sequence[Tokens],
        tokenizer: Tokenizer,
        settings: Tokenizing,
        chats: bool,
        system: str | None = None,
        image: Mapping[str, torch.Tensor] | None = None,
    ) -> None:
        """`image` is what the processor makes of one, if image layers have trained."""
        sequences = list(map(_as_text, sequences))
        self.sequences = [*sequences, *_of_added_tokens(sequences[0], tokenizer, settings)]
        self.settings, self.system, self.image = settings, system, image
        decoded = (tokenizer.decode(part.ids[-_LENGTH:], skip_special_tokens=True) for part in sequences)
        self.texts = [_TEXT, *(text.strip() for text in decoded if text.strip())]
        self.texts += [" and ".join(settings.new_tokens[:_ADDED])] * bool(settings.new_tokens)
        self.chats: list[list[Message]] = []
        if chats and tokenizer.chat_template:
            chat = Chat(tokenizer, settings.template_args, settings.date)
            for text in self.texts:
                for roles in (["user"], ["system", "user"], ["user", "assistant", "user"]):
                    messages = [{"role": role, "content": text} for role in roles]
                    if _takes(chat, self._as_trained(messages)):
                        self.chats.append(messages)

    def _as_trained(self, messages: list[Message]) -> list[Message]:
        lacking = self.system and messages[0]["role"] != "system"
        return [{"role": "system", "content": self.system}, *messages] if lacking else messages

    def prompts(
        self, tokenizer: Tokenizer, as_server: bool = False, exported: bool = False
    ) -> list[list[int]]:
        """An export's user knows nothing of the recipe. A server also adds the tokenizer's opening tokens."""
        told = not (as_server or exported)
        chat = Chat(tokenizer, self.settings.template_args if told else None, self.settings.date)
        if self.chats:
            found = [chat.prompt_ids(self._as_trained(one) if told else one) for one in self.chats]
        else:
            found = chat.codec.encode(self.texts)
        opened = as_server or (not self.chats and self.settings.add_special_tokens)
        return [chat.codec.begin(ids) for ids in found] if opened else found

    def logits(self, model: PreTrainedModel) -> torch.Tensor:
        """[all of them]. The ends of the sequences are used, as that is where the completions are."""
        found = []
        options = {"use_cache": False} if model.can_generate() else {}  # xLSTM's and BLT's can fail
        for part in self.sequences:
            inputs = {"input_ids": part.ids, "token_type_ids": part.types}
            if part.context is not None:
                inputs = {"input_ids": part.context, "decoder_input_ids": part.ids}
            tensors = {
                name: torch.tensor(ids[-_LENGTH:], dtype=torch.long, device=model.device)[None]
                for name, ids in inputs.items()
                if ids is not None
            }
            with torch.no_grad():
                found.append(model.eval()(**tensors, **options).logits.float().flatten().cpu())
        if self.image:  # text would not show a projector or vision encoder that was saved wrongly
            body = [layer for layer in model.modules() if hasattr(type(layer), "get_image_features")][-1]
            dtype = next(model.get_input_embeddings().parameters()).dtype
            with torch.no_grad():
                features, _ = stock_features(body, self.image, dtype, lambda value: value.to(model.device))
            found.append(features.float().flatten().cpu())
        return torch.cat(found)

    def observe(
        self, model: PreTrainedModel, tokenizer: Tokenizer, as_server: bool = False, exported: bool = False
    ) -> Behaviour:
        if spoilt := first_not_finite(model):
            raise ModelError(
                f"The weight {spoilt} is not finite, so the model is not published. "
                "Take an earlier --checkpoint, or if fp16 overflows, --dtype bf16."
            )
        return Behaviour(self.logits(model), self.prompts(tokenizer, as_server, exported), eos_ids(model))


def _as_text(part: Tokens) -> Tokens:
    """Less the placeholders of its images."""
    text = part.ids >= 0
    return part if text.all() else Tokens(part.ids[text], part.weights[text])


def _of_added_tokens(like: Tokens, tokenizer: Tokenizer, settings: Tokenizing) -> list[Tokens]:
    """Their rows are saved and merged in ways of their own, and the first examples may hold none."""
    named = [*settings.new_tokens, *filter(None, [settings.eos_token])]
    ids = np.array(tokenizer.convert_tokens_to_ids(named[:: len(named) // _ADDED + 1]), np.int32)
    length = min(_LENGTH, settings.max_length or _LENGTH)
    pieces = (ids[start : start + length] for start in range(0, len(ids), length))
    return [replace(like, ids=piece, weights=np.ones(len(piece), np.float32), types=None) for piece in pieces]


def compare(found: Behaviour, expected: Behaviour, dtype: str, what: str, advice: str = _ADVICE) -> str:
    """Say how close `found` is, or raise if rounding to `dtype` does not explain the difference."""

    def fail(problem: str) -> ModelError:
        return ModelError(f"{what} is unlike what was trained, so it is not published: {problem}")

    if found.prompts != expected.prompts:
        raise fail(f"its tokenizer or template gives other prompt ids. {advice}")
    if found.stops != expected.stops:
        raise fail(f"it stops at the ids {found.stops}, not {expected.stops}. {advice}")
    if found.logits.shape != expected.logits.shape:
        raise fail(f"it has another number of outputs. {advice}")
    change = found.logits - expected.logits
    # A classifier's few logits may all be near zero, where no rounding is relatively small.
    relative = float(change.square().mean().sqrt() / expected.logits.square().mean().sqrt().clamp(min=1))
    if not relative <= TOLERANCES[dtype]:  # NaN fails too
        raise fail(
            f"its logits differ by {relative:.1e} of their size, and {dtype} allows {TOLERANCES[dtype]:.0e}. "
            + (advice if dtype == "fp32" or advice != _ADVICE else "Try a more precise --dtype.")
        )
    return (
        f"the same prompt ids, and logits that differ by {relative:.1e} of their size "
        f"(by {float(change.abs().max()):.1e} at most)"
    )


def _takes(chat: Chat, messages: list[Message]) -> bool:
    try:
        chat.render(messages)
    except (RowError, ModelError):  # it may need tools, a system prompt or a single turn
        return False
    return True
