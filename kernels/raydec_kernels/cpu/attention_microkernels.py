"""The two matmuls of attention, for one tile of rows and one block of keys, written as LLVM IR.

They sum in index order, as `microkernels.py` describes. While one reads its block's pages, it prefetches those of the
next block, each from start to end. A tile with few rows takes more columns at a time, so that it still has enough
independent accumulators to hide the latency of a multiply-add.
"""

from collections.abc import Callable
from typing import Any

from numba.core import cgutils

from raydec_kernels.cpu.isa import ATTENTION_TILE_REGISTERS, ATTENTION_TILE_ROWS, LANES
from raydec_kernels.cpu.jit import inline_helper
from raydec_kernels.cpu.memory import (
    BF16_BYTES,
    F32,
    F32_BYTES,
    I64,
    PREFETCH_TO_L2,
    emit_call,
    emit_offset,
    emit_prefetch,
)
from raydec_kernels.cpu.microkernels import Accumulators, emit_load_address, make_microkernel
from raydec_kernels.cpu.simd import (
    F32_VEC,
    VEC_BYTES,
    VEC_SIZE,
    emit_fma,
    emit_load,
    emit_load_bfloat16,
    emit_load_fp8,
    emit_splat,
    emit_store,
)
from raydec_kernels.interface import PAGE_SIZE

PAGES_PER_BLOCK = 4
BLOCK_N = PAGES_PER_BLOCK * PAGE_SIZE  # keys per step of attention's online softmax
assert PAGE_SIZE == VEC_SIZE, "the scores of one page of keys must fill exactly one vector"
_FP8_BYTES = 1


def _vectors_per_pass(num_rows: int) -> int:
    num_vectors = PAGES_PER_BLOCK
    while num_vectors > 1 and num_rows * num_vectors * VEC_SIZE // LANES > ATTENTION_TILE_REGISTERS:
        num_vectors //= 2
    return num_vectors


def _emit_load_cached(builder: Any, base_ptr: Any, index: Any, read_bytes: int) -> Any:
    """Loads vector number `index` of a page as float32. `read_bytes` is the size of one of the page's values."""
    address = emit_offset(builder, base_ptr, index, VEC_SIZE * read_bytes)
    if read_bytes == F32_BYTES:
        return emit_load(builder, address, F32_VEC)
    return emit_load_bfloat16(builder, address) if read_bytes == BF16_BYTES else emit_load_fp8(builder, address)


def _emit_prefetch_vector(builder: Any, page_ptr: Any, index: Any, element_bytes: Any) -> None:
    emit_prefetch(builder, emit_offset(builder, page_ptr, builder.mul(index, element_bytes), VEC_SIZE), PREFETCH_TO_L2)


def _qk_emitter(read_bytes: int, prefetches: bool) -> Callable[..., None]:
    def emit(
        builder: Any,
        num_rows: int,
        query_ptrs: Any,
        key_page_ptrs: Any,  # each page is [D, PAGE_SIZE]
        num_pages: Any,
        head_dim: Any,
        out_ptr: Any,  # [num_rows, BLOCK_N]
        next_page_ptrs: Any,
        element_bytes: Any,  # of the pages to prefetch
    ) -> None:
        """Computes Q @ K^T for at least the block's first `num_pages` pages."""
        num_vectors = _vectors_per_pass(num_rows)
        with cgutils.for_range_slice(builder, I64(0), num_pages, I64(num_vectors)) as (first_page, _):
            accumulators = Accumulators(builder, query_ptrs, num_rows, num_vectors, F32_VEC)
            indices = [builder.add(first_page, I64(index)) for index in range(num_vectors)]
            pages = [emit_load_address(builder, key_page_ptrs, index) for index in indices]
            next_pages = [emit_load_address(builder, next_page_ptrs, index) for index in indices]
            with cgutils.for_range(builder, head_dim) as loop:
                for page in next_pages if prefetches else ():
                    _emit_prefetch_vector(builder, page, loop.index, element_bytes)
                keys = [_emit_load_cached(builder, page, loop.index, read_bytes) for page in pages]
                accumulators.emit_update(loop.index, keys)
            accumulators.emit_write(emit_offset(builder, out_ptr, first_page, VEC_BYTES), BLOCK_N)

    return emit


def _pv_emitter(read_bytes: int, prefetches: bool) -> Callable[..., None]:
    def emit(
        builder: Any,
        num_rows: int,
        prob_ptrs: Any,  # each row is [BLOCK_N]
        value_page_ptrs: Any,  # each page is [PAGE_SIZE, padded_dim]
        first_key: Any,
        end_key: Any,
        padded_dim: Any,
        acc_ptr: Any,  # the first row's [padded_dim] weighted sum of values
        rescale_ptr: Any,  # the first row's factor for that sum
        state_bytes: Any,  # from one row's sum and factor to the next row's
        next_page_ptrs: Any,
        element_bytes: Any,  # of the pages to prefetch
    ) -> None:
        """Computes acc = acc * rescale + P @ V, over the block's keys from `first_key` to `end_key`."""
        vectors_per_value = builder.udiv(padded_dim, I64(VEC_SIZE))
        first_page = builder.udiv(first_key, I64(PAGE_SIZE))
        end_page = builder.udiv(builder.add(end_key, I64(PAGE_SIZE - 1)), I64(PAGE_SIZE))

        def emit_pass(first_vector: Any, num_vectors: int) -> None:
            accumulators = Accumulators(builder, prob_ptrs, num_rows, num_vectors, F32_VEC)
            pass_start = builder.mul(first_vector, I64(PAGE_SIZE))  # the first vector that this pass prefetches
            with cgutils.for_range(builder, end_page, start=first_page) as page:
                page_ptr = emit_load_address(builder, value_page_ptrs, page.index)
                ahead_ptr = emit_load_address(builder, next_page_ptrs, page.index)
                page_start = builder.mul(page.index, I64(PAGE_SIZE))
                start = emit_call(builder, "llvm.smax.i64", I64, builder.sub(first_key, page_start), I64(0))
                end = emit_call(builder, "llvm.smin.i64", I64, builder.sub(end_key, page_start), I64(PAGE_SIZE))
                with cgutils.for_range(builder, end, start=start) as token:
                    first_read = builder.add(builder.mul(token.index, vectors_per_value), first_vector)
                    first_ahead = emit_offset(builder, pass_start, token.index, num_vectors)
                    values = []
                    for index in map(I64, range(num_vectors)):
                        if prefetches:
                            _emit_prefetch_vector(builder, ahead_ptr, builder.add(first_ahead, index), element_bytes)
                        values.append(_emit_load_cached(builder, page_ptr, builder.add(first_read, index), read_bytes))
                    accumulators.emit_update(builder.add(page_start, token.index), values)
            for row, sums in enumerate(accumulators.by_row):
                row_offset = builder.mul(state_bytes, I64(row))
                rescale = emit_splat(builder, emit_load(builder, builder.add(rescale_ptr, row_offset), F32))
                first_ptr = emit_offset(builder, builder.add(acc_ptr, row_offset), first_vector, VEC_BYTES)
                for index, block_sum in enumerate(sums):
                    address = emit_offset(builder, first_ptr, index, VEC_BYTES)
                    previous = emit_load(builder, address, F32_VEC)
                    emit_store(builder, address, emit_fma(builder, previous, rescale, builder.load(block_sum)))

        num_vectors = _vectors_per_pass(num_rows)
        wide_end = builder.and_(vectors_per_value, I64(-num_vectors))
        with cgutils.for_range_slice(builder, I64(0), wide_end, I64(num_vectors)) as (first_vector, _):
            emit_pass(first_vector, num_vectors)
        if num_vectors > 1:
            with cgutils.for_range(builder, vectors_per_value, start=wide_end) as remainder:
                emit_pass(remainder.index, 1)

    return emit


def _for_each_cache_dtype(emitter: Callable[[int, bool], Callable[..., None]]) -> Any:
    """Returns a function that compiled code calls as `microkernel(read_bytes, prefetches, num_rows, arguments)`.

    Only a block's first tile prefetches. If there are more, they all read float32.
    """
    float32 = make_microkernel(emitter(F32_BYTES, True), ATTENTION_TILE_ROWS)
    later_tile = make_microkernel(emitter(F32_BYTES, False), ATTENTION_TILE_ROWS)
    bfloat16 = make_microkernel(emitter(BF16_BYTES, True), ATTENTION_TILE_ROWS)
    fp8 = make_microkernel(emitter(_FP8_BYTES, True), ATTENTION_TILE_ROWS)

    @inline_helper
    def microkernel(read_bytes: int, prefetches: bool, num_rows: int, arguments: tuple[int, ...]) -> None:
        if not prefetches:
            later_tile(num_rows, arguments)
        elif read_bytes == F32_BYTES:
            float32(num_rows, arguments)
        elif read_bytes == BF16_BYTES:
            bfloat16(num_rows, arguments)
        else:
            fp8(num_rows, arguments)

    return microkernel


qk_microkernel = _for_each_cache_dtype(_qk_emitter)
pv_microkernel = _for_each_cache_dtype(_pv_emitter)
