"""From what the user typed to the files that it means."""

import difflib
import glob
import os
import re
from pathlib import Path

from tunery.core.console import notice, warn
from tunery.core.errors import DataError

HUB_PREFIX = "hf://datasets/"
JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
TABLE_SUFFIXES = {".csv", ".tsv", ".tab"}
PROSE_SUFFIXES = {".md", ".log"}
SUFFIXES = JSON_SUFFIXES | TABLE_SUFFIXES | PROSE_SUFFIXES | {".txt", ".xlsx", ".xlsm", ".parquet"}

_HUB_ID = re.compile(r"\w[\w-]*|\w[\w.-]*/\w[\w.-]*", re.ASCII)
_ABOUT = re.compile(
    r"(readme|licen[cs]e|changelog)([._-]\w\w)?(\.(md|txt))?|dataset_infos?\.json", re.IGNORECASE
)
_SPLIT_WORD = re.compile(
    r"(?<![a-z])(?:(?P<train>train(ing)?)|(?P<test>test(ing)?)"
    r"|(?P<validation>val(id(ation)?)?|dev|eval(uation)?|hold_?out))(?:set|data)?(?![a-z])"
)


def suffix(path: Path) -> str:
    """The suffix that tells the format: ".jsonl" for train.JSONL.gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_hub_id(where: str) -> bool:
    """Whether `where` is better taken for a hub id than for a path, even a misspelt one."""
    if where.startswith(HUB_PREFIX):
        return True
    if not _HUB_ID.fullmatch(where) or suffix(Path(where)) in SUFFIXES:
        return False
    first = Path(Path(where).parts[0])
    return not (first.exists() if "/" not in where else first.is_dir()) and _nearest(Path(where)) is None


def find_files(where: str, split: str | None, evaluation: bool) -> tuple[str, list[Path]]:
    """A name for the source, and its files in sorted order."""
    path = Path(where).expanduser()
    if path.is_file():
        return _stem(path), [path]
    if where and path.is_dir():
        root, found = path, _walk(path)
    elif where and path.exists():
        raise DataError(f"{where} is a pipe or device, and data is read more than once. Save it to a file.")
    elif re.search(r"[*?\[]", where) and "://" not in where:
        matches = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207  (Path.glob can't be absolute)
        found = [file for match in matches for file in (_walk(match) if match.is_dir() else [match])]
        if not found:
            raise DataError(f"No file matches {where}. Paths are relative to {Path.cwd()}.")
        root = Path(os.path.commonpath([file.parent for file in found]))
    else:
        raise _missing(where, path)
    found = sorted(set(found))
    # A glob that spells out a suffix asks for those files, whatever the suffix is.
    named = suffix(path) if root != path else None
    files = [file for file in found if _is_data(file, named)] or [
        file for file in found if _ABOUT.fullmatch(file.name) and suffix(file) in SUFFIXES
    ]
    if not files:
        raise DataError(
            f"{where} has no data files. Their names end in {', '.join(sorted(SUFFIXES))} or .gz."
        )
    if skipped := sorted(set(found) - set(files)):
        notice(f"{where}: skipping what is not data: {_listed(skipped, root)}.")
    if split:
        files = _of_split(where, root, files, split)
    else:
        files = _for_use(where, root, files, evaluation, is_folder=root == path)
    return (_stem(files[0]) if root != path and len(files) == 1 else root.resolve().name), files


def _walk(folder: Path) -> list[Path]:
    """The files under `folder`. A hidden folder stands for all that is in it."""
    found = []
    for entry in folder.iterdir():
        loops = entry.is_symlink() and folder.resolve().is_relative_to(entry.resolve())
        found += _walk(entry) if entry.is_dir() and not _is_hidden(entry) and not loops else [entry]
    return found


def _is_hidden(path: Path) -> bool:
    return path.name.startswith((".", "~$", "__MACOSX", "__pycache__"))  # "~$" is Excel's lock file


def _is_data(file: Path, named: str | None) -> bool:
    known = suffix(file) in SUFFIXES or (bool(named) and suffix(file) == named)
    return known and not _is_hidden(file) and not _ABOUT.fullmatch(file.name) and not file.is_dir()


def _split_named(name: object) -> str | None:
    """The split that a name's first such word stands for: "validation" for devset/a.csv."""
    word = _SPLIT_WORD.search(str(name).lower())
    return word.lastgroup if word else None


def _of_split(where: str, root: Path, files: list[Path], split: str) -> list[Path]:
    word = re.compile(rf"(?<![a-z]){re.escape(split.lower())}(?![a-z])")
    chosen = [file for file in files if word.search(str(file.relative_to(root)).lower())]
    if not chosen and _SPLIT_WORD.fullmatch(split.lower()):
        chosen = [file for file in files if _split_named(file.relative_to(root)) == _split_named(split)]
    if not chosen:
        raise DataError(
            f"{where} has no file named for the split '{split}': {_listed(files, root)}. "
            "Give a word from one of these names, or the file itself."
        )
    return chosen


def _for_use(where: str, root: Path, files: list[Path], evaluation: bool, is_folder: bool) -> list[Path]:
    """A folder's training and test files are kept apart, as a hub dataset's splits are."""
    splits = {file: _split_named(file.relative_to(root)) for file in files}
    found = set(splits.values())
    held_out = [split for split in ("validation", "test") if split in found]
    if is_folder and held_out and "train" in found:
        wanted: list[str | None] = [held_out[0]] if evaluation else ["train", None]
        chosen = [file for file in files if splits[file] in wanted]
        notice(
            f"{where}: {'evaluating' if evaluation else 'training'} on {_listed(chosen, root)}, and not on "
            f"{_listed(sorted(set(files) - set(chosen)), root)}. "
            + (
                "The source's split chooses others."
                if evaluation
                else f"--eval.data {where} means its {held_out[0]} files."
            )
        )
        return chosen
    misused = [file for file in files if splits[file] in (["train"] if evaluation else held_out)]
    if misused and (len(found) > 1 or (evaluation and is_folder)):
        use = "for training is evaluated on" if evaluation else "for evaluation is trained on"
        warn(
            f"{where}: what is named {use}: {_listed(misused, root)}. "
            "To read one part, name its file or give the source a split."
        )
    return files


def _missing(where: str, path: Path) -> DataError:
    if "://" in where:
        return DataError(f"{where} is a URL. Download the file, or give a hub id such as openai/gsm8k.")
    nearest = _nearest(path)
    hint = f"Did you mean {nearest}?" if nearest else f"Paths are relative to {Path.cwd()}."
    if _HUB_ID.fullmatch(where) and suffix(path) not in SUFFIXES:
        hint += f" For the hub dataset of this name, write {HUB_PREFIX}{where}."
    return DataError(f"{where}: no such file or folder. {hint}")


def _nearest(path: Path) -> Path | None:
    """The existing path that `path` comes closest to spelling."""
    found = Path()
    for part in path.parts:
        if not (found / part).exists():
            try:
                names = {entry.name.lower(): entry.name for entry in found.iterdir()}
            except OSError:
                return None
            close = difflib.get_close_matches(part.lower(), names, n=1, cutoff=0.75)
            close = close or sorted(name for name in names if _stem(Path(name)) == _stem(Path(part.lower())))
            if not close:
                return None
            part = names[close[0]]
        found /= part
    return found if path.parts else None


def _stem(path: Path) -> str:
    return Path(re.sub(r"(?i)\.gz$", "", path.name)).stem


def _listed(files: list[Path], root: Path) -> str:
    more = f" and {len(files) - 5} more" if len(files) > 5 else ""
    return ", ".join(str(file.relative_to(root)) for file in files[:5]) + more
