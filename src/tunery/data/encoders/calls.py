"""A chat's earlier tool calls. An example keeps the chat, and evaluation asks the model for each call."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tunery.core.types import Answered, Example, Tokens
from tunery.data.chat.template import Chat
from tunery.data.schema.conversation import Conversation
from tunery.data.schema.messages import Message, RowError


def calling_chat(chat: Conversation, answers: Sequence[int]) -> dict[str, Any] | None:
    """For `Answered.chat`, given the places of the answers. None if at most the last calls a tool."""
    turns = [place for place in answers if chat.messages[place].get("tool_calls")]
    if turns in ([], list(answers[-1:])):
        return None
    # Not each call's prompt, as those together grow with the square of the chat's length.
    kept = {"messages": chat.messages[: turns[-1] + 1], "tools": chat.tools, "args": chat.template_args}
    return json.loads(json.dumps({**kept, "turns": turns}, default=str))


def earlier_calls(example: Example, template: Chat, limit: int) -> Iterator[tuple[int, Example]]:
    """Each call but the example's own answer, as a prompt with its reference, after its place in the chat."""
    if not isinstance(example.info, Answered) or not (chat := example.info.chat):
        return
    for place in chat["turns"]:
        messages: list[Message] = chat["messages"][: place + 1]
        try:
            turn = template.turn(messages, chat["tools"], chat["args"])
        except RowError:
            continue  # under `train_on: last` or `all`, the template never had to take this turn by itself
        ids = np.array(template.codec.encode([turn.prompt])[0], np.int32)
        if len(ids) >= limit:  # the rest was truncated from the example too
            return
        if example.prompt is None or not np.array_equal(ids, example.prompt):
            info = replace(
                example.info,
                prompt_length=len(ids),
                reference=turn.answer.removesuffix(turn.end),
                tool_calls=[call["function"] for call in messages[-1]["tool_calls"]],
                chat=None,
            )
            yield place, Example((Tokens(ids, np.zeros(len(ids), np.float32)),), info)
