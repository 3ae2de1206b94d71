"""A process that `launch` or `apart` starts. It lives no longer than its parent, whatever ends that."""

import gc
import os
import pickle
import shutil
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

from tunery.core.errors import TuneryError, in_brief


def main(folder: Path, place: list[str]) -> None:
    def follow() -> None:
        os.read(0, 1)  # nothing is written: the pipe closes when the parent has gone
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)

    lifeline = threading.Thread(target=follow, daemon=True)
    lifeline.start()  # before the imports, which take seconds
    if place:
        _work_in_a_team(folder, place[0], int(place[1]), int(place[2]), lifeline)
    else:
        _work_alone(folder)


def _work_alone(folder: Path) -> None:
    try:
        pickle.loads((folder / "work").read_bytes())()
    except Exception as error:
        known = isinstance(error, TuneryError)
        (folder / "error").write_text(str(error) if known else in_brief(error), "utf-8", "backslashreplace")
        if known:
            sys.exit(f"Error: {error}")
        raise


def _work_in_a_team(folder: Path, kind: str, rank: int, size: int, lifeline: threading.Thread) -> None:
    from tunery.devices.accelerators import DEVICE_TYPES
    from tunery.devices.distributed.joining import join_locally
    from tunery.devices.distributed.rendezvous import Place
    from tunery.devices.team import Team, portable

    team, stack = Team(), ExitStack()  # never closed, as leaving the group can wait for the others
    try:
        work = pickle.loads((folder / "work").read_bytes())
        gc.freeze()  # the libraries are imported now, and need not be searched for garbage again
        (folder / f"ready-{rank}").touch()
        team = stack.enter_context(
            join_locally(Place(rank, size, rank), DEVICE_TYPES[kind], folder / "meeting")
        )
        work(team)
        sys.stdout.flush()
        team.gather(None)
    except BaseException as error:
        if error is not team.agreed:
            if folder.exists():
                with (folder / "errors").open("ab") as file:
                    file.write(pickle.dumps(portable(error, rank)))
            os._exit(1)
    lifeline.join()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
