"""`tunery.export`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from tunery.core.console import notice, warn
from tunery.core.errors import SettingError, StorageError
from tunery.core.paths import output_path
from tunery.core.secrets import without_secrets
from tunery.data.chat.tokenizer import has_own_template
from tunery.devices import host
from tunery.exports import destination, hub
from tunery.exports.card import Card, loader_name
from tunery.exports.formats import FORMATS, Checkpoint
from tunery.models.loading.dropout import with_dropout
from tunery.models.loading.locating import locate
from tunery.models.loading.quantized import is_stored_in_4_bits
from tunery.run.folder.final_model import asks_bare, probe_of
from tunery.run.job import Job, reopen_job
from tunery.run.pretrained.base import moved_base
from tunery.settings.base import Section
from tunery.settings.loading import as_plain, make_recipe
from tunery.storage.damage import in_parts
from tunery.storage.folder import Run, holding_checkpoints, is_run
from tunery.storage.weights import has_parts

_RUN_FOLDERS = ("checkpoints", "model", "base", "tokenizer", "examples")


def export(
    run: str | os.PathLike[str],
    to: str | os.PathLike[str],
    *,
    checkpoint: str | int = "best",
    format: str | None = None,
    dtype: str | None = None,
    push: str | None = None,
    model: str | os.PathLike[str] | None = None,
) -> Path:
    """Write a checkpoint to `to`, which appears only once it has been loaded again and found to agree.

    `format` is hf, adapter or gguf (the default if `to` ends so). `push` names a repository on the Hub.
    `model` says where the run's base is, if it has moved.

    tunery.export("runs/maths", "maths.gguf", dtype="q8_0")
    """
    run, target = Run(run), output_path(to, "--to")
    saved = run.recipe | ({"model": moved_base(run, model)} if model else {})
    with holding_checkpoints(run):
        return _export(run, saved, target, checkpoint, format, dtype, push)


def _export(
    run: Run,
    saved: dict[str, Any],
    target: Path,
    checkpoint: str | int,
    format: str | None,
    dtype: str | None,
    push: str | None,
) -> Path:
    format = format or ("gguf" if target.suffix.lower() == ".gguf" else "hf")
    if format not in FORMATS:
        raise SettingError(f"format: '{format}' is unknown. Choose one of: {', '.join(FORMATS)}.")
    kind = FORMATS[format]
    if dtype not in (None, *kind.dtypes):
        raise SettingError(f"dtype: the {format} format takes {', '.join(kind.dtypes)}, not '{dtype}'.")
    _refuse_if_a_runs(target)
    folder = run.checkpoint(checkpoint)
    step = int(folder.name.removeprefix("step-"))
    recipe = make_recipe(saved)
    # Nothing is scored here, and the rewards' files, packages or models may be gone.
    job = reopen_job(run, recipe.changed(rewards=[], tools=[], environment=None))
    source = _open(job, folder, exact=dtype == "fp32")
    if dtype is None:
        dtype = source.precision if format == "hf" else kind.dtypes[0]
    writer = kind(source, target, dtype)
    destination.refuse_if_taken(writer.targets, kind.folder)

    assert job.base
    base = job.base.frozen.name if job.base.frozen.revision else None  # only the hub has revisions
    if push and format == "adapter" and base is None:
        raise SettingError(
            "push: this adapter's base is a folder that others do not have. Use --format hf. To keep one "
            "adapter through several runs, start each with --model EARLIER/checkpoints/best."
        )
    repository = hub.resolve_repository(push) if push else None
    card = Card(
        name=repository or target.name,
        format=format,
        auto_class=loader_name(job.network.auto_class, job.config),
        labels=job.config.id2label,
        chats=bool(source.probe.chats),
        base=base,
        settings=without_secrets(_chosen_settings(recipe)),
        step=step,
        events=run.metrics,
        lineage=without_secrets(job.lineage),
        continues=Path(job.base.frozen.name).name if job.base.continued else None,
        images=job.album is not None,
    )

    notice(f"Exporting step {step} as {format} in {dtype}.")
    if recipe.quantize and not is_stored_in_4_bits(source.ref):
        warn("The adapter was trained on a 4-bit base, and is exported and checked on the unquantized one.")
    with destination.staging(writer.targets, kind.folder) as stages, source.memory(target):
        expected = source.behaviour()
        writer.write(stages, expected)
        verified = writer.verify(stages[0], expected)
        readme = card.render(verified, expected.stops).encode()
        if kind.folder:
            (stages[0] / "README.md").write_bytes(readme)
    notice(f"Loaded again and compared with the checkpoint, the export gave {verified}.")

    if repository:
        root, paths = (target, target.rglob("*")) if kind.folder else (target.parent, writer.targets)
        files = {path.relative_to(root).as_posix(): path for path in paths if path.is_file()}
        message = f"Upload step {step} as {format}"
        notice(f"Pushed to {hub.upload(repository, {'README.md': readme, **files}, target, message)}")
    return target


def _chosen_settings(recipe: Section) -> dict[str, Any]:
    fields = type(recipe).model_fields
    return as_plain(
        {key: value for key, value in recipe if key == "batch_size" or value != fields[key].default}
    )


def _refuse_if_a_runs(target: Path) -> None:
    for path in (target, *target.parents):
        if path.name in _RUN_FOLDERS and is_run(path.parent):
            raise StorageError(f"{path} is where a run keeps its own files. Give another --to.")


def _open(job: Job, folder: Path, exact: bool) -> Checkpoint:
    trust, empty = job.recipe.trust_remote_code, job.outline
    precision = "fp32"
    if (
        not (exact or has_parts(folder)) and 7 * empty.num_parameters() > host.free_memory()
    ):  # the model, and a 16-bit copy of it
        warn("There is too little memory for float32, so the model is merged and compared in bfloat16.")
        precision = "bf16"
    if asks_bare(job) and has_own_template(job.tokenizer):
        warn("The run learned bare prompts. Ask the export without the chat template, which it still holds.")
    job = replace(job, config=with_dropout(job.config, job.recipe.dropout))  # as model/ has it
    ref = locate(str(folder), None, trust, job.base)
    return Checkpoint(ref, job, probe_of(job, served=True), precision, paged=in_parts(folder))
