"""Whose fault it is when a chat cannot be rendered: the row's, the template's or a library's."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError

from tunery.core.errors import MissingExtraError, ModelError, in_brief
from tunery.core.types import Tokenizer
from tunery.data.chat.probes import probe_tool


def raise_unless_the_rows(
    error: Exception, tokenizer: Tokenizer, template: str, args: Mapping[str, Any]
) -> None:
    """Return only if another chat might not meet `error`. `args` are the recipe's, without the row's."""
    if isinstance(error, MemoryError):
        raise error
    if isinstance(error, ImportError):
        raise MissingExtraError(f"No chat template can be used. {error}") from error
    if isinstance(error, TemplateSyntaxError):
        raise ModelError(
            f"The chat template has an error in line {error.lineno}: {str(error.message).rstrip('.')}. "
            "Give a corrected one as `template`."
        ) from error
    # A plain TemplateError is the template's own `raise_exception`, which says what it wants of a chat.
    others = _on_simple_chats(tokenizer, template, args)
    if type(error) is not TemplateError and all(found == repr(error) for found in others):
        raise ModelError(
            f"The chat template fails even on the simplest chat ({in_brief(error)}). "
            "Give it the `template_args` that it needs, or give another `template`."
        ) from error


def _on_simple_chats(tokenizer: Tokenizer, template: str, args: Mapping[str, Any]) -> Iterator[str | None]:
    for tools, roles in product((None, [], [probe_tool("probe")]), (["user"], ["system", "user"])):
        chat = [{"role": role, "content": "Hello"} for role in roles]
        try:
            tokenizer.apply_chat_template(
                chat, tools, chat_template=template, add_generation_prompt=True, tokenize=False, **args
            )
        except Exception as error:
            yield repr(error)
        else:
            yield None
