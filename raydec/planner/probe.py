"""Measures this machine's memory bandwidth and compute for `--gpu cpu`, with the server's own matmul kernel."""

import statistics
import time

import torch

from raydec.core.errors import SetupError
from raydec.engine.startup.machine import available_memory, usable_cores
from raydec.planner.assumptions import Assumptions
from raydec_kernels import Kernels, PackedWeight, WeightMatrix, load_kernels

_WEIGHT_SET_BYTES = 1 << 29  # in each set of matrices: far more than a CPU's caches hold
_REQUIRED_MEMORY_BYTES = 3 * _WEIGHT_SET_BYTES
_LARGE_SHAPE = (16384, 1024)
_SMALL_SHAPE = (512, 1024)
_COMPUTE_BOUND_ROWS = 64  # enough input rows for compute to dominate the reading of weights
_REPEATS = 9

# These are not measured. The two times are the starting values of the server's own cost model on a CPU.
_RESERVE_GB = 0.6
_STEP_US = 1000.0
_ROW_US = 50.0


def _random_weights(kernels: Kernels, shape: tuple[int, int]) -> list[PackedWeight]:
    matrix = WeightMatrix(torch.randn(shape).bfloat16())
    matrix_bytes = 2 * shape[0] * shape[1]
    return [kernels.pack([matrix]) for _ in range(_WEIGHT_SET_BYTES // matrix_bytes)]


def _matmul_seconds(kernels: Kernels, weights: list[PackedWeight], rows: int) -> float:
    x = torch.ones(rows, weights[0].in_features)
    start = time.perf_counter()
    for weight in weights:
        kernels.matmul(x, weight)
    return time.perf_counter() - start


def measure_cpu(threads: int | None = None) -> Assumptions:
    """Times matmuls on random weights, and returns the results as a device's assumptions.

    Large matrices give the bandwidth with one row, and the compute with many. The same bytes in small matrices
    take longer, and the difference gives the overhead per kernel call.
    """
    memory_bytes = available_memory()
    if memory_bytes < _REQUIRED_MEMORY_BYTES:
        raise SetupError(
            f"measuring this machine takes {_REQUIRED_MEMORY_BYTES / 1e9:.1f} GB of memory, and less is available"
        )
    torch.set_num_threads(1)  # torch's idle threads would spin on the kernels' cores
    try:
        kernels = load_kernels("cpu", threads or usable_cores())
    except ValueError as error:
        raise SetupError(str(error)) from error

    large = _random_weights(kernels, _LARGE_SHAPE)
    small = _random_weights(kernels, _SMALL_SHAPE)
    cases = ((large, 1), (small, 1), (large, _COMPUTE_BOUND_ROWS))
    # The cases are interleaved, so that a drift in the machine's speed affects them all equally.
    repeats = [[_matmul_seconds(kernels, weights, rows) for weights, rows in cases] for _ in range(_REPEATS)]
    large_seconds, small_seconds, compute_seconds = map(statistics.median, zip(*repeats, strict=True))
    flops = _COMPUTE_BOUND_ROWS * _WEIGHT_SET_BYTES  # per row, a 2-byte weight takes 2 operations
    return Assumptions(
        name="cpu",
        on_gpu=False,
        memory_gb=round(memory_bytes / 1e9, 1),
        reserve_gb=_RESERVE_GB,
        bandwidth_gb=round(_WEIGHT_SET_BYTES / large_seconds / 1e9, 1),
        bandwidth_efficiency=1.0,
        tflops=round(flops / compute_seconds / 1e12, 4),
        compute_efficiency=1.0,
        host_gpus=1,
        kernel_us=round(1e6 * max(small_seconds - large_seconds, 0.0) / (len(small) - len(large)), 1),
        step_us=_STEP_US,
        row_us=_ROW_US,
    )
