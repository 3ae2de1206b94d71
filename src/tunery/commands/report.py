"""`tunery report`."""

from collections.abc import Sequence
from pathlib import Path

from tunery.core.errors import SettingError
from tunery.core.paths import output_path
from tunery.report.page import is_report, write_report
from tunery.storage.folder import Run


def report(runs: Sequence[str], to: Path | None) -> Path:
    folders = [Run(run).path for run in runs]
    own = folders[0] / "report.html"
    if to is None and own.exists() and not is_report(own):
        raise SettingError(f"{own} is not tunery's, and would be replaced. Name a file with --to.")
    return write_report(folders, output_path(to, "--to") if to else own)
