"""Reading a run's metrics.jsonl."""

import json
from collections.abc import Iterator
from pathlib import Path

from tunery.core.types import Event


def read_events(run: Path) -> Iterator[Event]:
    path = run / "metrics.jsonl"
    if not path.exists():
        return
    with path.open("rb") as lines:
        for line in lines:
            try:
                event = json.loads(line)
            except ValueError:  # torn by a kill, or still being written
                continue
            if isinstance(event, dict) and isinstance(event.get("step"), int):
                yield event
