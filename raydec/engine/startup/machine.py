"""The cores and memory that this process may use within a container's cgroup limits, and its children's environment."""

import math
import os
import sys
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def _read_fields(path: Path) -> list[str]:
    """Splits a file at whitespace. A file that can't be read, as on another operating system, has no fields."""
    try:
        return path.read_text().split()
    except OSError:
        return []


def _read_labelled_int(path: Path, label: str) -> int | None:
    fields = _read_fields(path)
    return int(fields[fields.index(label) + 1]) if label in fields else None


def usable_cores() -> int:
    """Counts physical cores, since a core's second hardware thread adds no memory bandwidth and no vector units."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores = set()
    for cpu in cpus:
        siblings = _read_fields(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))
        cores.add(siblings[0] if siblings else str(cpu))
    limit = _read_fields(_CGROUP / "cpu.max")  # a quota and its period; the quota is "max" if there is none
    if limit and limit[0].isdigit():
        return min(len(cores), math.ceil(int(limit[0]) / int(limit[1])))
    return len(cores)


def available_memory() -> int:
    """The bytes of memory that can still be allocated. Where that is unknown, it is all physical memory."""
    kilobytes = _read_labelled_int(Path("/proc/meminfo"), "MemAvailable:")
    available = kilobytes * 1024 if kilobytes else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = _read_fields(_CGROUP / "memory.max")
    if limit and limit[0].isdigit():
        in_use = _read_labelled_int(_CGROUP / "memory.stat", "anon") or 0  # cached files can be reclaimed
        return min(available, int(limit[0]) - in_use)
    return available


def child_environment() -> dict[str, str]:
    """Returns the environment in which another Python finds the same modules as this one."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
