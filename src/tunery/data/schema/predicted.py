"""The rows that `tunery predict` writes, as data to train on."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tunery.data.schema.chats import read_messages
from tunery.data.schema.columns import Columns
from tunery.data.schema.messages import RowError, parsed

PREDICTION = "prediction"
NOTE = "prediction_note"
"""Why a row has no prediction, or a truncated one."""


def has_failed(fields: Mapping[str, Any]) -> bool:
    return fields.get(PREDICTION) is None and NOTE in fields


def with_predictions(rows: list[dict[str, Any]], columns: Columns) -> list[dict[str, Any]]:
    """To detect a shape from. Rows that failed say nothing of it."""
    found = [row for row in rows if not has_failed(row)] or list(rows)
    for place, row in enumerate(found):
        with suppress(RowError):  # it is reported when it is encoded
            found[place] = with_prediction(row, columns)
    return found


def with_prediction(row: dict[str, Any], columns: Columns) -> dict[str, Any]:
    """A row whose only answer is its prediction, in a shape that needs no flags."""
    if PREDICTION not in row or (roles := columns.match(row)).get("completion") != [PREDICTION]:
        return row
    if "messages" in roles and not {"prompt", "messages"} & columns.given.keys():
        name = roles["messages"][0]
        if "completion" not in columns.given:
            if not (chat := read_messages(row[name], name)) or chat[-1].role == "assistant":
                return row
            answer = {"role": "assistant", "content": row[PREDICTION] or ""}
            return {key: row[key] for key in row if key != PREDICTION} | {name: [*parsed(row[name]), answer]}
        asked = [name]
    elif "prompt" in roles or "text" in columns.given:
        return row
    else:
        asked = roles.get("text") or [name for name in row if name not in (PREDICTION, NOTE)]
    if len(asked) != 1:
        return row
    return {key: row[key] for key in row if key != asked[0]} | {"prompt": row[asked[0]]}
