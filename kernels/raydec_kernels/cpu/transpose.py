"""Transposes a tile of 32-bit words in registers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from raydec_kernels.cpu.memory import I32, I64, emit_offset
from raydec_kernels.cpu.simd import VEC_BYTES, VEC_SIZE, emit_load, emit_splat, emit_store

_WORDS = ir.VectorType(I32, VEC_SIZE)
_HALF = VEC_SIZE // 2
# Shuffles that interleave the first halves of two vectors, and their second halves.
_INTERLEAVINGS = [_WORDS([first + lane // 2 + lane % 2 * VEC_SIZE for lane in range(VEC_SIZE)]) for first in (0, _HALF)]


@intrinsic
def transpose_tile(_: Any, src_ptr: Any, row_bytes: Any, out_ptr: Any, xor_mask: Any) -> Any:
    """Reads VEC_SIZE rows of as many words, and writes their transpose contiguously, with `xor_mask` applied."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        src, stride, out, mask = values
        rows = [emit_load(builder, builder.add(src, builder.mul(stride, I64(row))), _WORDS) for row in range(VEC_SIZE)]
        for _ in range(VEC_SIZE.bit_length() - 1):  # each round moves one bit of a word's row into its column
            pairs = zip(rows[:_HALF], rows[_HALF:], strict=True)
            rows = [builder.shuffle_vector(*pair, lanes) for pair in pairs for lanes in _INTERLEAVINGS]
        masks = emit_splat(builder, builder.trunc(mask, I32))
        for index, row in enumerate(rows):
            emit_store(builder, emit_offset(builder, out, index, VEC_BYTES), builder.xor(row, masks))
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64, types.int64), emit
