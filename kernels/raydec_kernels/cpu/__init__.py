"""The CPU back end: kernels compiled by numba, with explicit SIMD for AVX2, AVX-512 and NEON.

`kernels.py` is the Python side, which checks tensors and passes their addresses to compiled code. Each operation has a
module of its own. They build on `jit.py` (decorators), `memory.py` (raw pointers), `simd.py` (a vector type),
`threads.py` (the thread pool) and the two modules of micro-kernels (inner loops, written as LLVM IR).
"""

from raydec_kernels.cpu.kernels import CpuKernels

__all__ = ["CpuKernels"]
