"""The machine's own memory: how much this process uses, how much it may use, and how it is allocated."""

import ctypes
import platform
from collections.abc import Iterator
from pathlib import Path

import psutil

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = 1, -1, -3, -4


def used_memory() -> int:
    return psutil.Process().memory_info().rss


def free_memory(root: Path = Path("/")) -> int:
    """What can still be allocated, on the machine and inside every enclosing cgroup."""
    return min([psutil.virtual_memory().available, *_cgroup_room(root)])


def _cgroup_room(root: Path) -> Iterator[int]:
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, files = "sys/fs/cgroup", ("memory.max", "memory.current", "inactive_file")
        elif "memory" in controllers.split(","):
            mount = "sys/fs/cgroup/memory"
            files = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (root / mount / part for part in (own, *own.parents)):
            try:
                limit, usage = (int((folder / name).read_text()) for name in files[:2])
                stat = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # not mounted here, or no limit ("max")
                continue
            yield limit - usage + int(stat.get(files[2], 0))  # the kernel reclaims idle file pages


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
