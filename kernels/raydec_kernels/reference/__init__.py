"""Plain torch twins of every kernel: the specification, the oracle, and the fallback without numba."""

from raydec_kernels.reference.kernels import ReferenceKernels

__all__ = ["ReferenceKernels"]
