"""A tokenizer with the recipe applied, and text to ids without the tokenizer's changing state."""

import copy
import hashlib
import json
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from tokenizers import AddedToken, Tokenizer

from tunery.core.errors import SettingError
from tunery.settings.recipe import Recipe

_OURS = "{#- tunery:fallback -#}"  # saved with models, so it is part of the run folder's format
_SIDE = threading.Lock()  # a translation model's tokenizer changes its state for answers
_BOS = "{{ bos_token }}"
# The prompt ends at the colon, so that the answer's first word keeps its leading space, as in running text.
_CHAT = r"""
{%- if tools %}{{ 'Tools: ' + tools | tojson + '\n\n' }}{% endif %}
{%- for message in messages %}
    {{- message.role | capitalize + ':' }}
    {%- if message.content %}{{ ' ' + message.content }}{% endif %}
    {%- for call in message.tool_calls or [] %}{{ '\nCall: ' + call.function | tojson }}{% endfor %}
    {%- if message.role == 'assistant' %}{{ eos_token }}{% endif %}
    {{- '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'Assistant:' }}{% endif %}"""
_PLAIN = """
{%- for message in messages %}
    {{- message.content }}{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}
{%- endfor %}"""


def prepare_tokenizer(tokenizer: Any, recipe: Recipe) -> Any:
    """A copy with the recipe's tokens and template, and a pad token. Preparing it again changes nothing."""
    tokenizer = copy.deepcopy(tokenizer)
    if hasattr(tokenizer, "legacy"):  # transformers would not save it, and it moves spaces
        tokenizer.init_kwargs["legacy"] = tokenizer.legacy
    if "" in (*recipe.new_tokens, recipe.eos_token):
        raise SettingError("new_tokens and eos_token cannot hold an empty token. Remove it.")
    known = tokenizer.get_added_vocab()
    if new := [token for token in recipe.new_tokens if token not in known]:
        tokenizer.add_tokens([AddedToken(token, special=True, normalized=False) for token in new], True)
    if recipe.eos_token not in (None, tokenizer.eos_token):
        tokenizer.add_special_tokens({"eos_token": recipe.eos_token})
    if tokenizer.pad_token is None:
        # Masks come from weights, never from ids, so a real end token keeps its loss.
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token or tokenizer.convert_ids_to_tokens(0)
    if recipe.template:
        tokenizer.chat_template = _read_template(recipe.template, tokenizer)
    elif not has_own_template(tokenizer) and tokenizer.eos_token:
        bos = recipe.add_special_tokens and tokenizer.bos_token_id in _added_around(tokenizer)[0]
        tokenizer.chat_template = _OURS + (_BOS if bos else "") + _CHAT
    return tokenizer


def has_own_template(tokenizer: Any) -> bool:
    """Whether the template came from the model or the user, rather than from us or from nowhere."""
    return bool(tokenizer.chat_template) and not str(tokenizer.chat_template).startswith(_OURS)


def with_plain_template(tokenizer: Any) -> Any:
    """A copy to save with a base model that learned plain completions: its prompt is the user's bare text."""
    tokenizer = copy.deepcopy(tokenizer)
    # SentencePiece puts a space before a text, but may not after a BOS that the template prints.
    split = tokenizer.tokenize
    spaced = _BOS in tokenizer.chat_template and split(tokenizer.bos_token + "a")[1:] != split("a")
    tokenizer.chat_template = tokenizer.chat_template.replace(_CHAT, "{{ ' ' }}" * spaced + _PLAIN)
    return tokenizer


def _read_template(path: str, tokenizer: Any) -> str:
    try:
        template = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SettingError(f"template: cannot read {path}: {error}. Give a Jinja file in UTF-8.") from error
    if "messages" not in template:
        raise SettingError(f"template: {path} never uses `messages`. Give a Jinja chat template.")
    try:
        tokenizer.apply_chat_template(
            [{"role": "user", "content": "Hi"}], chat_template=template, tokenize=False
        )
    except TemplateSyntaxError as error:
        raise SettingError(f"template: {path}, line {error.lineno}: {error.message} Mend it.") from error
    except Exception:
        pass  # it compiles, and may need tools or arguments that only the rows bring
    return template


def _added_around(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before and after a text."""
    bare, full = (tokenizer.encode("a", add_special_tokens=add) for add in (False, True))
    start = next(i for i in range(len(full) + 1) if full[i : i + len(bare)] == bare)
    return full[:start], full[start + len(bare) :]


class Codec:
    """Batches of text to ids. It can be used from threads."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.before, self.after = _added_around(tokenizer)
        self._backend: Tokenizer | None = None
        if hasattr(tokenizer, "backend_tokenizer"):
            # Our own copy, as the original keeps the padding and truncation of whoever called it last.
            self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
            self._backend.no_padding()
            self._backend.no_truncation()

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each text, with nothing added."""
        if self._backend is None:
            with _SIDE:
                return [self.tokenizer.encode(text, add_special_tokens=False) for text in texts]
        return [item.ids for item in self._backend.encode_batch_fast(list(texts), add_special_tokens=False)]

    def answers(self, texts: list[str], recipe: Recipe) -> list[list[int]]:
        """The ids that an encoder-decoder learns to write for each text."""
        if not texts:
            return []
        with _SIDE:
            found = self.tokenizer(
                text_target=texts, add_special_tokens=recipe.add_special_tokens, verbose=False
            )
        eos = self.tokenizer.eos_token_id if recipe.append_eos else None
        return [ids if eos is None or eos in ids[-2:] else [*ids, eos] for ids in found.input_ids]

    def end(self) -> int:
        if self.tokenizer.eos_token_id is None:
            raise SettingError("The tokenizer has no end token. Give `eos_token` or --no-append-eos.")
        return self.tokenizer.eos_token_id

    def begin(self, ids: list[int]) -> list[int]:
        """`ids` after the tokenizer's opening tokens, unless the text brought its own."""
        return ids if ids[: len(self.before)] == self.before else self.before + ids

    def continuation(self, prompt: list[int], joined: list[int], answer: str) -> list[int]:
        """The ids that spell `answer` after `prompt`, given the ids of the two texts joined."""
        if joined[: len(prompt)] == prompt:
            return joined[len(prompt) :]
        # A token straddles the boundary, which cannot happen at inference. On its own the answer could gain
        # a leading space (SentencePiece), so it is encoded after a character that it does not merge with.
        wanted = self.tokenizer.decode(joined)
        for anchor in ("", "\n", "0", "\x01", "."):
            head, whole = self.encode([anchor, anchor + answer])
            if whole[: len(head)] == head and self.tokenizer.decode(prompt + whole[len(head) :]) == wanted:
                return whole[len(head) :]
        return self.encode([answer])[0]

    def fingerprint(self) -> str:
        tokenizer = self.tokenizer
        if self._backend is not None:
            definition: Any = self._backend.to_str()
        else:
            pieces = tokenizer.sp_model.serialized_model_proto() if hasattr(tokenizer, "sp_model") else None
            merges = list(getattr(tokenizer, "bpe_ranks", ()))
            definition = [type(tokenizer), tokenizer.init_kwargs, tokenizer.get_vocab(), pieces, merges]
        parts = [definition, tokenizer.special_tokens_map, self.before, self.after]
        return hashlib.sha256(json.dumps(parts, default=repr).encode()).hexdigest()
