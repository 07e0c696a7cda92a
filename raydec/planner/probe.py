"""Measures this machine's CPU with the matmul that serves, on weights of no model."""

import statistics
import time
from collections import defaultdict

import torch

from raydec.core.errors import SetupError
from raydec.engine.startup.machine import available_memory, usable_cores
from raydec.planner.assumptions import Assumptions
from raydec_kernels import PackedWeight, WeightMatrix, load_kernels

_TOTAL_BYTES = 1 << 29  # of each size of matrix: far more than a cache holds
_LARGE, _SMALL = (16384, 1024), (512, 1024)
_MANY_ROWS, _ROUNDS = 64, 9


def measure_cpu(threads: int | None = None) -> Assumptions:
    """Large matrices give the bandwidth, and with many rows the arithmetic. Small ones add the cost of a call."""
    if (memory := available_memory()) < 3 * _TOTAL_BYTES:
        raise SetupError(f"measuring this machine takes {3 * _TOTAL_BYTES / 1e9:.1f} GB of memory, and it has less")
    torch.set_num_threads(1)  # its idle threads would spin on the kernels' cores
    try:
        kernels = load_kernels("cpu", threads or usable_cores())
    except ValueError as error:
        raise SetupError(str(error)) from error

    def matrices(shape: tuple[int, int]) -> list[PackedWeight]:
        piece = WeightMatrix(torch.randn(shape).bfloat16())
        return [kernels.pack([piece]) for _ in range(_TOTAL_BYTES // (2 * shape[0] * shape[1]))]

    large, small, times = matrices(_LARGE), matrices(_SMALL), defaultdict(list)
    for _ in range(_ROUNDS):  # in turns, so that drift falls on all alike
        for name, weights, rows in (("read", large, 1), ("calls", small, 1), ("compute", large, _MANY_ROWS)):
            x, began = torch.ones(rows, weights[0].inputs), time.perf_counter()
            for weight in weights:
                kernels.matmul(x, weight)
            times[name].append(time.perf_counter() - began)
    read, calls, compute = map(statistics.median, times.values())
    return Assumptions(
        name="cpu",
        on_gpu=False,
        memory_gb=round(memory / 1e9, 1),
        reserve_gb=0.6,
        bandwidth_gb=round(_TOTAL_BYTES / read / 1e9, 1),
        bandwidth_efficiency=1.0,
        tflops=round(_MANY_ROWS * _TOTAL_BYTES / compute / 1e12, 4),
        compute_efficiency=1.0,
        host_gpus=1,
        kernel_us=round(1e6 * max(calls - read, 0.0) / (len(small) - len(large)), 1),
        step_us=1000.0,  # these two are the gate's priors for a CPU
        row_us=50.0,
    )
