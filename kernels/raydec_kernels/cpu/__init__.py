"""Tuned CPU kernels: numba, with explicit vectors for AVX2, AVX-512 and NEON."""

from raydec_kernels.cpu.kernels import CpuKernels

__all__ = ["CpuKernels"]
