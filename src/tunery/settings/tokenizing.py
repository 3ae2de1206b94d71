"""Settings that decide how rows become tokens."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from tunery.settings.base import Many, Section, Text
from tunery.settings.scopes import Always, ByMethod, Framing, InChat, Needs, OfModel, OfTemplate, OfTokens


class Tokenizing(Section):
    max_length: Always[OfTokens[Annotated[int, Field(ge=2)] | None]] = None
    """The most tokens in a sequence. Default: the model's limit, up to 4096 (text, T5: 1024; mlm: 512)."""
    long_rows: ByMethod[OfTokens[Literal["truncate", "drop", "fail"]]] = "truncate"
    """What happens to a row over max_length."""
    bad_rows: Always[OfTokens[Literal["fail", "skip"]]] = "fail"
    """What happens to a malformed row."""
    train_on: Annotated[OfTokens[Literal["answers", "last", "all"]], Needs.METHOD | Needs.ONE_SEQUENCE] = (
        "answers"
    )
    """The loss mask of a chat: every assistant turn, the last one, or all tokens."""
    template: Annotated[OfTemplate[Text | None], Needs.METHOD | Needs.CHATS] = None
    """A Jinja file to use as the chat template. Default: the model's own."""
    template_args: Annotated[
        Framing[InChat[OfTokens[dict[str, Any]]]], Needs.METHOD | Needs.CHATS | Needs.VARIABLE
    ] = {}
    """Arguments for the chat template, such as {enable_thinking: false}."""
    bare_prompts: Annotated[Framing[OfTokens[bool]], Needs.METHOD | Needs.BARE_PROMPTS] = False
    """Under sft, join a `prompt` and a `completion` that are texts as they are, without the chat template."""
    date: Annotated[InChat[OfTemplate[str | None]], Needs.METHOD | Needs.CHATS | Needs.DATE] = None
    """The day (YYYY-MM-DD) that templates print. Default: the day on which the run began."""
    new_tokens: Always[OfModel[Many[str]]] = []
    """Tokens to add to the vocabulary. Those that frame a turn are special, and so hidden by servers."""
    eos_token: ByMethod[OfModel[str | None]] = None
    """The end token, added to the vocabulary if it is new. Default: the tokenizer's."""
    add_special_tokens: Annotated[Framing[InChat[OfTokens[bool]]], Needs.OPENING] = True
    """Let the tokenizer add its tokens, such as BOS, to text that no chat template renders."""
    append_eos: Annotated[OfTokens[bool], Needs.METHOD | Needs.PLAIN_TEXT | Needs.ENDING] = True
    """End each document or plain completion with the end token."""
    image_size: Annotated[OfModel[PositiveInt | None], Needs.IMAGES] = None
    """Images are scaled to at most this side, in pixels, or this square's area. Default: the processor's."""
    image_urls: Annotated[OfTokens[bool], Needs.IMAGES] = False
    """Fetch the images that rows give as web addresses."""
    documents: Annotated[
        OfTokens[Literal["file", "paragraph", "line"]], Needs.METHOD | Needs.RUNNING_TEXT
    ] = "file"
    """What one document of a text file is. Blank lines end paragraphs."""
    join_documents: ByMethod[OfTokens[bool]] = False
    """Let a block span documents, which then attend to each other. Otherwise each is kept apart."""
