"""Elementwise helpers. Small floats are handled by their bits, since GPUs before sm_89 have no FP8 type."""

import triton
import triton.language as tl


@triton.jit
def from_fp8(codes: tl.tensor) -> tl.tensor:
    """E4M3 bytes as float16, whose exponent's bias is 8 more."""
    moved = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4080  # all but the second copy of the sign
    return moved.to(tl.float16, bitcast=True) * 256.0


@triton.jit
def from_fp4(nibbles: tl.tensor) -> tl.tensor:
    """E2M1 codes as float16."""
    wide = nibbles.to(tl.uint16)
    return ((wide & 8) << 12 | (wide & 7) << 9).to(tl.float16, bitcast=True) * 16384.0


@triton.jit
def to_fp8(values: tl.tensor) -> tl.tensor:
    """The nearest E4M3 byte, with ties to even, and saturating."""
    size, sign = tl.minimum(tl.abs(values), 448.0), (values.to(tl.int32, bitcast=True) >> 24) & 0x80
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15  # the sum's last place is 2^-9
    return (sign | tl.where(size < 0.015625, subnormal, normal)).to(tl.uint8)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(tl.minimum(-x, 80.0)))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(x)))


@triton.jit
def provided(mask: tl.tensor, condition: tl.tensor) -> tl.tensor:
    """`mask & condition` for a scalar condition, which the interpreter can't broadcast."""
    return mask.to(tl.int32) * tl.where(condition, 1, 0) > 0
