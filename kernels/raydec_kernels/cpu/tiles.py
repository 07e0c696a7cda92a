"""The inner loops of matmul and attention, as LLVM IR.

A tile broadcasts one activation from each of a few rows and multiplies it into vectors of outputs.
Each output has one accumulator and is summed in index order, so its bits don't depend on the tile's
height. `rows` is the address of an array of row addresses.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from raydec_kernels.cpu.isa import ATTENTION_ROWS, ATTENTION_SPAN, LANES, MATMUL_ROWS, WIDENS_FLOAT16
from raydec_kernels.cpu.memory import F32, I32, I64, emit_prefetch
from raydec_kernels.cpu.simd import VECTOR, WIDTH, constant, emit_fma, emit_load, emit_splat, emit_store
from raydec_kernels.interface import PAGE_SIZE

BFLOAT16, FLOAT16, FLOAT32 = range(3)
STRIP = 2 * WIDTH  # columns of a packed matrix that one task computes
PANELS = WIDTH // LANES  # of a strip of floats
BLOCK_PAGES = 4
BLOCK = BLOCK_PAGES * PAGE_SIZE  # keys between two steps of the running softmax
assert PAGE_SIZE == WIDTH, "a page of keys is one vector wide"

_NATIVE = ir.VectorType(F32, LANES)


def offset(builder: Any, address: Any, index: Any, size: int) -> Any:
    return builder.add(address, builder.mul(I64(index) if isinstance(index, int) else index, I64(size)))


def _addresses(builder: Any, array: Any, count: int) -> list[Any]:
    return [emit_load(builder, offset(builder, array, index, 8), I64) for index in range(count)]


class Sums:
    """height x span accumulators, which LLVM keeps in registers."""

    def __init__(self, builder: Any, rows: Any, height: int, span: int, kind: Any) -> None:
        self.builder, self.kind = builder, kind
        self.rows = _addresses(builder, rows, height)
        zero = constant(kind, 0.0)
        self.sums = [[cgutils.alloca_once_value(builder, zero) for _ in range(span)] for _ in self.rows]

    def add(self, index: Any, vectors: list[Any]) -> None:
        builder = self.builder
        for row, sums in zip(self.rows, self.sums, strict=True):
            element = builder.gep(builder.inttoptr(row, F32.as_pointer()), [index])
            factor = emit_splat(builder, builder.load(element), self.kind.count)
            for vector, total in zip(vectors, sums, strict=True):
                builder.store(emit_fma(builder, factor, vector, builder.load(total)), total)

    def write(self, out: Any, row_floats: int) -> None:
        for row, sums in enumerate(self.sums):
            for column, total in enumerate(sums):
                address = offset(self.builder, out, row * row_floats + column * WIDTH, 4)
                emit_store(self.builder, address, self.builder.load(total))


def make_tile(emit: Callable[..., None], tallest: int) -> Any:
    """`tile(height, (integers))`, with one unrolled copy of `emit` for each height."""

    @intrinsic
    def tile(_: Any, height: Any, arguments: Any) -> Any:
        def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
            unpacked = cgutils.unpack_tuple(builder, values[1])
            end = builder.append_basic_block()
            switch = builder.switch(values[0], end)
            for rows in range(1, tallest + 1):
                case = builder.append_basic_block()
                switch.add_case(I64(rows), case)
                builder.position_at_end(case)
                emit(builder, rows, *unpacked)
                builder.branch(end)
            builder.position_at_end(end)
            return context.get_dummy_value()

        return types.void(types.int64, types.UniTuple(types.int64, len(arguments))), lower

    return tile


def _widen(builder: Any, address: Any, precision: int) -> list[Any]:
    """One input's weights for a panel's two groups of LANES columns."""
    if precision == BFLOAT16:  # a 32-bit lane holds a weight of each group
        kind = ir.VectorType(I32, LANES)
        pairs = emit_load(builder, address, kind)
        both = builder.shl(pairs, constant(kind, 16)), builder.and_(pairs, constant(kind, -(1 << 16)))
        return [builder.bitcast(bits, _NATIVE) for bits in both]
    if precision == FLOAT16 and WIDENS_FLOAT16:
        kind = ir.VectorType(ir.HalfType(), LANES)
        groups = [emit_load(builder, offset(builder, address, group, 2 * LANES), kind) for group in (0, 1)]
        return [builder.fpext(group, _NATIVE) for group in groups]
    return [emit_load(builder, offset(builder, address, group, 4 * LANES), _NATIVE) for group in (0, 1)]


def _weight_tile(precision: int) -> Any:
    step = 2 * LANES * (4 if precision == FLOAT32 else 2)

    def emit(builder: Any, height: int, rows: Any, panel: Any, depth: Any, out: Any, ahead: Any, pace: Any) -> None:
        """out[height, STRIP], prefetching from `ahead` onwards by `pace` bytes an input."""
        sums = Sums(builder, rows, height, 2, _NATIVE)
        with cgutils.for_range(builder, depth) as loop:
            emit_prefetch(builder, builder.add(ahead, builder.mul(loop.index, pace)), 2)
            sums.add(loop.index, _widen(builder, offset(builder, panel, loop.index, step), precision))
        sums.write(out, STRIP)

    return make_tile(emit, MATMUL_ROWS)


def _emit_scores(builder: Any, height: int, rows: Any, pages: Any, depth: Any, out: Any, ahead: Any) -> None:
    """out[height, BLOCK] from ATTENTION_SPAN pages of keys [D, PAGE_SIZE], prefetching as many pages."""
    sums = Sums(builder, rows, height, ATTENTION_SPAN, VECTOR)
    keys, later = _addresses(builder, pages, ATTENTION_SPAN), _addresses(builder, ahead, ATTENTION_SPAN)
    with cgutils.for_range(builder, depth) as loop:
        for page in later:
            emit_prefetch(builder, offset(builder, page, loop.index, 4 * WIDTH), 2)
        sums.add(loop.index, [emit_load(builder, offset(builder, k, loop.index, 4 * WIDTH), VECTOR) for k in keys])
    sums.write(out, BLOCK)


def _value_tile(span: int) -> Any:
    def emit(
        builder: Any, height: int, rows: Any, pages: Any, first: Any, end: Any, column: Any, stride: Any, out: Any,
        ahead: Any,
    ) -> None:  # fmt: skip
        """out[height, BLOCK]: `span` vectors, `column` bytes into each of the block's values from `first` to `end`."""
        sums = Sums(builder, rows, height, span, VECTOR)
        with cgutils.for_range(builder, end, start=first) as loop:
            page = builder.lshr(loop.index, I64(PAGE_SIZE.bit_length() - 1))
            within = builder.add(builder.mul(builder.and_(loop.index, I64(PAGE_SIZE - 1)), stride), column)
            value, later = (
                builder.add(emit_load(builder, offset(builder, table, page, 8), I64), within)
                for table in (pages, ahead)
            )
            for part in range(span):
                emit_prefetch(builder, offset(builder, later, part, 4 * WIDTH), 2)
            parts = [emit_load(builder, offset(builder, value, part, 4 * WIDTH), VECTOR) for part in range(span)]
            sums.add(loop.index, parts)
        sums.write(out, BLOCK)

    return make_tile(emit, ATTENTION_ROWS)


bfloat16_tile, float16_tile, float32_tile = map(_weight_tile, (BFLOAT16, FLOAT16, FLOAT32))
score_tile = make_tile(_emit_scores, ATTENTION_ROWS)
wide_value_tile, narrow_value_tile = _value_tile(ATTENTION_SPAN), _value_tile(1)
