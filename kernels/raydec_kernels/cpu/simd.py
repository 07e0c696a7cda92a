"""A numba type for a vector of 16 float32 values, and its operations, which are listed at the end of this file.

LLVM splits a vector into as many registers as the CPU needs. Because the vector's size is fixed, a sum across its
lanes has the same order, and so the same bits, on AVX2, AVX-512 and NEON.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

from raydec_kernels.cpu.isa import HAS_FLOAT16_CONVERSION
from raydec_kernels.cpu.memory import F32, F32_BYTES, I8, I16, I32, emit_call, emit_offset

VEC_SIZE = 16  # floats in a logical vector on every ISA; LLVM splits it into registers of `isa.LANES` floats
VEC_BYTES = VEC_SIZE * F32_BYTES
F32_VEC = ir.VectorType(F32, VEC_SIZE)
_I32_VEC = ir.VectorType(I32, VEC_SIZE)

# Adding this to a float32 rounds it to an integer, and leaves that integer in the low bits of the mantissa.
ROUNDING_MAGIC = 1.5 * 2**23
_EXP_MIN_INPUT = -87.0  # below this, exp gives exactly 0 instead of a subnormal
_EXP_MAX_INPUT = 88.0  # larger inputs are clamped to this, so that exp stays finite
_EXP_DEGREE = 7  # of the Taylor polynomial


class VecType(types.Type):
    """The vector's type in numba's type system."""

    def __init__(self) -> None:
        super().__init__("Vec")


@register_model(VecType)
class _VecModel(models.PrimitiveModel):
    """Tells numba to represent a VecType as an LLVM vector."""

    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, F32_VEC)


vec = VecType()


def constant(vector_type: Any, value: float) -> Any:
    """Returns an IR constant with `value` in every lane."""
    return ir.Constant(vector_type, [value] * vector_type.count)


def emit_splat(builder: Any, scalar: Any, lanes: int = VEC_SIZE) -> Any:
    """Broadcasts a scalar to every lane."""
    in_first_lane = builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(in_first_lane, in_first_lane, constant(ir.VectorType(I32, lanes), 0))


def emit_load(builder: Any, address: Any, value_type: Any) -> Any:
    return builder.load(builder.inttoptr(address, value_type.as_pointer()), align=1)


def emit_store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=F32_BYTES)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """Computes a * b + c, fused if the CPU can."""
    return emit_call(builder, f"llvm.fmuladd.v{a.type.count}f32", a.type, a, b, c)


def emit_float16_to_float32(builder: Any, bits: Any) -> Any:
    """Converts a vector of float16 bit patterns, held as int16, to float32.

    The CPU's own conversion is preferred, because it handles subnormals at full speed and a multiplication may not.
    """
    lanes = bits.type.count
    i32_vector = ir.VectorType(I32, lanes)
    f32_vector = ir.VectorType(F32, lanes)
    if HAS_FLOAT16_CONVERSION:
        return builder.fpext(builder.bitcast(bits, ir.VectorType(ir.HalfType(), lanes)), f32_vector)
    # Move the sign, exponent and mantissa to their float32 places, then correct the exponent's bias from 15 to 127.
    shifted = builder.shl(builder.sext(bits, i32_vector), constant(i32_vector, 13))
    too_small = builder.bitcast(builder.and_(shifted, constant(i32_vector, 0x8FFFE000)), f32_vector)
    return builder.fmul(too_small, constant(f32_vector, 2.0**112))


def emit_load_fp8_over_256(builder: Any, address: Any, lanes: int) -> Any:
    """Loads E4M3 values as float32, divided by 256.

    Their bits are moved into a float16, whose exponent bias is 8 larger. That is where the factor comes from.
    """
    i16_vector = ir.VectorType(I16, lanes)
    codes = emit_load(builder, address, ir.VectorType(I8, lanes))
    shifted = builder.shl(builder.sext(codes, i16_vector), constant(i16_vector, 7))
    float16_bits = builder.and_(shifted, constant(i16_vector, 0xBF80))  # clears the second copy of the sign
    return emit_float16_to_float32(builder, float16_bits)


def emit_load_fp8(builder: Any, address: Any, lanes: int = VEC_SIZE) -> Any:
    """Loads E4M3 values as float32."""
    return builder.fmul(emit_load_fp8_over_256(builder, address, lanes), constant(ir.VectorType(F32, lanes), 256.0))


def emit_load_bfloat16(builder: Any, address: Any, lanes: int = VEC_SIZE) -> Any:
    """Loads bfloat16 values as float32."""
    i32_vector = ir.VectorType(I32, lanes)
    widened = builder.zext(emit_load(builder, address, ir.VectorType(I16, lanes)), i32_vector)
    return builder.bitcast(builder.shl(widened, constant(i32_vector, 16)), ir.VectorType(F32, lanes))


def _emit_max(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _emit_min(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


def _emit_exp(builder: Any, x: Any) -> Any:
    """Computes exp(x) as 2^n * exp(r), where x = n * ln(2) + r and |r| <= ln(2) / 2.

    Attention relies on the result being exactly 1 at 0, and exactly 0 at minus infinity.
    """
    zero = constant(F32_VEC, 0.0)
    max_input = constant(F32_VEC, _EXP_MAX_INPUT)
    underflows = builder.fcmp_ordered("<", x, constant(F32_VEC, _EXP_MIN_INPUT))
    x = builder.select(builder.fcmp_ordered(">", x, max_input), max_input, x)
    x = builder.select(underflows, zero, x)
    magic = constant(F32_VEC, ROUNDING_MAGIC)
    n_plus_magic = emit_fma(builder, x, constant(F32_VEC, 1 / math.log(2)), magic)
    n = builder.fsub(n_plus_magic, magic)
    ln2_high = 355 / 512  # ln(2) is subtracted in two parts, and n times this one is exact
    r = emit_fma(builder, n, constant(F32_VEC, -ln2_high), x)
    r = emit_fma(builder, n, constant(F32_VEC, ln2_high - math.log(2)), r)
    exp_r = constant(F32_VEC, 1 / math.factorial(_EXP_DEGREE))
    for power in reversed(range(_EXP_DEGREE)):
        exp_r = emit_fma(builder, exp_r, r, constant(F32_VEC, 1 / math.factorial(power)))
    biased_exponent = builder.add(builder.bitcast(n_plus_magic, _I32_VEC), constant(_I32_VEC, 127))
    two_to_n = builder.bitcast(builder.shl(biased_exponent, constant(_I32_VEC, 23)), F32_VEC)
    return builder.select(underflows, zero, builder.fmul(exp_r, two_to_n))


def _emit_reduce(builder: Any, x: Any, combine: Callable[..., Any]) -> Any:
    """Reduces a vector to a scalar, by repeatedly combining its lower half with its upper half."""
    for half in (8, 4, 2, 1):
        lower = builder.shuffle_vector(x, x, ir.VectorType(I32, half)(list(range(half))))
        upper = builder.shuffle_vector(x, x, ir.VectorType(I32, half)(list(range(half, 2 * half))))
        x = combine(builder, lower, upper)
    return builder.extract_element(x, I32(0))


def _lane_mask_emitter(comparison: str) -> Callable[..., Any]:
    """Returns an emitter that keeps the lanes where `lane index <comparison> count`, and fills the others."""

    def emit(builder: Any, x: Any, count: Any, fill: Any) -> Any:
        limit = emit_splat(builder, builder.trunc(count, I32))
        is_kept = builder.icmp_signed(comparison, _I32_VEC(list(range(VEC_SIZE))), limit)
        return builder.select(is_kept, x, emit_splat(builder, fill))

    return emit


def _emit_if_at_least(builder: Any, x: Any, threshold: Any, value: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">=", x, threshold), value, constant(F32_VEC, 0.0))


def _emit_load_at(builder: Any, address: Any, index: Any) -> Any:
    return emit_load(builder, emit_offset(builder, address, index, F32_BYTES), F32_VEC)


def _emit_store_at(builder: Any, address: Any, index: Any, x: Any) -> None:
    emit_store(builder, emit_offset(builder, address, index, F32_BYTES), x)


def _operation(signature: Any, emit: Callable[..., Any]) -> Any:
    """Wraps `emit(builder, *arguments)` as an intrinsic that compiled code can call."""

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        result = emit(builder, *values)
        return context.get_dummy_value() if result is None else result

    # numba reads an intrinsic's arity from the parameters of its typing function.
    typing_functions: dict[int, Callable[..., Any]] = {
        1: lambda _, a: (signature, lower),
        2: lambda _, a, b: (signature, lower),
        3: lambda _, a, b, c: (signature, lower),
    }
    return intrinsic(typing_functions[len(signature.args)])


def _overload_operator(python_operator: Any, emit: Callable[..., Any]) -> None:
    operation = _operation(vec(vec, vec), emit)

    @overload(python_operator)
    def _(a, b):  # type: ignore[no-untyped-def]  # numba requires exactly the lambda's signature
        return (lambda a, b: operation(a, b)) if a == b == vec else None


_overload_operator(operator.add, ir.IRBuilder.fadd)
_overload_operator(operator.sub, ir.IRBuilder.fsub)
_overload_operator(operator.mul, ir.IRBuilder.fmul)
_overload_operator(operator.truediv, ir.IRBuilder.fdiv)

# load(ptr, index) and store(ptr, index, x) count `index` in floats. The other loads read 16 values at an address.
load = _operation(vec(types.int64, types.int64), _emit_load_at)
store = _operation(types.void(types.int64, types.int64, vec), _emit_store_at)
load_fp8 = _operation(vec(types.int64), emit_load_fp8)
load_bfloat16 = _operation(vec(types.int64), emit_load_bfloat16)
splat = _operation(vec(types.float32), emit_splat)
fma = _operation(vec(vec, vec, vec), emit_fma)
maximum = _operation(vec(vec, vec), _emit_max)
minimum = _operation(vec(vec, vec), _emit_min)
exp = _operation(vec(vec), _emit_exp)
reduce_sum = _operation(types.float32(vec), lambda builder, x: _emit_reduce(builder, x, ir.IRBuilder.fadd))
reduce_max = _operation(types.float32(vec), lambda builder, x: _emit_reduce(builder, x, _emit_max))
first_lane = _operation(types.float32(vec), lambda builder, x: builder.extract_element(x, I32(0)))
# keep_first(x, n, fill) replaces all but the first n lanes with `fill`. drop_first(x, n, fill) replaces the first n.
keep_first = _operation(vec(vec, types.int64, types.float32), _lane_mask_emitter("<"))
drop_first = _operation(vec(vec, types.int64, types.float32), _lane_mask_emitter(">="))
# if_at_least(x, threshold, value) is `value` in the lanes where x >= threshold, and 0 in the others.
if_at_least = _operation(vec(vec, vec, vec), _emit_if_at_least)
