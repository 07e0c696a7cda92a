"""Elementwise helpers for Triton kernels. FP8 and FP4 are handled as bits, since GPUs before sm_89 have no FP8 type."""

import triton
import triton.language as tl


@triton.jit
def from_fp8(codes: tl.tensor) -> tl.tensor:
    """Converts E4M3 bytes to float16, by moving their bits into place. float16's exponent bias is 8 larger."""
    bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4080  # clears the second copy of the sign
    return bits.to(tl.float16, bitcast=True) * 256.0


@triton.jit
def from_fp4(codes: tl.tensor) -> tl.tensor:
    """Converts E2M1 codes to float16, by moving their bits into place. float16's exponent bias is 14 larger."""
    wide = codes.to(tl.uint16)
    return ((wide & 8) << 12 | (wide & 7) << 9).to(tl.float16, bitcast=True) * 16384.0


@triton.jit
def to_fp8(values: tl.tensor) -> tl.tensor:
    """Returns the bytes of the nearest E4M3 values. It rounds ties to even, and saturates."""
    magnitude = tl.minimum(tl.abs(values), 448.0)
    sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
    bits = magnitude.to(tl.int32, bitcast=True)
    # Round to 3 of the 23 mantissa bits, and change the exponent's bias from 127 to 7.
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # Below 2^-6, the values are the multiples of 2^-9. Adding 2^14 rounds to one, since that is the sum's last place.
    subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 15
    return (sign | tl.where(magnitude < 0.015625, subnormal, normal)).to(tl.uint8)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(tl.minimum(-x, 80.0)))  # the clamp keeps exp finite


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(x)))


@triton.jit
def and_scalar(mask: tl.tensor, condition: tl.tensor) -> tl.tensor:
    """Returns `mask & condition` for a scalar condition, which Triton's interpreter can't broadcast."""
    return mask.to(tl.int32) * tl.where(condition, 1, 0) > 0
