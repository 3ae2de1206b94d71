"""The machine's own memory and cores: how much this process uses and may use, and how it is allocated."""

import ctypes
import math
import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = 1, -1, -3, -4


def used_memory() -> int:
    return psutil.Process().memory_info().rss


def free_memory(root: Path = Path("/")) -> int:
    """What can still be allocated, on the machine and inside every enclosing cgroup."""
    return min([psutil.virtual_memory().available, *_cgroup_room(root)])


def usable_cores(root: Path = Path("/")) -> int:
    """Those of the CPU affinity, as far as every enclosing cgroup's quota keeps them busy."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for folder, unified in _cgroups(root, "cpu"):
        files = ["cpu.max"] if unified else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with suppress(OSError, ValueError):  # not mounted here, or no limit ("max")
            quota, period = (int(word) for name in files for word in (folder / name).read_text().split())
            counts += [math.ceil(quota / period)] if quota > 0 else []
    return min(counts)


def _cgroup_room(root: Path) -> Iterator[int]:
    for folder, unified in _cgroups(root, "memory"):
        if unified:
            files = ("memory.max", "memory.current", "inactive_file")
        else:
            files = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
        try:
            limit, usage = (int((folder / name).read_text()) for name in files[:2])
            stat = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
        except (OSError, ValueError):  # not mounted here, or no limit ("max")
            continue
        yield limit - usage + int(stat.get(files[2], 0))  # the kernel reclaims idle file pages


def _cgroups(root: Path, controller: str) -> Iterator[tuple[Path, bool]]:
    """The folders of this process's cgroups and of those around them, and whether each is of version 2."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, own = root / "sys/fs/cgroup" / (controllers and controller), Path(group.lstrip("/"))
            yield from ((mount / part, not controllers) for part in (own, *own.parents))


def keep_freed_pages() -> None:
    """Make glibc reuse freed memory. Handing it back and faulting it in again costs about 0.7 s per GB."""
    if libc := _glibc():
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        libc.mallopt(_M_MXFAST, 0)  # or the crumbs of aligned allocations keep free blocks from merging


def return_large_blocks() -> None:
    """Make glibc hand those back after all. FSDP's come and go among small ones, which pin their holes."""
    if libc := _glibc():
        libc.mallopt(_M_MMAP_MAX, 2**16)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**18)


def release_freed_pages() -> None:
    if libc := _glibc():
        libc.malloc_trim(0)


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL("libc.so.6") if platform.libc_ver()[0] == "glibc" else None
