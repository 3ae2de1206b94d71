"""What torchrun or Slurm has told this process about its place among several."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from tunery.core.errors import SettingError


@dataclass(frozen=True)
class Place:
    rank: int
    size: int
    local_rank: int
    address: tuple[str, int] = ("", 0)
    """Where the processes meet."""
    variable: str = "WORLD_SIZE"
    """The environment variable that gave `size`."""


def given_place(environment: Mapping[str, str] = os.environ) -> Place | None:
    """None unless torchrun or srun started this process as one of several."""
    get = environment.get
    if "RANK" in environment and int(get("WORLD_SIZE", "1")) > 1:
        if not (get("MASTER_ADDR") and get("MASTER_PORT")):
            raise SettingError(
                "RANK and WORLD_SIZE are set, but not MASTER_ADDR and MASTER_PORT. "
                "Set those too, or unset WORLD_SIZE to train alone."
            )
        rank = int(environment["RANK"])
        address = environment["MASTER_ADDR"], int(environment["MASTER_PORT"])
        return Place(rank, int(environment["WORLD_SIZE"]), int(get("LOCAL_RANK", rank)), address)
    # A batch script has SLURM_NTASKS too, but is one process. Only srun sets the step's variables.
    size = int(get("SLURM_STEP_NUM_TASKS") or 1)
    if size == 1 or "SLURM_PROCID" not in environment or in_slurm_shell(environment):
        return None
    host = get("MASTER_ADDR") or _first_host(environment["SLURM_STEP_NODELIST"])
    port = (
        get("MASTER_PORT") or 20000 + (16 * int(get("SLURM_JOB_ID", 0)) + int(get("SLURM_STEP_ID", 0))) % 9973
    )
    rank, local_rank = int(environment["SLURM_PROCID"]), int(get("SLURM_LOCALID", 0))
    return Place(rank, size, local_rank, (host, int(port)), "SLURM_STEP_NUM_TASKS")


def in_slurm_shell(environment: Mapping[str, str] = os.environ) -> bool:
    """Whether this command was typed into `srun -n4 --pty bash`, where the other tasks never run it.

    Only an interactive shell gives each command a process group of its own.
    """
    if "SLURM_PTY_PORT" in environment and int(environment.get("SLURM_STEP_NUM_TASKS") or 1) > 1:
        with suppress(OSError):  # the tasks of an srun that is typed there have no terminal
            os.close(os.open(os.ctermid(), os.O_RDONLY))
            return os.getpgrp() != os.getsid(0)
    return False


def _first_host(nodes: str) -> str:
    """Of a list such as `gpu[03-05,09],login1`."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).partition(",")[0]


def device_index(place: Place, visible: int, environment: Mapping[str, str] = os.environ) -> int:
    """srun may show each task only its own device. torchrun never does, and two must not share one."""
    by_srun = "SLURM_STEP_NUM_TASKS" in environment and "TORCHELASTIC_RUN_ID" not in environment
    return 0 if by_srun and visible == 1 else place.local_rank
