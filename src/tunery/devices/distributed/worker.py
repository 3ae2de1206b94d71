"""A process that `launch` starts. It lives no longer than the first process, whatever ends that."""

import gc
import os
import pickle
import shutil
import sys
import threading
from contextlib import ExitStack
from pathlib import Path


def serve(folder: Path, kind: str, rank: int, size: int) -> None:
    def follow() -> None:
        os.read(0, 1)  # nothing is written: the pipe closes when the first process has gone
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)

    lifeline = threading.Thread(target=follow, daemon=True)
    lifeline.start()  # before the imports, which take seconds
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
    serve(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
