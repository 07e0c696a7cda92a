"""Keeps Python's garbage collector and Ray's background processes from delaying engine steps."""

import asyncio
import ctypes
import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

# Net allocations between collections. At Python's default of 700, one batch of messages triggers several.
_GC_THRESHOLD_ALLOCATIONS = 20_000
_MEMORY_POLL_SECONDS = 5.0
_TRIM_ABOVE_GROWTH_BYTES = 48 << 20
# OpenMP reads these when torch is imported. Its threads then spin for long enough to catch a trainer's next operation,
# and sleep while the trainer is paused.
BRIEF_OPENMP_SPIN = {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "20000"}


def freeze_heap() -> None:
    """Call this after start-up. It frees the memory that loading used, and exempts what remains from collection."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(_GC_THRESHOLD_ALLOCATIONS)
    return_free_memory()


def return_free_memory() -> None:
    """Gives the operating system the memory that has been freed, which malloc would otherwise keep."""
    with suppress(AttributeError):  # only glibc has malloc_trim
        ctypes.CDLL(None).malloc_trim(0)


async def return_free_memory_forever() -> None:
    """A burst of large bodies leaves free memory in pieces, which malloc doesn't give back by itself."""
    process = psutil.Process()
    initial_bytes = process.memory_info().rss
    while True:
        await asyncio.sleep(_MEMORY_POLL_SECONDS)
        if process.memory_info().rss > initial_bytes + _TRIM_ABOVE_GROWTH_BYTES:
            await asyncio.to_thread(return_free_memory)


@contextmanager
def importing_quickly() -> Iterator[None]:
    """Pauses the garbage collector for a block of imports, whose objects it would scan again and again to no purpose.

    They are then frozen, which also keeps a forked child's collections from copying the pages that they are on.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def run_only_when_idle() -> None:
    """Makes the calling thread, and those that it starts, give up their cores at once to any other."""
    try:
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    except (AttributeError, OSError):  # only Linux has this scheduling policy
        os.nice(19)


def set_wakeup_preemption(enabled: bool) -> None:
    """Sets whether the calling thread may displace a running thread from its core as soon as it wakes.

    Threads and processes started afterwards inherit the setting. Ray's processes wake about 2,000 times per second,
    and a CPU kernel stalls on every core while any one of its threads is displaced. So Ray runs with this off, and
    the threads that run the model turn it back on.
    """
    with suppress(AttributeError, OSError):  # only Linux has these scheduling policies
        os.sched_setscheduler(0, os.SCHED_OTHER if enabled else os.SCHED_BATCH, os.sched_param(0))
