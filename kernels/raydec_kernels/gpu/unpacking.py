"""Dequantises weights inside the matmul, from 16-bit words of codes to the tensor cores' dtype.

A word has four 4-bit fields, or two 8-bit ones. If an output's block of inputs takes n words, word j holds inputs j,
j + n, j + 2n and so on. With 4 bits and BLOCK_K = 128, word 1 holds inputs 1, 33, 65 and 97. So one field of all the
words gives a run of adjacent inputs, and no data has to move between threads.

Plain Triton converts one weight at a time, which is too slow to keep up with memory. So bfloat16 uses inline PTX that
converts two at once. Other dtypes use plain Triton, which is also all that the interpreter can run.
"""

import triton
import triton.language as tl

from raydec_kernels.gpu.elementwise import from_fp4, from_fp8


@triton.constexpr_function
def _unpack_ptx(kind: str, field: int) -> str:
    """Returns PTX that converts one field of the two words in $1 to two bfloat16 values in $0, by moving bits only.

    The results need a correction, which `dequantize` applies. An INT4 code comes out 128 too large. A float keeps its
    own exponent bias, so FP8 comes out 2^120 times too small, and FP4 2^126 times. `lop3` with 0xEA is (a & b) | c.
    """
    if kind == "int4":  # 0x4300 is 128.0, whose last mantissa bit is worth 1
        steps = f"shr.b32 a, $1, {4 * field}; lop3.b32 $0, a, 0x000F000F, 0x43004300, 0xEA;"
    elif kind == "fp8":  # `a` supplies the sign, and `b` the exponent and mantissa
        steps = f"shl.b32 a, $1, {8 - 8 * field}; shr.b32 b, a, 4; and.b32 a, a, 0x80008000;"
        steps += " lop3.b32 $0, b, 0x07F007F0, a, 0xEA;"
    else:  # the multiplication makes two shifted copies of the code: one supplies the sign, and the other the rest
        byte_shift = field // 2 * 8
        nibble_shift = field % 2 * 4
        steps = f"shr.b32 a, $1, {byte_shift}; and.b32 a, a, {0xF000F << nibble_shift};"
        steps += f" mul.lo.u32 a, a, {0x1040 >> nibble_shift}; and.b32 $0, a, 0x81C081C0;"
    return f"{{ .reg .b32 a, b; {steps} }}"


@triton.jit
def _unpack_field(words: tl.tensor, FIELD: tl.constexpr, KIND: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    if KIND == "int8":  # bfloat16 has no room for a code of 8 bits under a fixed exponent, so there is no PTX for it
        values = ((words >> 8 * FIELD & 255) - 128).to(DTYPE)
    elif DTYPE == tl.bfloat16:
        values = tl.inline_asm_elementwise(_unpack_ptx(KIND, FIELD), "=r,r", [words], tl.bfloat16, is_pure=True, pack=2)
    elif KIND == "fp8":
        values = from_fp8((words >> 8 * FIELD).to(tl.uint8)).to(DTYPE)
    elif KIND == "int4":
        values = ((words >> 4 * FIELD & 15) + 128).to(DTYPE)  # 128 too large, to match the PTX
    else:
        values = from_fp4(words >> 4 * FIELD & 15).to(DTYPE)
    return values


@triton.jit
def _unpack(words: tl.tensor, KIND: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Converts [BLOCK_N, words] to [BLOCK_N, BLOCK_K], by unpacking each field and concatenating the results."""
    if KIND == "fp8" or KIND == "int8":
        both = tl.join(_unpack_field(words, 0, KIND, DTYPE), _unpack_field(words, 1, KIND, DTYPE))
        fields = tl.permute(both, (0, 2, 1))
    else:
        even = tl.join(_unpack_field(words, 0, KIND, DTYPE), _unpack_field(words, 2, KIND, DTYPE))
        odd = tl.join(_unpack_field(words, 1, KIND, DTYPE), _unpack_field(words, 3, KIND, DTYPE))
        fields = tl.permute(tl.join(even, odd), (0, 2, 3, 1))
    return tl.reshape(fields, (words.shape[0], fields.numel // words.shape[0]))


@triton.jit
def _expand_groups(by_group: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    """Repeats each group's value for all its inputs: [BLOCK_N, groups] to [BLOCK_N, BLOCK_K]."""
    BLOCK_N: tl.constexpr = by_group.shape[0]
    NUM_GROUPS: tl.constexpr = by_group.shape[1]
    repeated = tl.broadcast_to(by_group[:, :, None], (BLOCK_N, NUM_GROUPS, BLOCK_K // NUM_GROUPS))
    return tl.reshape(repeated, (BLOCK_N, BLOCK_K))


@triton.jit
def _mul(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Returns a * b. bfloat16 takes two elements per instruction, as fma(a, b, -0.0)."""
    if a.dtype == tl.bfloat16:
        PTX: tl.constexpr = "{ .reg .b32 c; mov.b32 c, 0x80008000; fma.rn.bf16x2 $0, $1, $2, c; }"
        product = tl.inline_asm_elementwise(PTX, "=r,r,r", [a, b], tl.bfloat16, is_pure=True, pack=2)
    else:
        product = a * b
    return product


@triton.jit
def _add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Returns a + b. bfloat16 takes two elements per instruction, as fma(a, 1.0, b)."""
    if a.dtype == tl.bfloat16:
        PTX: tl.constexpr = "{ .reg .b32 c; mov.b32 c, 0x3F803F80; fma.rn.bf16x2 $0, $1, c, $2; }"
        total = tl.inline_asm_elementwise(PTX, "=r,r,r", [a, b], tl.bfloat16, is_pure=True, pack=2)
    else:
        total = a + b
    return total


@triton.jit
def dequantize(
    words: tl.tensor, scales: tl.tensor, zero_points: tl.tensor, KIND: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Returns one tile of weights [BLOCK_N, BLOCK_K], with everything applied but the row scales.

    `scales` and `zero_points` are [BLOCK_N, groups] as `packing.py` stores them, or None.
    """
    weights = _unpack(words, KIND, DTYPE)
    BLOCK_K: tl.constexpr = weights.shape[1]
    if zero_points is not None:
        weights = _add(weights, _expand_groups((-128.0 - zero_points).to(DTYPE), BLOCK_K))
    elif KIND == "int4":
        weights = _add(weights, tl.full(weights.shape, -136.0, DTYPE))  # 128, and the default zero point of 8
    if KIND == "fp4":  # widen the scale's byte to bfloat16, and fold the PTX's correction into its exponent
        EXPONENT_OFFSET: tl.constexpr = 127 - 31 + (126 if DTYPE == tl.bfloat16 else 0)
        scales = (scales.to(tl.int16) * 16 + (EXPONENT_OFFSET << 7)).to(tl.bfloat16, bitcast=True)
    if scales is None:  # FP8 with only row scales
        if DTYPE == tl.bfloat16:
            weights = _mul(weights, tl.full(weights.shape, 2.0**120, DTYPE))
    else:
        if KIND == "fp8" and DTYPE == tl.bfloat16:
            scales = scales.to(tl.float32) * 2.0**120
        weights = _mul(weights, _expand_groups(scales.to(DTYPE), BLOCK_K))
    return weights
