"""Rows to the openings of episodes. Each keeps its messages, as the turns that follow are rendered later."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tunery.core.types import Tokenizer
from tunery.data.chat.sequences import Prompt
from tunery.data.encoders.prompts import PromptEncoder
from tunery.data.schema.columns import Cells
from tunery.data.schema.conversation import Conversation, conversation
from tunery.data.schema.images import OPENING
from tunery.data.schema.messages import ChatMessage, Message, RowError, Tool
from tunery.settings.data import Source
from tunery.settings.tokenizing import Tokenizing


class EpisodeEncoder(PromptEncoder):
    def __init__(
        self, tokenizer: Tokenizer, settings: Tokenizing, source: Source, tools: list[Tool], resets: bool
    ) -> None:
        """If an environment `resets`, it may write the whole prompt, so a row needs none."""
        super().__init__(tokenizer, settings, source)
        self._tools, self._resets = tools, resets

    def fingerprint(self) -> str:
        return json.dumps([super().fingerprint(), self._tools, self._resets])

    def missing(self, roles: Mapping[str, list[str]]) -> str | None:
        return None if self._resets else super().missing(roles)

    def messages(self, cells: Cells) -> list[ChatMessage]:
        """An episode is a chat, so a `text` is asked, and not continued."""
        if found := super().messages(cells):
            return found
        return [ChatMessage("user", cells.optional_text("text"))]

    def asking(
        self, messages: list[ChatMessage], answer: ChatMessage | None, cells: Cells
    ) -> tuple[Prompt, Message | None]:
        left_to_reset = self._resets and messages[-1] == ChatMessage("user")
        chat = conversation(messages[:-1] if left_to_reset else messages, cells, self.source.system)
        if any(OPENING in message["content"] for message in chat.messages):
            raise RowError("an episode cannot hold images. Remove them, or the tools and the environment.")
        known = [tool["function"]["name"] for tool in self._tools]
        if lacking := [t["function"]["name"] for t in chat.tools or () if t["function"]["name"] not in known]:
            raise RowError(
                f"the row offers the tool {lacking[0]!r:.60}, for which the recipe has no function. "
                "Add it to `tools`, or remove it from the row."
            )
        unasked = [{"role": "user", "content": ""}] * left_to_reset
        chat = replace(chat, messages=chat.messages + unasked, tools=chat.tools or self._tools or None)
        return chat, self.continuing("", answer)[1]

    def _is_empty(self, prompt: Prompt, given: object) -> bool:
        return not self._resets and super()._is_empty(prompt, given)

    def _opening(self, prompt: Prompt) -> dict[str, Any]:
        assert isinstance(prompt, Conversation)
        own = None if prompt.tools == self._tools else prompt.tools
        opening = {"messages": prompt.messages, "tools": own, "args": prompt.template_args}
        return json.loads(json.dumps(opening, default=str))
