"""Turns 16-bit words of quantised codes into the tensor cores' type.

A row's word j holds inputs j, j + n, j + 2n ... of a block, for n words. So each field is a run of neighbours, and
nothing moves between threads. Plain Triton converts a weight at a time, at a fraction of the memory's speed, so
bfloat16 has assembly that works on two at once. The interpreter can run only the plain form.
"""

import triton
import triton.language as tl

from raydec_kernels.gpu.formats import from_fp4, from_fp8


@triton.constexpr_function
def _assembly(kind: str, field: int) -> str:
    """From words ($1) to bfloat16 ($0), by moving bits alone.

    An integer comes out 128 too large. A float keeps its exponent's small bias, which its scale makes up for.
    """
    if kind == "int4":
        steps = f"shr.b32 a, $1, {4 * field}; lop3.b32 $0, a, 0x000F000F, 0x43004300, 0xEA;"
    elif kind == "fp8":
        steps = f"shl.b32 a, $1, {8 - 8 * field}; shr.b32 b, a, 4; and.b32 a, a, 0x80008000;"
        steps += " lop3.b32 $0, b, 0x07F007F0, a, 0xEA;"
    else:  # the product has two copies of a code: one gives the sign, and the other the rest
        steps = f"shr.b32 a, $1, {field // 2 * 8}; and.b32 a, a, {0xF000F << field % 2 * 4};"
        steps += f" mul.lo.u32 a, a, {0x1040 >> field % 2 * 4}; and.b32 $0, a, 0x81C081C0;"
    return f"{{ .reg .b32 a, b; {steps} }}"


@triton.jit
def _field(words: tl.tensor, FIELD: tl.constexpr, KIND: tl.constexpr, DOT: tl.constexpr) -> tl.tensor:
    if DOT == tl.bfloat16:
        values = tl.inline_asm_elementwise(_assembly(KIND, FIELD), "=r,r", [words], tl.bfloat16, True, 2)
    elif KIND == "fp8":
        values = from_fp8((words >> 8 * FIELD).to(tl.uint8)).to(DOT)
    elif KIND == "int4":
        values = ((words >> 4 * FIELD & 15) + 128).to(DOT)
    else:
        values = from_fp4(words >> 4 * FIELD & 15).to(DOT)
    return values


@triton.jit
def _unpack(words: tl.tensor, KIND: tl.constexpr, DOT: tl.constexpr) -> tl.tensor:
    """[N, words] to [N, inputs]."""
    if KIND == "fp8":
        fields = tl.permute(tl.join(_field(words, 0, KIND, DOT), _field(words, 1, KIND, DOT)), (0, 2, 1))
    else:
        even = tl.join(_field(words, 0, KIND, DOT), _field(words, 2, KIND, DOT))
        odd = tl.join(_field(words, 1, KIND, DOT), _field(words, 3, KIND, DOT))
        fields = tl.permute(tl.join(even, odd), (0, 2, 3, 1))
    return tl.reshape(fields, (words.shape[0], fields.numel // words.shape[0]))


@triton.jit
def _spread(by_group: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """[N, groups] to [N, WIDTH]."""
    height: tl.constexpr = by_group.shape[0]
    groups: tl.constexpr = by_group.shape[1]
    return tl.reshape(tl.broadcast_to(by_group[:, :, None], (height, groups, WIDTH // groups)), (height, WIDTH))


@triton.jit
def _times(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype == tl.bfloat16:
        code: tl.constexpr = "{ .reg .b32 c; mov.b32 c, 0x80008000; fma.rn.bf16x2 $0, $1, $2, c; }"
        product = tl.inline_asm_elementwise(code, "=r,r,r", [a, b], tl.bfloat16, True, 2)
    else:
        product = a * b
    return product


@triton.jit
def _plus(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype == tl.bfloat16:
        code: tl.constexpr = "{ .reg .b32 c; mov.b32 c, 0x3F803F80; fma.rn.bf16x2 $0, $1, c, $2; }"
        total = tl.inline_asm_elementwise(code, "=r,r,r", [a, b], tl.bfloat16, True, 2)
    else:
        total = a + b
    return total


@triton.jit
def dequantize(
    words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, KIND: tl.constexpr, DOT: tl.constexpr
) -> tl.tensor:
    """`scales` and `zeros` are [N, groups], in the forms that `packing` gives them."""
    weights = _unpack(words, KIND, DOT)
    width: tl.constexpr = weights.shape[1]
    if zeros is not None:
        weights = _plus(weights, _spread((-128.0 - zeros).to(DOT), width))
    elif KIND == "int4":
        weights = _plus(weights, tl.full(weights.shape, -136.0, DOT))
    if KIND == "fp4":
        bias: tl.constexpr = 127 - 31 + (126 if DOT == tl.bfloat16 else 0)
        scales = (scales.to(tl.int16) * 16 + (bias << 7)).to(tl.bfloat16, bitcast=True)
    if scales is None:
        if DOT == tl.bfloat16:
            weights = _times(weights, tl.full(weights.shape, 2.0**120, DOT))
    else:
        if KIND == "fp8" and DOT == tl.bfloat16:
            scales = scales.to(tl.float32) * 2.0**120
        weights = _times(weights, _spread(scales.to(DOT), width))
    return weights
