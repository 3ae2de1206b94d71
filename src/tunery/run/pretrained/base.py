"""Finding a model by its name or its run, and the base model of an existing run."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tunery.core.console import warn
from tunery.core.errors import ModelError, SettingError
from tunery.models.loading.locating import ModelRef, base_digest, locate
from tunery.settings.loading import make_recipe
from tunery.settings.recipe import Training
from tunery.storage.damage import damage
from tunery.storage.folder import Run, is_run, record_of
from tunery.storage.models import is_adapter

UNKNOWN = "unknown"


def find_base(run: Run, recipe: Training) -> ModelRef:
    """A run that does not say otherwise loaded a generator with the causal class, and names weights so."""
    base = _located(run, recipe)
    unsaid = recipe.method not in ("classify", "reward")
    return _text_only(base) if record_of(run).get("text_only", unsaid) else base


def _text_only(ref: ModelRef) -> ModelRef:
    return replace(ref, text_only=True, base=ref.base and _text_only(ref.base))


def _located(run: Run, recipe: Training) -> ModelRef:
    """A full checkpoint needs no base, so one that is out of reach fails only if it is loaded."""
    kept, digest = run.path / "base", _digest(run)
    if is_adapter(kept):
        return _continued(kept, digest, recipe)
    name = str(kept) if kept.is_dir() else recipe.model
    base = ModelRef(name, recipe.revision, recipe.trust_remote_code, digest=digest)
    if not (digest or recipe.revision or recipe.from_scratch or kept.is_dir()) and Path(name).is_dir():
        # A run from before bases were pinned: no digest can match a base that is known to be another.
        digest = UNKNOWN if _replaced_since(run, Path(name)) else base.pinned().digest
        base = replace(base, digest=digest)
    if recipe.lora or not run.checkpoints:
        base.check()
    try:
        return replace(locate(name, recipe.revision, recipe.trust_remote_code), digest=digest)
    except ModelError:
        if recipe.lora or not run.checkpoints:
            raise
        return base


def _continued(kept: Path, digest: str | None, recipe: Training) -> ModelRef:
    """The recipe's model is the adapter that the run went on with, until `moved_base` replaces it."""
    trust, pin, moved = recipe.trust_remote_code, base_digest(kept), None
    if pin and ModelRef(recipe.model).pinned().digest == pin:
        moved = replace(locate(recipe.model, None, trust), digest=pin)
    start = replace(locate(str(kept), None, trust, moved), digest=digest, continued=True)
    start.check()
    return start


def moved_base(run: Run, model: object) -> str:
    """The folder that `model` names, once it is known to hold the run's base."""
    saved = run.recipe
    if (name := str(model)) == saved["model"]:
        return name
    folder = Path(name).expanduser().resolve()
    folder = folder / "model" if is_run(folder) else folder
    digest = base_digest(run.path / "base") if is_adapter(run.path / "base") else _digest(run)
    # A run from before bases were pinned has only the user's word.
    unpinned = not (digest or saved["revision"] or (run.path / "base").exists())
    unpinned &= not Path(saved["model"]).exists() or _replaced_since(run, Path(saved["model"]))
    if not folder.is_dir() or not (unpinned or ModelRef(str(folder)).pinned().digest == digest):
        raise SettingError(
            f"model cannot change: it is fixed by the run, and {name} is not the one that it started from "
            f"({saved['model']}). --model can only say where that folder has moved. "
            f"To train further, start a new run with --model {run.path}."
        )
    if unpinned:
        warn(f"{run.path} has no digest of its base, so {folder} is taken for it unchecked.")
    return str(folder)


def _replaced_since(run: Run, base: Path) -> bool:
    """Whether `base` is the model of a run that began before `run` and has published again since."""
    if base.name != "model" or not is_run(base.parent):
        return False
    files = (base.parent / "data.json", run.path / "data.json", base / "config.json")
    with suppress(OSError):
        first, second, published = (file.stat().st_mtime for file in files)
        return first < second < published
    return False


def _digest(run: Run) -> str | None:
    return record_of(run).get("base_digest")


def find_model(name: str, revision: str | None = None, trust_remote_code: bool = False) -> ModelRef:
    """`locate`, which also takes a run folder, and a checkpoint whose run knows where its base is."""
    path = Path(name).expanduser()
    if is_run(path):
        return locate(str(Run(path).model), None, trust_remote_code)
    base, home = None, path.absolute().parent.parent
    in_run = path.absolute().parent.name == "checkpoints" and is_run(home)
    if in_run and path.name in ("best", "last"):
        name = str(path := Run(home).checkpoint(path.name))
    if in_run and path.is_dir() and (problem := damage(path.absolute())):
        raise ModelError(f"model: {problem}. Restore it from a copy, or give another checkpoint.")
    if in_run and is_adapter(path):
        recipe = make_recipe(Run(home).recipe).changed(trust_remote_code=trust_remote_code)
        base = find_base(Run(home), recipe)
    return locate(name, revision, trust_remote_code, base)
