"""Checks each kernel against its reference implementation, and times the matmuls against the memory bandwidth."""

from collections.abc import Iterator
from functools import partial

import torch

from raydec.engine.startup.machine import usable_cores
from raydec.selftest.findings import Check, Figures
from raydec.selftest.timing import median_seconds
from raydec_kernels import Kernels, WeightMatrix, load_kernels
from raydec_kernels.check_cases import CASES, UNQUANTIZED, random_matrix
from raydec_kernels.checks import check

_MIN_BANDWIDTH_FRACTION = 0.75  # the goal for a one-row matmul on a GPU
# The timed tensors are too large for any hardware cache. A stack is (matrices, out_features, in_features).
_GPU_STACK_SHAPE = (64, 2048, 7168)
_CPU_STACK_SHAPE = (32, 1024, 4096)
_GPU_BANDWIDTH_FLOATS = 1 << 30
_CPU_BANDWIDTH_FLOATS = 1 << 27


def open_kernels(backend: str, activation_dtype: str = "auto") -> Kernels:
    return load_kernels(backend, usable_cores(), activation_dtype)


def _describe_device(kernels: Kernels) -> Figures:
    figures = {"kernels": kernels.name, "torch": str(torch.__version__)}
    if kernels.device.type == "cuda":
        figures["gpu"] = torch.cuda.get_device_name()
    return figures


def _check_case(kernels: Kernels, case: str) -> Figures:
    return {"error of the result": check(kernels, case)}


def accuracy_checks(backend: str, process_index: int, num_processes: int) -> Iterator[Check]:
    """Yields this process's part of the kernel cases. The first process also reports the device."""
    kernels = open_kernels(backend)
    if process_index == 0:
        yield "device", partial(_describe_device, kernels)
        if kernels.name.startswith("cpu"):
            for activation_dtype, case in (("bf16", UNQUANTIZED), ("float32", "int4")):
                other_kernels = open_kernels(backend, activation_dtype)
                yield f"kernel: {case}, with {activation_dtype} activations", partial(_check_case, other_kernels, case)
    for case in list(CASES)[process_index::num_processes]:
        yield f"kernel: {case}", partial(_check_case, kernels, case)


def _time_matmul(kernels: Kernels, weight_format: str, bytes_per_second: float) -> Figures:
    """Times a batched matmul, which reads its weights as a layer of experts does. On a GPU, it times torch's too."""
    device = kernels.device
    on_gpu = device.type == "cuda"
    num_matrices, out_features, in_features = _GPU_STACK_SHAPE if on_gpu else _CPU_STACK_SHAPE
    matrix = WeightMatrix(random_matrix(weight_format, out_features, in_features))
    weight = kernels.pack([matrix] * num_matrices, num_matrices)
    torch_weight = torch.zeros(num_matrices, in_features, out_features, dtype=torch.bfloat16, device=device)
    figures: Figures = {}
    for num_rows in (1, 16, 512) if on_gpu else (1, 4):
        x = torch.randn(num_matrices, num_rows, in_features, device=device)
        seconds = median_seconds(partial(kernels.matmul, x, weight), device)
        timing = {"ms": 1e3 * seconds, "share of bandwidth": weight.nbytes / seconds / bytes_per_second}
        if on_gpu:
            torch_seconds = median_seconds(partial(torch.bmm, x.bfloat16(), torch_weight), device)
            timing["speed to torch in bf16"] = torch_seconds / seconds
        figures[f"{num_rows} rows"] = timing
    if on_gpu:
        figures["target met"] = figures["1 rows"]["share of bandwidth"] >= _MIN_BANDWIDTH_FRACTION
    return figures


def bandwidth_checks(backend: str) -> Iterator[Check]:
    """Measures the device's read bandwidth, and yields a timing of each weight format against it."""
    kernels = open_kernels(backend)
    num_floats = _GPU_BANDWIDTH_FLOATS if kernels.device.type == "cuda" else _CPU_BANDWIDTH_FLOATS
    memory = torch.ones(num_floats, device=kernels.device)
    bytes_per_second = memory.nbytes / median_seconds(memory.sum, kernels.device)
    del memory
    yield "read bandwidth", lambda: {"GB a second": bytes_per_second / 1e9}
    for weight_format in (UNQUANTIZED, "fp8", "int8", "int4", "nvfp4", "mxfp4"):
        yield f"speed: {weight_format}", partial(_time_matmul, kernels, weight_format, bytes_per_second)
