"""The reference implementation of every kernel, in plain torch.

It is the specification, the oracle in tests, and the fallback where numba is not installed.
"""

from raydec_kernels.reference.kernels import ReferenceKernels

__all__ = ["ReferenceKernels"]
