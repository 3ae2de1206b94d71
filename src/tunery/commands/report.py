"""`tunery report`."""

from collections.abc import Sequence
from pathlib import Path

from tunery.core.errors import SettingError
from tunery.report.page import is_report, write_report
from tunery.storage.folder import Run


def report(runs: Sequence[str], to: Path | None) -> Path:
    folders = [Run(run).path for run in runs]
    if to is None and (to := folders[0] / "report.html").exists() and not is_report(to):
        raise SettingError(f"{to} is not a report of tunery's, and would be replaced. Name a file with --to.")
    return write_report(folders, to)
