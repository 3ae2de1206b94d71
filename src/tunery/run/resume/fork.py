"""A fork: a new run folder with all that another held at one of its checkpoints."""

import json
import shutil
from pathlib import Path

from tunery.core.errors import StorageError
from tunery.run.folder.lock import announce
from tunery.run.folder.records import write_events
from tunery.storage.damage import damage
from tunery.storage.folder import (
    FROM_THE_START,
    FROM_TRAINING,
    Run,
    best_step,
    checkpoint_path,
    holding_checkpoints,
    read_json,
    record_of,
)
from tunery.storage.models import ADAPTER_CONFIG, is_adapter
from tunery.storage.staging import link_or_copy, staged, write_text


def copy_run(source: Run, which: str | int, folder: Path) -> Run:
    """`source` is only read, and may be training. Step 0 is its start."""
    with holding_checkpoints(source):
        step = 0 if str(which) == "0" else int(source.checkpoint(which).name.removeprefix("step-"))
        saved = source.checkpoints
        if step and (problem := damage(saved[step], to_resume=True)):
            raise StorageError(f"{problem}. Restore it from a copy, or give another of {list(saved)}.")
        announce(folder, "run.json", *FROM_THE_START, *FROM_TRAINING)
        for name in FROM_THE_START:
            if (source.path / name).exists():
                _copy(source.path / name, folder / name)
        for kept in saved.keys() & {step, best_step(saved[step])} if step else ():
            _copy(saved[kept], checkpoint_path(folder, kept))
            _name_own_base(checkpoint_path(folder, kept), source.path / "base", folder / "base")
    origin = {"final_steps": [], "ended": False, "forked_from": {"run": source.path.name, "step": step}}
    write_text(folder / "run.json", json.dumps(record_of(source) | origin, indent=1))
    write_events(fork := Run(folder), (event for event in source.metrics if event["step"] <= step))
    return fork


def earlier_fork(source: Run, which: str | int | None, folder: Path) -> Run:
    """The run in `folder`, if the same command made it. Any other must not get that command's settings."""
    origin, step = record_of(fork := Run(folder)).get("forked_from", {}), str(which).removeprefix("step-")
    if origin.get("run") != source.path.name or (step.isdecimal() and int(step) != origin["step"]):
        raise StorageError(
            f"{folder} holds a run that is not this fork of {source.path}. Give another --out."
        )
    return fork


def _copy(source: Path, target: Path) -> None:
    """Large files are never edited in place, so both runs can have the same."""

    def copy(file: str | Path, to: str | Path) -> None:
        (link_or_copy if Path(file).suffix in (".safetensors", ".arrow") else shutil.copy2)(file, to)

    with staged(target) as stage:
        if source.is_dir():
            shutil.copytree(source, stage, ignore=shutil.ignore_patterns(".*"), copy_function=copy)
        else:
            copy(source, stage)


def _name_own_base(checkpoint: Path, old: Path, new: Path) -> None:
    """So that PEFT loads the adapter of a live model without the other run."""
    if is_adapter(checkpoint):
        config = read_json(checkpoint / ADAPTER_CONFIG)
        if config["base_model_name_or_path"] == str(old.resolve()):
            config["base_model_name_or_path"] = str(new.resolve())
            write_text(checkpoint / ADAPTER_CONFIG, json.dumps(config, indent=2))
