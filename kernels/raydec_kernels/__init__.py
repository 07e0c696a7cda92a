"""raydec's kernels: one interface, and a back end for each kind of device."""

from importlib.util import find_spec

from raydec_kernels.interface import (
    PAGE_SIZE,
    AttentionMetadata,
    DeltaRule,
    DeltaState,
    ExpertRouter,
    Kernels,
    KVCache,
    PackedWeight,
    WeightMatrix,
)

__all__ = [
    "PAGE_SIZE",
    "AttentionMetadata",
    "DeltaRule",
    "DeltaState",
    "ExpertRouter",
    "KVCache",
    "Kernels",
    "PackedWeight",
    "WeightMatrix",
    "load_kernels",
]  # fmt: skip


def load_kernels(name: str, threads: int) -> Kernels:
    """`auto` is `cpu` where numba is installed, and otherwise `reference`."""
    if name == "gpu":
        if not find_spec("triton"):
            raise ValueError("the gpu kernels need triton, which is not installed")
        from raydec_kernels.gpu import open_device

        return open_device()
    has_numba = find_spec("numba") is not None
    if name == "reference" or (name == "auto" and not has_numba):
        from raydec_kernels.reference import ReferenceKernels

        return ReferenceKernels()
    if name not in ("auto", "cpu"):
        raise ValueError(f"unknown kernels {name!r}: choose auto, cpu, gpu or reference")
    if not has_numba:
        raise ValueError("the cpu kernels need numba, which is not installed")
    from raydec_kernels.cpu import CpuKernels

    return CpuKernels(threads)
