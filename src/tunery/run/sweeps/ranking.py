"""Where each run of a sweep stands. It is all read from the run folders, so a killed sweep loses nothing."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tunery.core.console import silenced
from tunery.run.folder.lock import has_begun
from tunery.run.resume.overrides import is_finished, restart
from tunery.run.sweeps.checking import Entrant
from tunery.storage.folder import Run, best_step, checkpoint_path, checkpoints_in, read_events


def steps_done(entrant: Entrant) -> int:
    return max(checkpoints_in(entrant.folder), default=0)


def has_finished(entrant: Entrant) -> bool:
    if not has_begun(entrant.folder):
        return False
    with silenced():
        return is_finished(run := Run(entrant.folder), restart(run, entrant.recipe))


def scores(entrant: Entrant) -> dict[int, float]:
    """By step, up to its last checkpoint. One that is not finite is NaN."""
    done = steps_done(entrant)
    return {
        event["step"]: math.nan if (value := event["metrics"][entrant.metric]) is None else value
        for event in read_events(entrant.folder)
        if event["event"] == "eval" and 0 < event["step"] <= done and entrant.metric in event["metrics"]
    }


def better_half(entrants: Sequence[Entrant], steps: Mapping[str, int]) -> list[Entrant]:
    """By their scores at `steps`. Ties go on, and so does a run that passed that step unscored."""
    merits = {
        one.name: _merit(one, found[steps[one.name]])
        for one in entrants
        if steps[one.name] in (found := scores(one))
    }
    ordered = sorted(merits.values())
    return [
        one for one in entrants if one.name not in merits or merits[one.name] >= ordered[len(merits) // 2]
    ]


def _merit(entrant: Entrant, score: float | None) -> float:
    return -math.inf if score is None or math.isnan(score) else entrant.sign * score


def ranked(
    entrants: Sequence[Entrant], reached: Mapping[str, float], errors: Mapping[str, str]
) -> list[dict[str, Any]]:
    """By the share of its steps that each has `reached`, and then by its score. The failed come last."""
    rows = []
    for one in entrants:
        step = steps_done(one)
        failed = one.name in errors
        finished = not failed and (reached[one.name] == 1 or has_finished(one))
        progress = 1.0 if finished else reached.get(one.name, 0)
        if finished:
            step = best_step(checkpoint_path(one.folder, step)) or step
        found = {} if failed else scores(one)
        if found:  # a callback may have stopped it between two evaluations
            step = max((scored for scored in found if scored <= step), default=step)
        score = found.get(step)
        row = {
            "name": one.name,
            "run": str(one.folder),
            "settings": dict(one.values),
            "status": "failed" if failed else "finished" if finished else "stopped",
            "metric": one.metric,
            "score": score if score is not None and math.isfinite(score) else None,
            "step": step,
            "error": errors.get(one.name),
        }
        rows.append(((failed, -progress, -_merit(one, score)), row))
    return [row for _, row in sorted(rows, key=lambda pair: pair[0])]
