"""A tokenizer with the recipe's tokens and template, or with our own template."""

import copy
from pathlib import Path

from jinja2 import TemplateSyntaxError

from tunery.core.errors import SettingError
from tunery.core.types import Tokenizer
from tunery.data.chat.codec import added_around
from tunery.data.chat.new_tokens import add_tokens, mark_special
from tunery.data.chat.tool_use import adapt_to_tools
from tunery.data.images.sizing import cap_images
from tunery.settings.tokenizing import Tokenizing

_OURS = "{#- tunery:fallback -#}"  # saved with models, so it is part of the run folder's format
_BOS = "{{ bos_token }}"
# The prompt ends at the colon, so that the answer's first word keeps its leading space, as in raw text.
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


def prepare_tokenizer(tokenizer: Tokenizer, settings: Tokenizing) -> Tokenizer:
    """A copy with the recipe's tokens and template, and a pad token. Preparing it again changes nothing."""
    tokenizer = copy.deepcopy(tokenizer)
    if hasattr(tokenizer, "legacy"):  # transformers would not save it, and it moves spaces
        tokenizer.init_kwargs["legacy"] = tokenizer.legacy
    if "" in (*settings.new_tokens, settings.eos_token):
        raise SettingError("new_tokens and eos_token cannot hold an empty token. Remove it.")
    if settings.new_tokens:
        add_tokens(tokenizer, settings.new_tokens)
    if settings.eos_token not in (None, tokenizer.eos_token):
        tokenizer.add_special_tokens({"eos_token": settings.eos_token})
    if tokenizer.pad_token is None:
        # Masks come from weights, never from ids, so a real end token keeps its loss.
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token or tokenizer.convert_ids_to_tokens(0)
    if settings.template:
        tokenizer.chat_template = _read_template(settings.template, tokenizer)
    elif not has_own_template(tokenizer) and tokenizer.eos_token:
        bos = settings.add_special_tokens and tokenizer.bos_token_id in added_around(tokenizer)[0]
        tokenizer.chat_template = _OURS + (_BOS if bos else "") + _CHAT
    if has_own_template(tokenizer):
        adapt_to_tools(tokenizer, settings.template_args or {})
    mark_special(tokenizer, settings)
    if settings.image_size:
        cap_images(tokenizer, settings.image_size)
    return tokenizer


def has_own_template(tokenizer: Tokenizer) -> bool:
    """Whether the template came from the model or the user, rather than from us or from nowhere."""
    return bool(tokenizer.chat_template) and not str(tokenizer.chat_template).startswith(_OURS)


def with_plain_template(tokenizer: Tokenizer) -> Tokenizer:
    """A copy to save with a base model that learned plain completions: its prompt is the user's bare text."""
    if has_own_template(tokenizer) or not tokenizer.chat_template:
        return tokenizer
    tokenizer = copy.deepcopy(tokenizer)
    # SentencePiece puts a space before a text, but may not after a BOS that the template prints.
    split = tokenizer.tokenize
    spaced = _BOS in tokenizer.chat_template and split(tokenizer.bos_token + "a")[1:] != split("a")
    tokenizer.chat_template = tokenizer.chat_template.replace(_CHAT, "{{ ' ' }}" * spaced + _PLAIN)
    return tokenizer


def _read_template(path: str, tokenizer: Tokenizer) -> str:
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
        raise SettingError(f"template: {path}, line {error.lineno}: {error.message} Fix it.") from error
    except Exception:
        pass  # it compiles, and may need tools or arguments that only the rows bring
    return template
