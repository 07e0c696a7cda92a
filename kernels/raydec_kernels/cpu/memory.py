"""Raw memory inside kernels.

Kernels take addresses, not arrays: unboxing an array costs more than a small kernel does.
`kernels.py` checks every tensor's type and layout before it takes an address.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

I8, I16, I32, I64, F32 = *map(ir.IntType, (8, 16, 32, 64)), ir.FloatType()


def emit_call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def emit_prefetch(builder: Any, address: Any, locality: int = 3) -> None:
    """Locality 3 fills L1, and 2 stops at L2. A bad address is harmless."""
    pointer = builder.inttoptr(address, I8.as_pointer())
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(locality), I32(1))


def _pointer_to(element: Any) -> Any:
    pointer = types.CPointer(element)

    @intrinsic
    def cast(_: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(pointer))

        return pointer(types.int64), emit

    return cast


floats = _pointer_to(types.float32)
ints = _pointer_to(types.int64)
words = _pointer_to(types.int32)
halves = _pointer_to(types.int16)
octets = _pointer_to(types.uint8)


@intrinsic(prefer_literal=True)
def stack(_: Any, size: Any) -> Any:
    """The address of a constant number of bytes on the calling function's stack."""
    if not isinstance(size, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        with builder.goto_entry_block():
            space = builder.alloca(ir.ArrayType(I8, size.literal_value))
        space.align = 64
        return builder.ptrtoint(space, I64)

    return types.int64(size), emit


@intrinsic
def float_from_bits(_: Any, bits: Any) -> Any:
    return types.float32(types.int32), lambda context, builder, _, values: builder.bitcast(values[0], F32)


@intrinsic
def bits_of_float(_: Any, value: Any) -> Any:
    return types.int32(types.float32), lambda context, builder, _, values: builder.bitcast(values[0], I32)
