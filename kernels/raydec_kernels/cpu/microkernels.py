"""The register-tiled inner loops of the float matmul and of attention, written as LLVM IR.

A micro-kernel computes one output tile: a few rows by a few vectors of columns. For each index k of the reduction, it
loads the columns' operands once, broadcasts element k of each row, and accumulates the products. Every output has a
single accumulator and is summed in order of k, so its bits don't depend on how many rows share the tile.

Rows are passed as `row_ptrs`, the address of an array of row addresses, so scattered rows need no gather.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from raydec_kernels.cpu.isa import (
    ATTENTION_TILE_ROWS,
    ATTENTION_TILE_VECS,
    HAS_FLOAT16_CONVERSION,
    LANES,
    MATMUL_TILE_ROWS,
)
from raydec_kernels.cpu.memory import F32, F32_BYTES, I32, I64, I64_BYTES, PREFETCH_TO_L2, emit_offset, emit_prefetch
from raydec_kernels.cpu.simd import F32_VEC, VEC_BYTES, VEC_SIZE, constant, emit_fma, emit_load, emit_splat, emit_store
from raydec_kernels.interface import PAGE_SIZE

BFLOAT16, FLOAT16, FLOAT32 = range(3)  # the encodings of unquantised weights
# `packing.py` describes strips and panels.
STRIP_COLS = 2 * VEC_SIZE  # columns of a packed matrix that one task computes
PANELS_PER_STRIP = VEC_SIZE // LANES
PAGES_PER_BLOCK = 4
BLOCK_N = PAGES_PER_BLOCK * PAGE_SIZE  # keys per step of attention's online softmax
assert PAGE_SIZE == VEC_SIZE, "the scores of one page of keys must fill exactly one vector"

_F32_REGISTER = ir.VectorType(F32, LANES)


def _emit_load_address(builder: Any, addresses_ptr: Any, index: Any) -> Any:
    return emit_load(builder, emit_offset(builder, addresses_ptr, index, I64_BYTES), I64)


def _emit_load_vec(builder: Any, base_ptr: Any, index: Any) -> Any:
    """Loads vector number `index` of an array of vectors."""
    return emit_load(builder, emit_offset(builder, base_ptr, index, VEC_BYTES), F32_VEC)


class Accumulators:
    """Emits a tile's accumulators, `num_vectors` per row, which start at zero. LLVM keeps them in registers."""

    def __init__(self, builder: Any, row_ptrs: Any, num_rows: int, num_vectors: int, vector_type: Any) -> None:
        self._builder = builder
        self._vector_type = vector_type
        self._row_ptrs = [_emit_load_address(builder, row_ptrs, row) for row in range(num_rows)]
        zero = constant(vector_type, 0.0)
        self.by_row = [[cgutils.alloca_once_value(builder, zero) for _ in range(num_vectors)] for _ in range(num_rows)]

    def emit_update(self, k: Any, vectors: list[Any]) -> None:
        """Adds row[k] * vectors[j] to accumulator j of every row."""
        builder = self._builder
        for row_ptr, accumulators in zip(self._row_ptrs, self.by_row, strict=True):
            element = builder.gep(builder.inttoptr(row_ptr, F32.as_pointer()), [k])
            broadcast = emit_splat(builder, builder.load(element), self._vector_type.count)
            for vector, accumulator in zip(vectors, accumulators, strict=True):
                builder.store(emit_fma(builder, broadcast, vector, builder.load(accumulator)), accumulator)

    def emit_write(self, out_ptr: Any, row_stride: int) -> None:
        """Stores accumulator j of each row at out[row * row_stride + j * VEC_SIZE]."""
        for row, accumulators in enumerate(self.by_row):
            for index, accumulator in enumerate(accumulators):
                address = emit_offset(self._builder, out_ptr, row * row_stride + index * VEC_SIZE, F32_BYTES)
                emit_store(self._builder, address, self._builder.load(accumulator))


def make_microkernel(emit: Callable[..., None], max_rows: int) -> Any:
    """Returns an intrinsic that compiled code calls as `microkernel(num_rows, (a, b, ...))`, with integer arguments.

    It switches on `num_rows` to one of `max_rows` unrolled copies of `emit(builder, num_rows, a, b, ...)`.
    """

    @intrinsic
    def microkernel(_: Any, num_rows: Any, arguments: Any) -> Any:
        def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
            num_rows_value, arguments_value = values
            unpacked = cgutils.unpack_tuple(builder, arguments_value)
            end = builder.append_basic_block()
            switch = builder.switch(num_rows_value, end)
            for case_rows in range(1, max_rows + 1):
                case = builder.append_basic_block()
                switch.add_case(I64(case_rows), case)
                builder.position_at_end(case)
                emit(builder, case_rows, *unpacked)
                builder.branch(end)
            builder.position_at_end(end)
            return context.get_dummy_value()

        return types.void(types.int64, types.UniTuple(types.int64, len(arguments))), lower

    return microkernel


def _emit_load_weights(builder: Any, address: Any, encoding: int) -> list[Any]:
    """Loads a panel's weights for one input, as two float32 registers: one for each half of the strip."""
    if encoding == BFLOAT16:  # the halves are interleaved, so a shift and a mask both separate and widen them
        i32_register = ir.VectorType(I32, LANES)
        pairs = emit_load(builder, address, i32_register)
        first_half = builder.shl(pairs, constant(i32_register, 16))
        second_half = builder.and_(pairs, constant(i32_register, -(1 << 16)))
        return [builder.bitcast(bits, _F32_REGISTER) for bits in (first_half, second_half)]
    if encoding == FLOAT16 and HAS_FLOAT16_CONVERSION:
        f16_register = ir.VectorType(ir.HalfType(), LANES)
        halves = [emit_load(builder, emit_offset(builder, address, half, 2 * LANES), f16_register) for half in (0, 1)]
        return [builder.fpext(half, _F32_REGISTER) for half in halves]
    register_bytes = F32_BYTES * LANES
    return [emit_load(builder, emit_offset(builder, address, half, register_bytes), _F32_REGISTER) for half in (0, 1)]


def _matmul_microkernel(encoding: int) -> Any:
    bytes_per_input = 2 * LANES * (4 if encoding == FLOAT32 else 2)

    def emit(
        builder: Any,
        num_rows: int,
        row_ptrs: Any,
        panel_ptr: Any,
        in_features: Any,
        out_ptr: Any,  # [num_rows, STRIP_COLS], offset to the panel's first column
        prefetch_ptr: Any,
        prefetch_stride: Any,  # bytes by which the prefetch address advances per input
    ) -> None:
        """Multiplies the rows by one panel of weights."""
        accumulators = Accumulators(builder, row_ptrs, num_rows, 2, _F32_REGISTER)
        with cgutils.for_range(builder, in_features) as loop:
            emit_prefetch(builder, builder.add(prefetch_ptr, builder.mul(loop.index, prefetch_stride)), PREFETCH_TO_L2)
            weights_ptr = emit_offset(builder, panel_ptr, loop.index, bytes_per_input)
            accumulators.emit_update(loop.index, _emit_load_weights(builder, weights_ptr, encoding))
        accumulators.emit_write(out_ptr, STRIP_COLS)

    return make_microkernel(emit, MATMUL_TILE_ROWS)


def _emit_qk(
    builder: Any,
    num_rows: int,
    query_ptrs: Any,
    key_page_ptrs: Any,  # each page is [D, PAGE_SIZE]
    head_dim: Any,
    out_ptr: Any,  # [num_rows, BLOCK_N], offset to the first page's columns
    prefetch_page_ptrs: Any,
) -> None:
    """Computes Q @ K^T for ATTENTION_TILE_VECS pages of keys, while it prefetches as many other pages."""
    accumulators = Accumulators(builder, query_ptrs, num_rows, ATTENTION_TILE_VECS, F32_VEC)
    key_pages = [_emit_load_address(builder, key_page_ptrs, index) for index in range(ATTENTION_TILE_VECS)]
    prefetch_pages = [_emit_load_address(builder, prefetch_page_ptrs, index) for index in range(ATTENTION_TILE_VECS)]
    with cgutils.for_range(builder, head_dim) as loop:
        for page in prefetch_pages:
            emit_prefetch(builder, emit_offset(builder, page, loop.index, VEC_BYTES), PREFETCH_TO_L2)
        accumulators.emit_update(loop.index, [_emit_load_vec(builder, page, loop.index) for page in key_pages])
    accumulators.emit_write(out_ptr, BLOCK_N)


def _pv_microkernel(num_vectors: int) -> Any:
    def emit(
        builder: Any,
        num_rows: int,
        prob_ptrs: Any,  # each row is [BLOCK_N]
        value_page_ptrs: Any,  # each page is [PAGE_SIZE, padded D]
        first_key: Any,
        end_key: Any,
        column_bytes: Any,  # the offset of the tile's first column within a value
        value_bytes: Any,  # the size of one token's value
        out_ptr: Any,  # [num_rows, BLOCK_N]
        prefetch_page_ptrs: Any,
    ) -> None:
        """Computes P @ V over the block's keys from `first_key` to `end_key`, for `num_vectors` vectors of columns."""
        accumulators = Accumulators(builder, prob_ptrs, num_rows, num_vectors, F32_VEC)
        with cgutils.for_range(builder, end_key, start=first_key) as loop:
            page = builder.lshr(loop.index, I64(PAGE_SIZE.bit_length() - 1))
            token_in_page = builder.and_(loop.index, I64(PAGE_SIZE - 1))
            offset = builder.add(builder.mul(token_in_page, value_bytes), column_bytes)
            value_ptr = builder.add(_emit_load_address(builder, value_page_ptrs, page), offset)
            prefetch_ptr = builder.add(_emit_load_address(builder, prefetch_page_ptrs, page), offset)
            for index in range(num_vectors):
                emit_prefetch(builder, emit_offset(builder, prefetch_ptr, index, VEC_BYTES), PREFETCH_TO_L2)
            values = [_emit_load_vec(builder, value_ptr, index) for index in range(num_vectors)]
            accumulators.emit_update(loop.index, values)
        accumulators.emit_write(out_ptr, BLOCK_N)

    return make_microkernel(emit, ATTENTION_TILE_ROWS)


bfloat16_microkernel = _matmul_microkernel(BFLOAT16)
float16_microkernel = _matmul_microkernel(FLOAT16)
float32_microkernel = _matmul_microkernel(FLOAT32)
qk_microkernel = make_microkernel(_emit_qk, ATTENTION_TILE_ROWS)
wide_pv_microkernel = _pv_microkernel(ATTENTION_TILE_VECS)
narrow_pv_microkernel = _pv_microkernel(1)
