"""The inner loops of quantised matmul, as LLVM IR. Codes are unpacked in registers.

An output sums each group's products in index order, and adds that sum times the group's scale to its total.
So its bits don't depend on the tile's height.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba.core import cgutils

from raydec_kernels.cpu.isa import LANES, MATMUL_ROWS
from raydec_kernels.cpu.memory import F32, I8, I16, I32, I64, emit_prefetch
from raydec_kernels.cpu.simd import constant, emit_fma, emit_load, emit_load_fp8, emit_store, emit_widen_halves
from raydec_kernels.cpu.tiles import STRIP, Sums, make_tile, offset
from raydec_kernels.quantized import FP4, FP8, Quantized

SIGNED_INT4, OFFSET_INT4, E2M1, E4M3 = range(4)
SCALE_TYPES = (torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.uint8)
_PREFETCH_BYTES = 3072


def _signed(builder: Any, address: Any, lanes: int, index: int, zeros: Any) -> Any:
    """A code moved to the top of its word reads as its signed value times 2^28."""
    kind = ir.VectorType(I32, lanes)
    moved = builder.shl(emit_load(builder, address, kind), constant(kind, 28 - 4 * index))
    return builder.sitofp(builder.and_(moved, constant(kind, -(1 << 28))), ir.VectorType(F32, lanes))


def _less_zero(builder: Any, address: Any, lanes: int, index: int, zeros: Any) -> Any:
    kind = ir.VectorType(I32, lanes)
    code = builder.and_(builder.lshr(emit_load(builder, address, kind), constant(kind, 4 * index)), constant(kind, 15))
    return builder.sitofp(builder.sub(code, zeros), ir.VectorType(F32, lanes))


def _e2m1(builder: Any, address: Any, lanes: int, index: int, zeros: Any) -> Any:
    """Its sign, exponent and mantissa, moved into a float16's, read as its value times 2^-14."""
    kind = ir.VectorType(I16, lanes)
    top = builder.shl(emit_load(builder, address, kind), constant(kind, 12 - 4 * index))
    return emit_widen_halves(builder, builder.and_(builder.ashr(top, constant(kind, 3)), constant(kind, 0x8E00)))


class Codec(NamedTuple):
    decode: Callable[..., Any]
    word_bytes: int  # a column's word holds the codes of
    word_inputs: int  # this many inputs
    excess: float  # decoded values are this many times too large, which the factors undo
    flipped_bits: int = 0


CODECS = {
    SIGNED_INT4: Codec(_signed, 4, 8, 2.0**28, 0x88),
    OFFSET_INT4: Codec(_less_zero, 4, 8, 1.0),
    E2M1: Codec(_e2m1, 2, 4, 2.0**-14),
    E4M3: Codec(lambda builder, address, lanes, *_: emit_load_fp8(builder, address, lanes), 1, 1, 2.0**-8),
}


def precision_of(matrix: Quantized) -> int:
    return {FP4: E2M1, FP8: E4M3}.get(matrix.kind, SIGNED_INT4 if matrix.zeros is None else OFFSET_INT4)


def _load_scales(builder: Any, group: Any, column: Any, scale_type: Any, lanes: int) -> Any:
    singles, integers = ir.VectorType(F32, lanes), ir.VectorType(I32, lanes)

    def shifted(address: Any, element: Any, bits: int) -> Any:
        widened = builder.zext(emit_load(builder, address, ir.VectorType(element, lanes)), integers)
        return builder.bitcast(builder.shl(widened, constant(integers, bits)), singles)

    readers = (
        lambda at: shifted(at, I16, 16),
        lambda at: emit_load(builder, at, singles),
        lambda at: builder.fmul(emit_load_fp8(builder, at, lanes), constant(singles, 256.0)),
        lambda at: shifted(at, I8, 23),
    )
    scales, end = cgutils.alloca_once(builder, singles), builder.append_basic_block()
    cases = [builder.append_basic_block() for _ in readers]
    switch = builder.switch(scale_type, cases[0])
    for number, (case, read) in enumerate(zip(cases, readers, strict=True)):
        switch.add_case(I64(number), case)
        builder.position_at_end(case)
        builder.store(read(offset(builder, group, column, SCALE_TYPES[number].itemsize)), scales)
        builder.branch(end)
    builder.position_at_end(end)
    return builder.load(scales)


def _quantized_tile(precision: int) -> Any:
    codec = CODECS[precision]
    step = STRIP * codec.word_bytes

    def emit(
        builder: Any, height: int, rows: Any, first: Any, groups: Any, size: Any, stride: Any, scale_type: Any, out: Any
    ) -> None:
        """Adds to out[height, STRIP], from `groups` of `size` inputs that lie `stride` bytes apart."""
        # A low tile takes the whole strip at once, or it would wait on its few accumulators.
        lanes = STRIP if height * STRIP // LANES <= 2 * MATMUL_ROWS - 4 else 2 * LANES
        singles, words = ir.VectorType(F32, lanes), builder.udiv(size, I64(codec.word_inputs))
        to_codes = builder.sub(stride, builder.mul(words, I64(step)))
        with cgutils.for_range(builder, I64(STRIP // lanes)) as panel, cgutils.for_range(builder, groups) as loop:
            column, group = builder.mul(panel.index, I64(lanes)), builder.add(first, builder.mul(loop.index, stride))
            codes, zeros, sums = builder.add(group, to_codes), None, Sums(builder, rows, height, 1, singles)
            if precision == OFFSET_INT4:
                stored = emit_load(
                    builder, builder.add(codes, builder.sub(column, I64(STRIP))), ir.VectorType(I8, lanes)
                )
                zeros = builder.zext(stored, ir.VectorType(I32, lanes))
            emit_prefetch(builder, builder.add(group, I64(_PREFETCH_BYTES)))
            with cgutils.for_range(builder, words) as word:
                line = offset(builder, codes, word.index, step)
                for ahead in range(_PREFETCH_BYTES, _PREFETCH_BYTES + step, 64):
                    emit_prefetch(builder, builder.add(line, I64(ahead)))
                address = offset(builder, line, column, codec.word_bytes)
                at = offset(builder, builder.mul(loop.index, size), word.index, codec.word_inputs)
                for index in range(codec.word_inputs):
                    sums.add(builder.add(at, I64(index)), [codec.decode(builder, address, lanes, index, zeros)])
            scales = _load_scales(builder, group, column, scale_type, lanes)
            for row, (partial,) in enumerate(sums.sums):
                total = offset(builder, offset(builder, out, row, 4 * STRIP), column, 4)
                emit_store(
                    builder, total, emit_fma(builder, builder.load(partial), scales, emit_load(builder, total, singles))
                )

    return make_tile(emit, MATMUL_ROWS)


signed_int4_tile, offset_int4_tile, e2m1_tile, e4m3_tile = map(_quantized_tile, CODECS)
