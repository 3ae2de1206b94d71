"""The data of kto.yaml, generated from the demo's rows."""

import json
import random
from pathlib import Path


def rated_orders():
    """Half of the orders keep their response and are rated good. The rest get another order's."""
    lines = (Path(__file__).parent / "demo/train.jsonl").read_bytes().splitlines()
    rows, draw = [json.loads(line) for line in lines], random.Random(0)
    for number, row in enumerate(rows):
        if number % 2:
            wrong = [other["completion"] for other in rows if other["completion"] != row["completion"]]
            yield row | {"completion": draw.choice(wrong), "label": False}
        else:
            yield row | {"label": True}
