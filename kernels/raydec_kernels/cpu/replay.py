"""Records a function's kernel calls, and replays them from compiled code. It does for a CPU what a CUDA graph does.

Recording runs the function's Python but none of its kernels. A kernel call becomes a row of int64 words: the address of
the kernel's machine code, and its arguments. A torch operation between two kernels is replayed from Python.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor
from torch.overrides import TorchFunctionMode

from raydec_kernels.cpu.jit import argument_types, kernel, machine_code_address
from raydec_kernels.cpu.memory import CACHE_LINE_BYTES, I32, I64, I64_BYTES, emit_offset
from raydec_kernels.cpu.simd import emit_load

# Every kernel is called as if it took this many integers, and then this many doubles. On x86-64 and AArch64 that is
# safe: the two kinds have registers of their own, and the caller removes whatever it put on the stack.
_MAX_INTEGERS = 22
_MAX_DOUBLES = 2
_CALL_WORDS = 1 + _MAX_INTEGERS + _MAX_DOUBLES
_ARGUMENT_TYPES = [I64] * _MAX_INTEGERS + [ir.DoubleType()] * _MAX_DOUBLES
# numba's functions start with two addresses, for the result and for an exception, and return a status that is
# positive after a `raise`.
_KERNEL_TYPE = ir.FunctionType(I32, [I64, I64, *_ARGUMENT_TYPES])
_READS_VALUES = frozenset({"item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__"})


@intrinsic
def _call_fails(_: Any, call_ptr: Any) -> Any:
    """Makes one recorded call, and returns whether the kernel raised an exception."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        address, *arguments = (
            emit_load(builder, emit_offset(builder, values[0], index, I64_BYTES), word_type)
            for index, word_type in enumerate([I64, *_ARGUMENT_TYPES])
        )
        outputs = [builder.ptrtoint(cgutils.alloca_once(builder, I64), I64) for _ in range(2)]
        status = builder.call(builder.inttoptr(address, _KERNEL_TYPE.as_pointer()), outputs + arguments)
        return builder.icmp_signed(">", status, I32(0))

    return types.boolean(types.int64), emit


@kernel
def run_calls(calls_ptr: int, num_calls: int) -> int:
    """Makes the calls in order, and returns how many succeeded before any failed."""
    for index in range(num_calls):
        if _call_fails(calls_ptr + I64_BYTES * _CALL_WORDS * index):
            return index
    return num_calls


class _KernelCalls:
    """Consecutive kernel calls, which one call from Python replays."""

    def __init__(self, calls: list[tuple[Any, tuple[Any, ...]]]) -> None:
        self._calls = calls
        self._words = np.zeros((len(calls), _CALL_WORDS), np.int64)
        self._words_ptr = self._words.ctypes.data
        for words, (entry_point, arguments) in zip(self._words, calls, strict=True):
            typed = list(zip(arguments, argument_types(entry_point), strict=True))
            integers = [value for value, kind in typed if kind is int]
            doubles = [value for value, kind in typed if kind is float]
            words[0] = machine_code_address(entry_point)
            words[1 : 1 + _MAX_INTEGERS][: len(integers)] = integers
            words[1 + _MAX_INTEGERS :].view(np.float64)[: len(doubles)] = doubles

    def __call__(self) -> None:
        num_succeeded = run_calls(self._words_ptr, len(self._calls))
        if num_succeeded < len(self._calls):
            entry_point, arguments = self._calls[num_succeeded]
            entry_point(*arguments)  # called from Python, it raises its exception


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def _is_new(result: Any, args: Any) -> bool:
    """Returns whether a torch call gave tensors with memory of their own, and not just views or a shape."""
    outputs = _tensors_in(result)
    if not outputs or not outputs[0].numel():
        return False
    address = outputs[0].untyped_storage().data_ptr()
    return all(tensor.untyped_storage().data_ptr() != address for tensor in _tensors_in(args))


def _recompute(operation: Callable[[], Any], outputs: list[Tensor]) -> None:
    """Runs a torch operation again, and puts its results where the later kernels expect them."""
    for output, result in zip(outputs, _tensors_in(operation()), strict=True):
        output.copy_(result)


class Recording(TorchFunctionMode):
    """Collects kernel calls and, inside a `with` block, torch operations. `replay` then runs them all in order.

    It owns the memory of their outputs. A buffer is reused once no tensor refers to it, as it would be without
    a recording, so a whole forward pass takes about as much as one layer.
    """

    def __init__(self, keep_alive: object) -> None:
        """`keep_alive` refers to everything else whose address the calls will hold."""
        super().__init__()
        self._keep_alive = keep_alive
        self._steps: list[Callable[[], Any]] = []
        self._pending_calls: list[tuple[Any, tuple[Any, ...]]] = []
        self._free_buffers: dict[int, list[np.ndarray]] = defaultdict(list)  # by size in bytes
        self._buffers: dict[int, np.ndarray] = {}  # all of them, by address

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Like `torch.empty`, in memory that lasts as long as the recording."""
        nbytes = math.prod(shape) * dtype.itemsize
        free = self._free_buffers[nbytes]
        if not free:
            padded = np.zeros(nbytes + CACHE_LINE_BYTES, np.uint8)
            free.append(padded[-padded.ctypes.data % CACHE_LINE_BYTES :][:nbytes])
            self._buffers[free[-1].ctypes.data] = free[-1]
        buffer = free.pop()
        lease = buffer[:]  # lives until the tensor and all its views have died
        weakref.finalize(lease, free.append, buffer)
        return torch.frombuffer(lease, dtype=dtype).view(shape)

    def _without_leases(self, value: Any) -> Any:
        """Replaces each tensor in one of our buffers by an alias that doesn't keep the buffer from being reused."""
        if type(value) in (list, tuple):
            return type(value)(map(self._without_leases, value))
        buffer = self._buffers.get(value.untyped_storage().data_ptr()) if isinstance(value, Tensor) else None
        if buffer is None:
            return value
        return torch.frombuffer(buffer, dtype=value.dtype).as_strided(
            value.shape, value.stride(), value.storage_offset()
        )

    def add_call(self, entry_point: Any, *arguments: Any) -> None:
        self._pending_calls.append((entry_point, arguments))

    def _add_step(self, step: Callable[[], Any] | None) -> None:
        if self._pending_calls:
            self._steps.append(_KernelCalls(self._pending_calls))
            self._pending_calls = []
        if step:
            self._steps.append(step)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__
        if name in _READS_VALUES:
            raise RuntimeError(f"a recorded function can't call {name}, since its tensors have no values yet")
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):  # it works in place
            self._add_step(partial(function, *self._without_leases(args), **kwargs))
        elif name != "frombuffer" and _is_new(result, args):
            if isinstance(result, Tensor):
                result = self.empty(*result.shape, dtype=result.dtype)
            operation = partial(function, *self._without_leases(args), **kwargs)
            self._add_step(partial(_recompute, operation, self._without_leases(_tensors_in(result))))
        return result

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._add_step(None)

    @torch.inference_mode()
    def replay(self) -> None:
        for step in self._steps:
            step()
