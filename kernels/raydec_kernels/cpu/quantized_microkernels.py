"""The inner loops that multiply float32 activations by quantised weights, which they decode in registers.

For each quantisation group, an output sums the group's products in index order, and then adds that sum times the
group's scale to its total. So its bits don't depend on how many rows share the tile. `packing.py` describes the data.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba.core import cgutils

from raydec_kernels.cpu.isa import LANES, MATMUL_TILE_ROWS
from raydec_kernels.cpu.memory import (
    CACHE_LINE_BYTES,
    F32,
    F32_BYTES,
    I8,
    I16,
    I32,
    I64,
    PREFETCH_TO_L1,
    emit_offset,
    emit_prefetch,
)
from raydec_kernels.cpu.microkernels import STRIP_COLS, Accumulators, make_microkernel
from raydec_kernels.cpu.simd import (
    constant,
    emit_float16_to_float32,
    emit_fma,
    emit_load,
    emit_load_bfloat16,
    emit_load_fp8,
    emit_load_fp8_over_256,
    emit_store,
)
from raydec_kernels.quantized import FP4, FP8, INT8, QuantizedMatrix

SYMMETRIC_INT4, ASYMMETRIC_INT4, E2M1, E4M3, SYMMETRIC_INT8 = range(5)  # the encodings of quantised weights
SCALE_DTYPES = (torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.uint8)  # kernels take an index into this
_PREFETCH_DISTANCE_BYTES = 3072
_MAX_FULL_STRIP_REGISTERS = 2 * MATMUL_TILE_ROWS - 4  # accumulators that fit while a whole strip is being decoded


def _decode_symmetric_int4(builder: Any, words_ptr: Any, lanes: int, index: int, zero_points: Any) -> Any:
    """Shifts a two's-complement code to the top of its word, where it reads as its value times 2^28."""
    i32_vector = ir.VectorType(I32, lanes)
    shifted = builder.shl(emit_load(builder, words_ptr, i32_vector), constant(i32_vector, 28 - 4 * index))
    return builder.sitofp(builder.and_(shifted, constant(i32_vector, -(1 << 28))), ir.VectorType(F32, lanes))


def _decode_asymmetric_int4(builder: Any, words_ptr: Any, lanes: int, index: int, zero_points: Any) -> Any:
    i32_vector = ir.VectorType(I32, lanes)
    shifted = builder.lshr(emit_load(builder, words_ptr, i32_vector), constant(i32_vector, 4 * index))
    codes = builder.and_(shifted, constant(i32_vector, 15))
    return builder.sitofp(builder.sub(codes, zero_points), ir.VectorType(F32, lanes))


def _decode_e2m1(builder: Any, words_ptr: Any, lanes: int, index: int, zero_points: Any) -> Any:
    """Moves a code's sign, exponent and mantissa into a float16's, where it reads as its value times 2^-14."""
    i16_vector = ir.VectorType(I16, lanes)
    at_top = builder.shl(emit_load(builder, words_ptr, i16_vector), constant(i16_vector, 12 - 4 * index))
    float16_bits = builder.and_(builder.ashr(at_top, constant(i16_vector, 3)), constant(i16_vector, 0x8E00))
    return emit_float16_to_float32(builder, float16_bits)


def _decode_e4m3(builder: Any, words_ptr: Any, lanes: int, index: int, zero_points: Any) -> Any:
    return emit_load_fp8_over_256(builder, words_ptr, lanes)


def _decode_int8(builder: Any, words_ptr: Any, lanes: int, index: int, zero_points: Any) -> Any:
    return builder.sitofp(emit_load(builder, words_ptr, ir.VectorType(I8, lanes)), ir.VectorType(F32, lanes))


class Codec(NamedTuple):
    """How one encoding is stored and decoded. A word holds one column's codes for a few consecutive inputs."""

    decode: Callable[..., Any]  # emits the float32 values of code number `index` in `lanes` adjacent words
    word_bytes: int
    codes_per_word: int
    decode_scale: float  # `decode` gives the true values times this, so packing divides the row scales by it
    xor_mask: int = 0  # applied to every byte of codes when packing


CODECS = {
    # Flipping a code's top bit turns "code - 8" into two's complement.
    SYMMETRIC_INT4: Codec(_decode_symmetric_int4, word_bytes=4, codes_per_word=8, decode_scale=2.0**28, xor_mask=0x88),
    ASYMMETRIC_INT4: Codec(_decode_asymmetric_int4, word_bytes=4, codes_per_word=8, decode_scale=1.0),
    E2M1: Codec(_decode_e2m1, word_bytes=2, codes_per_word=4, decode_scale=2.0**-14),
    E4M3: Codec(_decode_e4m3, word_bytes=1, codes_per_word=1, decode_scale=2.0**-8),
    SYMMETRIC_INT8: Codec(_decode_int8, word_bytes=1, codes_per_word=1, decode_scale=1.0, xor_mask=0x80),
}


def encoding_of(matrix: QuantizedMatrix) -> int:
    if matrix.kind == FP4:
        return E2M1
    if matrix.kind == FP8:
        return E4M3
    if matrix.kind == INT8:
        return SYMMETRIC_INT8
    return SYMMETRIC_INT4 if matrix.zero_points is None else ASYMMETRIC_INT4


def emit_load_scales(builder: Any, group_ptr: Any, columns: list[Any], scale_dtype_index: Any, lanes: int) -> list[Any]:
    """Loads `lanes` of a group's scales from each of `columns` on, as float32, whichever dtype they have."""
    f32_vector = ir.VectorType(F32, lanes)
    i32_vector = ir.VectorType(I32, lanes)

    def load_e8m0(address: Any) -> Any:
        exponents = builder.zext(emit_load(builder, address, ir.VectorType(I8, lanes)), i32_vector)
        return builder.bitcast(builder.shl(exponents, constant(i32_vector, 23)), f32_vector)

    loaders = {
        torch.bfloat16: lambda address: emit_load_bfloat16(builder, address, lanes),
        torch.float32: lambda address: emit_load(builder, address, f32_vector),
        torch.float8_e4m3fn: lambda address: emit_load_fp8(builder, address, lanes),
        torch.uint8: load_e8m0,
    }
    results = [cgutils.alloca_once(builder, f32_vector) for _ in columns]
    end = builder.append_basic_block()
    cases = [builder.append_basic_block() for _ in SCALE_DTYPES]
    switch = builder.switch(scale_dtype_index, cases[0])
    for index, (case, dtype) in enumerate(zip(cases, SCALE_DTYPES, strict=True)):
        switch.add_case(I64(index), case)
        builder.position_at_end(case)
        for column, result in zip(columns, results, strict=True):
            builder.store(loaders[dtype](emit_offset(builder, group_ptr, column, dtype.itemsize)), result)
        builder.branch(end)
    builder.position_at_end(end)
    return [builder.load(result) for result in results]


def emit_load_zero_points(builder: Any, codes_ptr: Any, column: Any, lanes: int) -> Any:
    """Loads a group's zero points for `lanes` columns as int32. They are the STRIP_COLS bytes before its codes."""
    address = builder.add(codes_ptr, builder.sub(column, I64(STRIP_COLS)))
    return builder.zext(emit_load(builder, address, ir.VectorType(I8, lanes)), ir.VectorType(I32, lanes))


def _quantized_microkernel(encoding: int) -> Any:
    codec = CODECS[encoding]
    word_row_bytes = STRIP_COLS * codec.word_bytes  # one word for every column of the strip

    def emit(
        builder: Any,
        num_rows: int,
        row_ptrs: Any,
        groups_ptr: Any,
        num_groups: Any,
        group_size: Any,  # inputs per group
        group_bytes: Any,
        scale_dtype_index: Any,
        out_ptr: Any,  # [num_rows, STRIP_COLS]
    ) -> None:
        """Multiplies the rows by one strip of weights, and adds the result to `out`."""
        # A tile with few rows takes all the strip's columns in one pass. Otherwise it would have too few independent
        # accumulators to hide the latency of a multiply-add.
        lanes = STRIP_COLS if num_rows * STRIP_COLS // LANES <= _MAX_FULL_STRIP_REGISTERS else 2 * LANES
        f32_vector = ir.VectorType(F32, lanes)
        words_per_group = builder.udiv(group_size, I64(codec.codes_per_word))
        codes_offset = builder.sub(group_bytes, builder.mul(words_per_group, I64(word_row_bytes)))
        with (
            cgutils.for_range(builder, I64(STRIP_COLS // lanes)) as column_pass,
            cgutils.for_range(builder, num_groups) as group,
        ):
            column = builder.mul(column_pass.index, I64(lanes))
            group_ptr = builder.add(groups_ptr, builder.mul(group.index, group_bytes))
            codes_ptr = builder.add(group_ptr, codes_offset)
            accumulators = Accumulators(builder, row_ptrs, num_rows, 1, f32_vector)
            zero_points = None
            if encoding == ASYMMETRIC_INT4:
                zero_points = emit_load_zero_points(builder, codes_ptr, column, lanes)
            emit_prefetch(builder, builder.add(group_ptr, I64(_PREFETCH_DISTANCE_BYTES)), PREFETCH_TO_L1)
            with cgutils.for_range(builder, words_per_group) as word:
                word_row_ptr = emit_offset(builder, codes_ptr, word.index, word_row_bytes)
                for line in range(0, word_row_bytes, CACHE_LINE_BYTES):
                    prefetch_ptr = builder.add(word_row_ptr, I64(_PREFETCH_DISTANCE_BYTES + line))
                    emit_prefetch(builder, prefetch_ptr, PREFETCH_TO_L1)
                words_ptr = emit_offset(builder, word_row_ptr, column, codec.word_bytes)
                first_k = emit_offset(builder, builder.mul(group.index, group_size), word.index, codec.codes_per_word)
                for index in range(codec.codes_per_word):
                    k = builder.add(first_k, I64(index))
                    accumulators.emit_update(k, [codec.decode(builder, words_ptr, lanes, index, zero_points)])
            (scales,) = emit_load_scales(builder, group_ptr, [column], scale_dtype_index, lanes)
            for row, (group_sum,) in enumerate(accumulators.by_row):
                out_row_ptr = emit_offset(builder, out_ptr, row, F32_BYTES * STRIP_COLS)
                total_ptr = emit_offset(builder, out_row_ptr, column, F32_BYTES)
                total = emit_fma(builder, builder.load(group_sum), scales, emit_load(builder, total_ptr, f32_vector))
                emit_store(builder, total_ptr, total)

    return make_microkernel(emit, MATMUL_TILE_ROWS)


symmetric_int4_microkernel = _quantized_microkernel(SYMMETRIC_INT4)
asymmetric_int4_microkernel = _quantized_microkernel(ASYMMETRIC_INT4)
e2m1_microkernel = _quantized_microkernel(E2M1)
e4m3_microkernel = _quantized_microkernel(E4M3)
int8_microkernel = _quantized_microkernel(SYMMETRIC_INT8)
