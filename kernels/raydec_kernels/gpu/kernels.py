"""Assembles the GPU back end from the modules of its operations."""

from collections.abc import Iterable

import torch
from torch import Tensor

from raydec_kernels.activations import BLOCK_SCALED
from raydec_kernels.gpu import attention, delta, indexer, kv_cache, matmul, mla, moe, packing, rope, rowwise, sampling
from raydec_kernels.gpu.launcher import Launcher
from raydec_kernels.interface import PackedWeight, SwigluClamp, WeightMatrix
from raydec_kernels.quantized import QuantizedMatrix
from raydec_kernels.reference import quantizer
from raydec_kernels.stored_weights import dtype_name


class GpuKernels(Launcher):
    """Implements `Kernels` with Triton. Each operation is a function that takes the launcher as its first argument."""

    new_cache = kv_cache.new_cache
    copy_pages = kv_cache.copy_pages
    page_keys = kv_cache.page_keys
    embed = rowwise.embed
    matmul = matmul.matmul
    add_rms_norm = rowwise.add_rms_norm
    add_parts_rms_norm = rowwise.add_parts_rms_norm
    sum_parts = rowwise.sum_parts
    gate = rowwise.gate
    rope_store = rope.rope_store
    attend = attention.attend
    mla_queries = mla.mla_queries
    mla_attend = mla.mla_attend
    select_keys = indexer.select_keys
    gated_delta = delta.gated_delta
    moe = moe.moe
    probabilities = sampling.probabilities
    sample = sampling.sample
    to_parts = staticmethod(packing.to_parts)
    from_parts = staticmethod(packing.from_parts)

    @property
    def activation_dtype(self) -> str:
        """For `checks.py`. The reference doesn't round to `dtype`, which the tolerance allows for."""
        return BLOCK_SCALED if self.use_block_scaled else "float32"

    @property
    def packing_name(self) -> str:
        return f"gpu-{dtype_name(self.dtype)}-{self.activation_dtype}"

    def empty_weight(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self.empty(*shape, dtype=dtype)

    def compile(self) -> None:
        """Does nothing: every kernel is specialised for the model's shapes, and compiles on first use."""

    def quantize(self, matrix: Tensor, kind: str, group_size: int) -> QuantizedMatrix:
        return quantizer.quantize(matrix.to(self.device), kind, group_size)

    def pack(
        self, matrices: Iterable[WeightMatrix], num_matrices: int = 1, clamp: SwigluClamp | None = None
    ) -> PackedWeight:
        return packing.pack(matrices, num_matrices, clamp, self.device, self.dtype, self.use_block_scaled)
