"""Which checkpoint a run resumes from, and which ones it deletes."""

from contextlib import suppress
from itertools import count

from tunery.core.console import notice, warn
from tunery.core.errors import StorageError
from tunery.run.folder.records import amend
from tunery.storage.damage import STATE, damage
from tunery.storage.folder import CHECKPOINTS, HANDLE, STARTING, Run, best_step, record_of
from tunery.storage.holding import unheld
from tunery.storage.staging import remove, sweep


def tidy(run: Run) -> None:
    """Clear what a kill left half-written, and set damaged checkpoints aside, so that the last is intact."""
    (run.path / STARTING).unlink(missing_ok=True)
    sweep(run.path)
    for name in sweep(run.path / CHECKPOINTS):
        notice(f"{name} was not complete when the run stopped, and is left out.")
    saved = run.checkpoints
    for folder in saved.values():
        sweep(folder / STATE)
    whole = [step for step, folder in saved.items() if not damage(folder, to_resume=True)]
    if not whole and (saved or (run.path / "model").exists()):
        problem = damage(saved[max(saved)], to_resume=True) if saved else "its checkpoints are gone"
        start = run.path if (run.path / "model").exists() else saved[max(saved)]
        raise StorageError(
            f"{run.path} cannot resume, and starting again would replace what it has learned: {problem}. "
            f"Restore that from a copy, or start a new run with --model {start}."
        )
    for step, folder in saved.items():
        if problem := damage(folder, to_resume=step > whole[-1]):
            names = (folder.with_name(f"damaged-{number}-{folder.name}") for number in count(1))
            aside = folder.rename(next(name for name in names if not name.exists()))
            warn(f"{problem}. That checkpoint is set aside as {aside.name}.")


def final_steps(run: Run) -> list[int]:
    """The checkpoints at which the run has written its model, and those that were then its best."""
    if (recorded := record_of(run).get("final_steps")) is not None:
        return recorded
    if not (run.path / "model").exists() or not (saved := run.checkpoints):
        return []
    return sorted({max(saved), best_step(saved[max(saved)]) or max(saved)})  # before they were recorded


def keep_for_good(run: Run, steps: set[int]) -> None:
    amend(run, final_steps=sorted({*final_steps(run), *steps}))


def rotate(run: Run, keep: int | str, best: int | None) -> None:
    """One that `eval` or `export` is reading stays until a later turn."""
    saved, kept = run.checkpoints, {best, *final_steps(run)}
    for step in list(saved)[:-keep] if isinstance(keep, int) else []:
        with suppress(PermissionError), unheld(saved[step] / HANDLE) as free:
            if free and step not in kept:
                remove(saved[step])
