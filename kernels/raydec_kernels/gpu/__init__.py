"""Triton kernels for NVIDIA GPUs. They have been interpreted and compiled, and have never run on one."""

import torch
import triton

from raydec_kernels.gpu.kernels import GpuKernels
from raydec_kernels.gpu.tiles import TileTable, tuning_file

__all__ = ["GpuKernels", "open_device"]


def open_device() -> GpuKernels:
    """The current GPU, or the CPU where TRITON_INTERPRET is set."""
    if triton.knobs.runtime.interpret:
        from raydec_kernels.gpu.interpreter import steady_the_interpreter

        steady_the_interpreter()
        return GpuKernels(torch.device("cpu"), torch.float32, TileTable(100))
    if not torch.cuda.is_available():
        raise ValueError("the gpu kernels need a CUDA device, and torch finds none")
    major, minor = torch.cuda.get_device_capability()
    if major < 8:
        raise ValueError(f"the gpu kernels need bf16, which sm_{major}{minor} lacks")
    device = torch.device("cuda", torch.cuda.current_device())
    return GpuKernels(device, torch.bfloat16, TileTable(10 * major + minor, tuning_file()))
