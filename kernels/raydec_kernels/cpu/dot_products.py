"""Each instruction set's dot products of bytes and of bfloat16 pairs, as LLVM IR.

Both work on one register of 32-bit lanes. A lane holds four bytes or two bfloat16 values, which are multiplied by those
in the same lane of the other operand and summed. A CPU without the instruction gets plain IR, whose result
differs only in that `vdpbf16ps` flushes subnormals to zero.
"""

from typing import Any

from llvmlite import ir

from raydec_kernels.cpu.isa import HAS_BFLOAT16_DOT, INTEGER_DOT, IS_ARM, LANES
from raydec_kernels.cpu.memory import F32, I8, I16, I32, emit_call
from raydec_kernels.cpu.simd import constant, emit_fma

I8_REGISTER = ir.VectorType(I8, 4 * LANES)
I16_REGISTER = ir.VectorType(I16, 2 * LANES)
I32_REGISTER = ir.VectorType(I32, LANES)
F32_REGISTER = ir.VectorType(F32, LANES)
_LANE_BYTES = 4
_REGISTER_BITS = 32 * LANES
_SHUFFLE_TABLE_BYTES = 16  # a byte shuffle looks up within 128 bits, however wide the register is

# x86's multiply-adds: unsigned by signed bytes into 16 bits, and 16-bit integers into 32.
_PMADDUBSW = "llvm.x86.avx512.pmaddubs.w.512" if LANES == 16 else "llvm.x86.avx2.pmadd.ub.sw"
_PMADDWD = "llvm.x86.avx512.pmaddw.d.512" if LANES == 16 else "llvm.x86.avx2.pmadd.wd"
_BYTE_SHUFFLES = {16: "llvm.x86.avx512.pshuf.b.512", 8: "llvm.x86.avx2.pshuf.b"}  # by LANES


def _emit_add_pairs(builder: Any, x: Any) -> Any:
    """Adds each even lane to the odd lane after it, which halves the number of lanes."""
    half = x.type.count // 2
    even = builder.shuffle_vector(x, x, ir.VectorType(I32, half)(list(range(0, 2 * half, 2))))
    odd = builder.shuffle_vector(x, x, ir.VectorType(I32, half)(list(range(1, 2 * half, 2))))
    return builder.add(even, odd)


def _emit_widen_pairs(builder: Any, pairs: Any) -> Any:
    return emit_call(builder, _PMADDWD, I32_REGISTER, pairs, constant(I16_REGISTER, 1))


class ByteDotProduct:
    """Emits exact sums of products of weights and activations. A running sum is a register of int32.

    Activations are signed bytes. Weights are unsigned, except that Arm's `sdot` reads them as signed, which is the
    same below 128. Two adjacent products must fit in 16 bits.

    `halves_fit_16_bits` promises that the final sum over every lane's first two bytes fits too, and likewise over its
    last two. x86 without VNNI then keeps those two sums in the halves of a lane, which saves an instruction a step.
    """

    def __init__(self, builder: Any, halves_fit_16_bits: bool) -> None:
        self._builder = builder
        self._in_halves = halves_fit_16_bits and INTEGER_DOT == "pmaddubsw"

    def emit_start(self, activations: Any, factor: int) -> Any:
        """Returns one lane of a running sum that holds `factor` times the sum of a vector of activations, as int32."""
        builder = self._builder
        count = activations.type.count
        if not self._in_halves:
            return builder.mul(emit_call(builder, f"llvm.vector.reduce.add.v{count}i32", I32, activations), I32(factor))
        sums = activations
        while sums.type.count > _LANE_BYTES:
            half = sums.type.count // 2
            lower = builder.shuffle_vector(sums, sums, ir.VectorType(I32, half)(list(range(half))))
            upper = builder.shuffle_vector(sums, sums, ir.VectorType(I32, half)(list(range(half, 2 * half))))
            sums = builder.add(lower, upper)
        halves = builder.trunc(_emit_add_pairs(builder, sums), ir.VectorType(I16, 2))
        return builder.bitcast(builder.mul(halves, constant(halves.type, factor)), I32)

    def emit_multiply(self, running_sum: Any, factors: Any) -> Any:
        """Multiplies each lane of a running sum by a small positive integer."""
        builder = self._builder
        if not self._in_halves:
            return builder.mul(running_sum, factors)
        in_both_halves = builder.or_(factors, builder.shl(factors, constant(I32_REGISTER, 16)))
        product = builder.mul(builder.bitcast(running_sum, I16_REGISTER), builder.bitcast(in_both_halves, I16_REGISTER))
        return builder.bitcast(product, I32_REGISTER)

    def emit_add(self, running_sum: Any, weights: Any, activations: Any) -> Any:
        """Adds the products of two registers of bytes, four to a lane."""
        builder = self._builder
        if INTEGER_DOT == "vnni":
            operands = [builder.bitcast(each, I32_REGISTER) for each in (weights, activations)]
            name = f"llvm.x86.avx512.vpdpbusd.{_REGISTER_BITS}"
            return emit_call(builder, name, I32_REGISTER, running_sum, *operands)
        if INTEGER_DOT == "sdot":
            name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
            return emit_call(builder, name, I32_REGISTER, running_sum, weights, activations)
        if INTEGER_DOT == "pmaddubsw":
            pairs = emit_call(builder, _PMADDUBSW, I16_REGISTER, weights, activations)
            if self._in_halves:
                return builder.bitcast(builder.add(builder.bitcast(running_sum, I16_REGISTER), pairs), I32_REGISTER)
            return builder.add(running_sum, _emit_widen_pairs(builder, pairs))
        wide = ir.VectorType(I16, I8_REGISTER.count)
        products = builder.mul(builder.zext(weights, wide), builder.sext(activations, wide))
        pairs = builder.sext(_emit_add_pairs(builder, products), ir.VectorType(I32, I16_REGISTER.count))
        return builder.add(running_sum, _emit_add_pairs(builder, pairs))

    def emit_result(self, running_sum: Any) -> Any:
        if not self._in_halves:
            return running_sum
        return _emit_widen_pairs(self._builder, self._builder.bitcast(running_sum, I16_REGISTER))


def emit_lookup(builder: Any, table: list[int], indices: Any) -> Any:
    """Replaces each byte of `indices`, which must be below 16, with that entry of `table`."""
    tables = I8_REGISTER(table * (I8_REGISTER.count // _SHUFFLE_TABLE_BYTES))
    if INTEGER_DOT in ("vnni", "pmaddubsw"):
        return emit_call(builder, _BYTE_SHUFFLES[LANES], I8_REGISTER, tables, indices)
    if IS_ARM:
        return emit_call(builder, "llvm.aarch64.neon.tbl1.v16i8", I8_REGISTER, tables, indices)
    result = I8_REGISTER(ir.Undefined)
    for lane in map(I32, range(I8_REGISTER.count)):
        entry = builder.extract_element(tables, builder.extract_element(indices, lane))
        result = builder.insert_element(result, entry, lane)
    return result


def emit_widen_bfloat16_pairs(builder: Any, pairs: Any) -> list[Any]:
    """Returns the first and the second value of every pair, as float32. `pairs` is a vector of int32."""
    first = builder.shl(pairs, constant(pairs.type, 16))
    second = builder.and_(pairs, constant(pairs.type, -(1 << 16)))
    return [builder.bitcast(bits, ir.VectorType(F32, pairs.type.count)) for bits in (first, second)]


class _BfloatType(ir.Type):
    """LLVM's `bfloat`, for which llvmlite has no class."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BfloatType)

    def __hash__(self) -> int:
        return hash(_BfloatType)


def emit_bfloat16_dot(builder: Any, a: Any, b: Any, total: Any) -> Any:
    """Adds the products of the pairs in `a` and `b` to `total`, the second first, as x86's `vdpbf16ps` does."""
    if HAS_BFLOAT16_DOT:
        operands = [builder.bitcast(each, ir.VectorType(_BfloatType(), 2 * LANES)) for each in (a, b)]
        return emit_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", F32_REGISTER, total, *operands)
    a_first, a_second = emit_widen_bfloat16_pairs(builder, a)
    b_first, b_second = emit_widen_bfloat16_pairs(builder, b)
    return emit_fma(builder, a_first, b_first, emit_fma(builder, a_second, b_second, total))
