"""Times work on a device."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from raydec.worker.cuda_graphs import cuda_graphs


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


def captured(work: Callable[[], Any]) -> Callable[[], Any]:
    return cuda_graphs()(work)


def seconds_of(work: Callable[[], Any], device: torch.device, from_graph: bool = True) -> float:
    """A median. On a GPU the work is queued many times over, from a graph, so that launches aren't what is timed."""
    work()
    repeats, seconds = 20 if device.type == "cuda" else 1, []
    work = captured(work) if device.type == "cuda" and from_graph else work
    for _ in range(5):
        synchronize(device)
        began = time.perf_counter()
        for _ in range(repeats):
            work()
        synchronize(device)
        seconds.append((time.perf_counter() - began) / repeats)
    return statistics.median(seconds)
