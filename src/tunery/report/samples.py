"""The sample answers that the report shows, and the part of each prompt that tells it from the others."""

import json
from os.path import commonprefix
from typing import Any

from tunery.report.folders import RunRecord

LONGEST_PASSAGE = 3000
_SHOWN = 500
"""The most characters of a prompt's end that are in view."""
_SHARED = 80
"""A shorter opening is left in place, even if all the prompts have it."""


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def answers(run: RunRecord, name: str) -> list[dict[str, Any]]:
    """The samples of one set, with the untrained model's answer to the same prompt as `before`.

    Each prompt is also split into its `opening`, which is folded away, and its `question`.
    """
    first = run.before.get(name, {}).get("samples", [])
    before = {as_text(sample.get("prompt")): sample.get("answer") for sample in first}
    last = run.after.get(name, {}).get("samples") or [{**sample, "answer": None} for sample in first]
    prompts = [as_text(sample.get("prompt")) for sample in last]
    shared = commonprefix(prompts) if len(set(prompts)) > 1 else ""  # noqa: RUF071
    return [
        {**sample, "before": before.get(prompt), **_split(prompt, shared)}
        for sample, prompt in zip(last, prompts, strict=True)
    ]


def _split(prompt: str, shared: str) -> dict[str, str]:
    line = shared.rfind("\n") + 1  # questions may begin alike too, so the line on which they part stays
    start = max(line if line >= _SHARED else 0, len(prompt) - _SHOWN)
    if start > line and (space := prompt.find(" ", start, start + 20)) > 0:
        start = space + 1
    opening = prompt[:start]
    if len(opening) > LONGEST_PASSAGE:
        opening = f"{opening[: LONGEST_PASSAGE // 2]} … {opening[-LONGEST_PASSAGE // 2 :]}"
    return {"opening": opening, "question": prompt[start:]}
