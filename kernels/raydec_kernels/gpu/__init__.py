"""The GPU back end: Triton kernels for NVIDIA GPUs.

This code has never run on a GPU. It has only been run in Triton's interpreter, and compiled.

Each operation's module holds its Triton kernels, followed by the Python function that launches them. `kernels.py`
collects those functions into `GpuKernels`.
"""

import torch
import triton

from raydec_kernels.gpu.kernels import GpuKernels
from raydec_kernels.gpu.tiles import TileTable, tuning_file

__all__ = ["GpuKernels", "open_device"]

_INTERPRETED_ARCHITECTURE = 100  # the interpreter uses this architecture's tile sizes


def open_device() -> GpuKernels:
    """Returns kernels for the current CUDA device or, if TRITON_INTERPRET is set, interpreted kernels on the CPU."""
    if triton.knobs.runtime.interpret:
        from raydec_kernels.gpu.interpreter import patch_interpreter

        patch_interpreter()
        return GpuKernels(torch.device("cpu"), torch.float32, TileTable(_INTERPRETED_ARCHITECTURE))
    if not torch.cuda.is_available():
        raise ValueError("the gpu kernels need a CUDA device, and torch finds none")
    major, minor = torch.cuda.get_device_capability()
    if major < 8:
        raise ValueError(f"the gpu kernels need bf16, which sm_{major}{minor} lacks")
    device = torch.device("cuda", torch.cuda.current_device())
    return GpuKernels(device, torch.bfloat16, TileTable(10 * major + minor, tuning_file()))
