"""Times work on a device."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch


def settle(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


def seconds_of(work: Callable[[], Any], device: torch.device, captured: bool = True) -> float:
    """A median. On a GPU the work is queued many times over, from a graph, so that launches aren't what is timed."""
    work()
    repeats, seconds = 20 if device.type == "cuda" else 1, []
    if device.type == "cuda" and captured:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            work()
        work = graph.replay
    for _ in range(5):
        settle(device)
        began = time.perf_counter()
        for _ in range(repeats):
            work()
        settle(device)
        seconds.append((time.perf_counter() - began) / repeats)
    return statistics.median(seconds)
