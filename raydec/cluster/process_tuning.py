"""Keeps a process's housekeeping, and Ray's, off the step's path."""

import ctypes
import gc
import os
from contextlib import suppress


def freeze_heap() -> None:
    """Returns what loading used, and keeps the collector from walking what stays."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)  # at the usual 700, one batch of messages sets off several collections
    with suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)


def set_preempting(preempting: bool) -> None:
    """Whether this thread, and what it starts, may take a core from another as soon as it wakes.

    Ray's processes wake 2,000 times a second, and a kernel stalls on all cores while one of its threads is displaced.
    """
    with suppress(AttributeError, OSError):  # only Linux has the choice
        os.sched_setscheduler(0, os.SCHED_OTHER if preempting else os.SCHED_BATCH, os.sched_param(0))
