"""Raw memory access for compiled kernels.

Kernels take addresses instead of arrays, because numba takes longer to unbox an array than a small kernel takes to
run. `kernels.py` checks a tensor's dtype and contiguity before it passes the address.

A name that ends in `_ptr` is a byte address, held in an integer, and 0 means "absent". So `x_ptr + F32_BYTES * i` is
the address of float i, and `as_f32(x_ptr)[i]` reads or writes it. Throughout this package, a function named `emit_*`
runs at compile time and appends LLVM IR to `builder`.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
F32 = ir.FloatType()
F32_BYTES = 4
BF16_BYTES = 2
I64_BYTES = 8  # also the size of an address
CACHE_LINE_BYTES = 64
# Values of llvm.prefetch's locality argument.
PREFETCH_TO_L1 = 3
PREFETCH_TO_L2 = 2


def emit_call(builder: Any, name: str, result_type: Any, *arguments: Any) -> Any:
    """Calls an LLVM intrinsic or a C library function by name."""
    signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def emit_offset(builder: Any, base: Any, index: Any, stride: int) -> Any:
    """Computes base + index * stride, where `index` is an IR value or a Python integer."""
    return builder.add(base, builder.mul(I64(index) if isinstance(index, int) else index, I64(stride)))


def emit_prefetch(builder: Any, address: Any, locality: int) -> None:
    """Prefetches one cache line for reading. An invalid address is harmless."""
    pointer = builder.inttoptr(address, I8.as_pointer())
    for_reading = I32(0)
    data_cache = I32(1)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, for_reading, I32(locality), data_cache)


def _pointer_cast(element_type: Any) -> Any:
    """Returns an intrinsic that casts an address to a pointer, which compiled code can index as C does."""
    pointer_type = types.CPointer(element_type)

    @intrinsic
    def cast(_: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(pointer_type))

        return pointer_type(types.int64), emit

    return cast


as_f32 = _pointer_cast(types.float32)
as_i64 = _pointer_cast(types.int64)
as_i32 = _pointer_cast(types.int32)
as_i16 = _pointer_cast(types.int16)
as_u8 = _pointer_cast(types.uint8)


@intrinsic(prefer_literal=True)
def stack_alloc(_: Any, nbytes: Any) -> Any:
    """Reserves uninitialised memory on the caller's stack, and returns its address. `nbytes` must be a constant."""
    if not isinstance(nbytes, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        with builder.goto_entry_block():
            space = builder.alloca(ir.ArrayType(I8, nbytes.literal_value))
        space.align = CACHE_LINE_BYTES
        return builder.ptrtoint(space, I64)

    return types.int64(nbytes), emit


@intrinsic
def float_from_bits(_: Any, bits: Any) -> Any:
    """Reinterprets an int32 as a float32."""
    return types.float32(types.int32), lambda context, builder, _, values: builder.bitcast(values[0], F32)


@intrinsic
def bits_of_float(_: Any, value: Any) -> Any:
    """Reinterprets a float32 as an int32."""
    return types.int32(types.float32), lambda context, builder, _, values: builder.bitcast(values[0], I32)
