"""A process that `apart` starts. It lives no longer than the one that started it."""

import os
import pickle
import shutil
import sys
import threading
from pathlib import Path

from tunery.core.errors import TuneryError, in_brief


def serve(folder: Path) -> None:
    def follow() -> None:
        os.read(0, 1)  # nothing is written: the pipe closes when that process has gone
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)

    threading.Thread(target=follow, daemon=True).start()
    try:
        pickle.loads((folder / "work").read_bytes())()
    except Exception as error:
        known = isinstance(error, TuneryError)
        (folder / "error").write_text(str(error) if known else in_brief(error), "utf-8", "backslashreplace")
        if known:
            sys.exit(f"Error: {error}")
        raise


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
