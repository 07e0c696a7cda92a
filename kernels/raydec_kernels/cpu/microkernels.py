"""The register-tiled inner loops of the float matmul, written as LLVM IR, and the parts that other micro-kernels share.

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

from raydec_kernels.cpu.dot_products import F32_REGISTER, I32_REGISTER, emit_bfloat16_dot, emit_widen_bfloat16_pairs
from raydec_kernels.cpu.isa import HAS_FLOAT16_CONVERSION, LANES, MATMUL_TILE_ROWS
from raydec_kernels.cpu.memory import F32_BYTES, I32, I64, I64_BYTES, PREFETCH_TO_L2, emit_offset, emit_prefetch
from raydec_kernels.cpu.simd import VEC_SIZE, constant, emit_fma, emit_load, emit_splat, emit_store

# The encodings of unquantised weights. BFLOAT16_PAIRS is multiplied by bfloat16 activations, two inputs at a time.
BFLOAT16, FLOAT16, FLOAT32, BFLOAT16_PAIRS = range(4)
# `packing.py` describes strips and panels.
STRIP_COLS = 2 * VEC_SIZE  # columns of a packed matrix that one task computes
PANELS_PER_STRIP = VEC_SIZE // LANES


def emit_load_address(builder: Any, addresses_ptr: Any, index: Any) -> Any:
    return emit_load(builder, emit_offset(builder, addresses_ptr, index, I64_BYTES), I64)


class Accumulators:
    """Emits a tile's accumulators, `num_vectors` per row, which start at zero. LLVM keeps them in registers."""

    def __init__(self, builder: Any, row_ptrs: Any, num_rows: int, num_vectors: int, vector_type: Any) -> None:
        self._builder = builder
        self._vector_type = vector_type
        self._row_ptrs = [emit_load_address(builder, row_ptrs, row) for row in range(num_rows)]
        zero = constant(vector_type, 0.0)
        self.by_row = [[cgutils.alloca_once_value(builder, zero) for _ in range(num_vectors)] for _ in range(num_rows)]

    def emit_update(self, k: Any, vectors: list[Any]) -> None:
        """Adds row[k] * vectors[j] to accumulator j of every row. In vectors of int32, a lane is a bfloat16 pair."""
        builder = self._builder
        element_type = vectors[0].type.element
        multiply_add = emit_bfloat16_dot if element_type == I32 else emit_fma
        for row_ptr, accumulators in zip(self._row_ptrs, self.by_row, strict=True):
            element = builder.gep(builder.inttoptr(row_ptr, element_type.as_pointer()), [k])
            broadcast = emit_splat(builder, builder.load(element), self._vector_type.count)
            for vector, accumulator in zip(vectors, accumulators, strict=True):
                builder.store(multiply_add(builder, broadcast, vector, builder.load(accumulator)), accumulator)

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
    """Loads a panel's weights for one step, as two registers: one for each half of the strip."""
    if encoding == BFLOAT16:  # the halves are interleaved, so a shift and a mask both separate and widen them
        return emit_widen_bfloat16_pairs(builder, emit_load(builder, address, I32_REGISTER))
    if encoding == FLOAT16 and HAS_FLOAT16_CONVERSION:
        f16_register = ir.VectorType(ir.HalfType(), LANES)
        halves = [emit_load(builder, emit_offset(builder, address, half, 2 * LANES), f16_register) for half in (0, 1)]
        return [builder.fpext(half, F32_REGISTER) for half in halves]
    register = I32_REGISTER if encoding == BFLOAT16_PAIRS else F32_REGISTER
    return [emit_load(builder, emit_offset(builder, address, half, F32_BYTES * LANES), register) for half in (0, 1)]


def _matmul_microkernel(encoding: int) -> Any:
    bytes_per_step = 2 * LANES * (2 if encoding in (BFLOAT16, FLOAT16) else 4)

    def emit(
        builder: Any,
        num_rows: int,
        row_ptrs: Any,
        panel_ptr: Any,
        num_steps: Any,  # a step takes one input, or one pair of them
        out_ptr: Any,  # [num_rows, STRIP_COLS], offset to the panel's first column
        prefetch_ptr: Any,
        prefetch_stride: Any,  # bytes by which the prefetch address advances per step
    ) -> None:
        """Multiplies the rows by one panel of weights."""
        accumulators = Accumulators(builder, row_ptrs, num_rows, 2, F32_REGISTER)
        with cgutils.for_range(builder, num_steps) as loop:
            emit_prefetch(builder, builder.add(prefetch_ptr, builder.mul(loop.index, prefetch_stride)), PREFETCH_TO_L2)
            weights_ptr = emit_offset(builder, panel_ptr, loop.index, bytes_per_step)
            accumulators.emit_update(loop.index, _emit_load_weights(builder, weights_ptr, encoding))
        accumulators.emit_write(out_ptr, STRIP_COLS)

    return make_microkernel(emit, MATMUL_TILE_ROWS)


bfloat16_microkernel = _matmul_microkernel(BFLOAT16)
float16_microkernel = _matmul_microkernel(FLOAT16)
float32_microkernel = _matmul_microkernel(FLOAT32)
bfloat16_pairs_microkernel = _matmul_microkernel(BFLOAT16_PAIRS)
