"""A numba type for 16 float32 lanes.

LLVM splits it into as many registers as the CPU needs, so sums across lanes have the same order, and
the same bits, on AVX2, AVX-512 and NEON.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

from raydec_kernels.cpu.isa import WIDENS_FLOAT16
from raydec_kernels.cpu.memory import F32, I8, I16, I32, I64, emit_call

WIDTH = 16
VECTOR = ir.VectorType(F32, WIDTH)
_INTEGERS = ir.VectorType(I32, WIDTH)


class VecType(types.Type):
    def __init__(self) -> None:
        super().__init__("Vec")


@register_model(VecType)
class _VecModel(models.PrimitiveModel):
    def __init__(self, manager: Any, front_type: Any) -> None:
        super().__init__(manager, front_type, VECTOR)


vec = VecType()


def constant(kind: Any, value: float) -> Any:
    return ir.Constant(kind, [value] * kind.count)


def emit_splat(builder: Any, scalar: Any, lanes: int = WIDTH) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(single, single, constant(ir.VectorType(I32, lanes), 0))


def emit_load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def emit_store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=4)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return emit_call(builder, f"llvm.fmuladd.v{a.type.count}f32", a.type, a, b, c)


def emit_widen_halves(builder: Any, bits: Any) -> Any:
    """From float16's bits. The hardware's conversion takes subnormals at full speed, which arithmetic may not."""
    integers, halves, singles = (ir.VectorType(kind, bits.type.count) for kind in (I32, ir.HalfType(), F32))
    if WIDENS_FLOAT16:
        return builder.fpext(builder.bitcast(bits, halves), singles)
    moved = builder.shl(builder.sext(bits, integers), constant(integers, 13))
    small = builder.bitcast(builder.and_(moved, constant(integers, 0x8FFFE000)), singles)
    return builder.fmul(small, constant(singles, 2.0**112))


def emit_load_fp8(builder: Any, address: Any, lanes: int) -> Any:
    """E4M3 values over 256: moved into a float16, whose exponent's bias is 8 more."""
    shorts = ir.VectorType(I16, lanes)
    moved = builder.shl(
        builder.sext(emit_load(builder, address, ir.VectorType(I8, lanes)), shorts), constant(shorts, 7)
    )
    return emit_widen_halves(builder, builder.and_(moved, constant(shorts, 0xBF80)))


def _emit_max(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _emit_exp(builder: Any, x: Any) -> Any:
    """2^n times a Taylor series on |r| <= ln(2) / 2. Exactly 1 at 0, and exactly 0 below -87."""
    vanishes = builder.fcmp_ordered("<", x, constant(VECTOR, -87.0))
    x = builder.select(builder.fcmp_ordered(">", x, constant(VECTOR, 88.0)), constant(VECTOR, 88.0), x)
    x = builder.select(vanishes, constant(VECTOR, 0.0), x)
    rounder = constant(VECTOR, 1.5 * 2**23)  # adding it leaves round(y) in the low mantissa bits
    shifted = emit_fma(builder, x, constant(VECTOR, 1 / math.log(2)), rounder)
    n = builder.fsub(shifted, rounder)
    coarse = 355 / 512  # ln 2 in two parts, the first exact when multiplied by n
    r = emit_fma(builder, n, constant(VECTOR, -coarse), x)
    r = emit_fma(builder, n, constant(VECTOR, coarse - math.log(2)), r)
    series = constant(VECTOR, 1 / math.factorial(7))
    for power in reversed(range(7)):
        series = emit_fma(builder, series, r, constant(VECTOR, 1 / math.factorial(power)))
    exponent = builder.add(builder.bitcast(shifted, _INTEGERS), constant(_INTEGERS, 127))
    two_to_n = builder.bitcast(builder.shl(exponent, constant(_INTEGERS, 23)), VECTOR)
    return builder.select(vanishes, constant(VECTOR, 0.0), builder.fmul(series, two_to_n))


def _emit_fold(builder: Any, x: Any, combine: Callable[..., Any]) -> Any:
    for half in (8, 4, 2, 1):
        low, high = (ir.VectorType(I32, half)(list(range(at, at + half))) for at in (0, half))
        x = combine(builder, builder.shuffle_vector(x, x, low), builder.shuffle_vector(x, x, high))
    return builder.extract_element(x, I32(0))


def _emit_keep(comparison: str) -> Callable[..., Any]:
    def emit(builder: Any, x: Any, count: Any, filler: Any) -> Any:
        limit = emit_splat(builder, builder.trunc(count, I32))
        kept = builder.icmp_signed(comparison, _INTEGERS(list(range(WIDTH))), limit)
        return builder.select(kept, x, emit_splat(builder, filler))

    return emit


def _emit_if_at_least(builder: Any, x: Any, floor: Any, value: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">=", x, floor), value, constant(VECTOR, 0.0))


def _at(builder: Any, address: Any, index: Any) -> Any:
    return builder.add(address, builder.mul(index, I64(4)))


def _operation(signature: Any, emit: Callable[..., Any]) -> Any:
    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        result = emit(builder, *values)
        return context.get_dummy_value() if result is None else result

    typers: list[Callable[..., Any]] = [
        lambda _, a: (signature, lower),
        lambda _, a, b: (signature, lower),
        lambda _, a, b, c: (signature, lower),
    ]
    return intrinsic(typers[len(signature.args) - 1])


_int, _float = types.int64, types.float32
# load(address, index) and store(address, index, x) count the index in floats.
load = _operation(vec(_int, _int), lambda b, address, i: emit_load(b, _at(b, address, i), VECTOR))
store = _operation(types.void(_int, _int, vec), lambda b, address, i, x: emit_store(b, _at(b, address, i), x))
splat = _operation(vec(_float), emit_splat)
fma = _operation(vec(vec, vec, vec), emit_fma)
maximum = _operation(vec(vec, vec), _emit_max)
exp = _operation(vec(vec), _emit_exp)
lane_sum = _operation(_float(vec), lambda b, x: _emit_fold(b, x, ir.IRBuilder.fadd))
lane_max = _operation(_float(vec), lambda b, x: _emit_fold(b, x, _emit_max))
first_lane = _operation(_float(vec), lambda b, x: b.extract_element(x, I32(0)))
keep_first = _operation(vec(vec, _int, _float), _emit_keep("<"))  # later lanes become the filler
drop_first = _operation(vec(vec, _int, _float), _emit_keep(">="))
minimum = _operation(vec(vec, vec), lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), x, y))
load_fp8 = _operation(vec(_int), lambda b, address: b.fmul(emit_load_fp8(b, address, WIDTH), constant(VECTOR, 256.0)))
if_at_least = _operation(vec(vec, vec, vec), _emit_if_at_least)  # value where x >= floor, else 0


def _define(symbol: Any, emit: Callable[..., Any]) -> None:
    operation = _operation(vec(vec, vec), emit)

    @overload(symbol)
    def _(a, b):  # type: ignore[no-untyped-def]  # numba wants the lambda's exact signature
        return (lambda a, b: operation(a, b)) if a == b == vec else None


_define(operator.add, ir.IRBuilder.fadd)
_define(operator.sub, ir.IRBuilder.fsub)
_define(operator.mul, ir.IRBuilder.fmul)
_define(operator.truediv, ir.IRBuilder.fdiv)
