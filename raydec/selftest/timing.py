"""Times work on a CPU or a GPU."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from raydec.worker.cuda_graphs import new_capture_function

_NUM_SAMPLES = 5
_GPU_CALLS_PER_SAMPLE = 20  # queued back to back, so that the synchronisation around them hardly counts


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


def capture_graph(work: Callable[[], Any]) -> Callable[[], Any]:
    """Captures `work` in a CUDA graph, and returns a function that replays it."""
    return new_capture_function()(work)


def median_seconds(work: Callable[[], Any], device: torch.device, use_graph: bool = True) -> float:
    """Returns the median time of one call of `work`, after a warm-up call.

    On a GPU, `use_graph` replays the work from a CUDA graph, which leaves the host's launch overhead out of the time.
    """
    work()
    on_gpu = device.type == "cuda"
    calls_per_sample = _GPU_CALLS_PER_SAMPLE if on_gpu else 1
    if on_gpu and use_graph:
        work = capture_graph(work)
    samples = []
    for _ in range(_NUM_SAMPLES):
        synchronize(device)
        started = time.perf_counter()
        for _ in range(calls_per_sample):
            work()
        synchronize(device)
        samples.append((time.perf_counter() - started) / calls_per_sample)
    return statistics.median(samples)
