"""The cores and the memory that this process may use, inside a container too."""

import math
import os
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _after(words: list[str], label: str) -> int | None:
    return int(words[words.index(label) + 1]) if label in words else None


def usable_cores() -> int:
    """Physical cores: a second thread on one adds no bandwidth and no multipliers."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    siblings = (
        _words(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")) or [str(cpu)] for cpu in cpus
    )
    cores = len({sibling[0] for sibling in siblings})
    quota = _words(_CGROUP / "cpu.max")
    return min(cores, math.ceil(int(quota[0]) / int(quota[1]))) if quota and quota[0].isdigit() else cores


def available_memory() -> int:
    kilobytes = _after(_words(Path("/proc/meminfo")), "MemAvailable:")
    available = kilobytes * 1024 if kilobytes else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = _words(_CGROUP / "memory.max")
    if limit and limit[0].isdigit():
        return min(available, int(limit[0]) - (_after(_words(_CGROUP / "memory.stat"), "anon") or 0))
    return available
