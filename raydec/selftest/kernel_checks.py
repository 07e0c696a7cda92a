"""Each kernel against its twin, and the weight-bound ones against the device's bandwidth and against torch."""

from collections.abc import Iterator
from functools import partial

import torch

from raydec.engine.startup.machine import usable_cores
from raydec.selftest.clock import seconds_of
from raydec.selftest.findings import Check, Figures
from raydec_kernels import Kernels, WeightMatrix, load_kernels
from raydec_kernels.checks import CASES, check, random_matrix

_LEAST_SHARE = 0.75  # of a GPU's bandwidth


def open_kernels(name: str) -> Kernels:
    return load_kernels(name, usable_cores())


def _check(kernels: Kernels, case: str) -> Figures:
    return {"error of the result": check(kernels, case)}


def against_twins(name: str, share: int, among: int) -> Iterator[Check]:
    """One process's share of the cases."""
    kernels = open_kernels(name)
    if not share:
        yield "device", lambda: {"kernels": kernels.name, "torch": str(torch.__version__)} | _gpu(kernels)
    for case in list(CASES)[share::among]:
        yield f"kernel: {case}", partial(_check, kernels, case)


def _gpu(kernels: Kernels) -> Figures:
    return {"gpu": torch.cuda.get_device_name()} if kernels.device.type == "cuda" else {}


def _time_matmul(kernels: Kernels, form: str, bandwidth: float) -> Figures:
    """On a stack that is too large for any cache, with rows of its own for each piece, as experts have."""
    device, on_gpu = kernels.device, kernels.device.type == "cuda"
    count, outputs, inputs = (64, 2048, 7168) if on_gpu else (32, 1024, 4096)
    weight = kernels.pack([WeightMatrix(random_matrix(form, outputs, inputs))] * count, count)
    floats, figures = torch.zeros(count, inputs, outputs, dtype=torch.bfloat16, device=device), Figures()
    for rows in (1, 16, 512) if on_gpu else (1, 4):
        x = torch.randn(count, rows, inputs, device=device)
        seconds = seconds_of(partial(kernels.matmul, x, weight), device)
        figures[f"{rows} rows"] = {"ms": 1e3 * seconds, "share of bandwidth": weight.nbytes / seconds / bandwidth}
        if on_gpu:
            theirs = seconds_of(partial(torch.bmm, x.bfloat16(), floats), device)
            figures[f"{rows} rows"]["speed to torch in bf16"] = theirs / seconds
    return figures | ({"target met": figures["1 rows"]["share of bandwidth"] >= _LEAST_SHARE} if on_gpu else {})


def against_bandwidth(name: str) -> Iterator[Check]:
    kernels = open_kernels(name)
    memory = torch.ones(1 << (30 if kernels.device.type == "cuda" else 27), device=kernels.device)
    bandwidth = memory.nbytes / seconds_of(memory.sum, kernels.device)
    del memory
    yield "read bandwidth", lambda: {"GB a second": bandwidth / 1e9}
    for form in ("matmul", "fp8", "int4", "nvfp4", "mxfp4"):
        yield f"speed: {form}", partial(_time_matmul, kernels, form, bandwidth)
