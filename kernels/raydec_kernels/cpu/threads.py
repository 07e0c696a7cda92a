"""A work-stealing thread pool that compiled code drives without the GIL.

OpenMP doesn't fit: its barriers wait for threads that the server's other processes have displaced,
and its idle threads spin on the cores that the drafter needs next. Here the caller waits only for
tasks that were claimed, and an idle worker yields its core and soon sleeps.
"""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from raydec_kernels.cpu.jit import compile_entry, helper, kernel
from raydec_kernels.cpu.memory import I32, I64, emit_call, ints

# The pool's state, in int64 words. Words that different threads write sit on different cache lines.
_THREADS, _READ_END, _WRITE_END, _SLEEPERS, _DONE, _FUNCTION, _ARGUMENTS = 0, 1, 2, 8, 16, 24, 25
_QUEUES, _QUEUE_WORDS = 64, 16  # a queue is [tasks left, end of its range]
_YIELDS_BEFORE_SLEEP = 1500  # outlasts the Python between two kernels, but not a drafter's turn
_TASK = ir.FunctionType(ir.VoidType(), [I64, I64])  # (task, address of the arguments)


def _word(builder: Any, pool: Any, index: Any) -> Any:
    return builder.inttoptr(builder.add(pool, builder.mul(index, I64(8))), I64.as_pointer())


def _atomic(operation: str) -> Any:
    @intrinsic
    def update(_: Any, pool: Any, index: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            return builder.atomic_rmw(operation, _word(builder, *values[:2]), values[2], "seq_cst")

        return types.int64(types.int64, types.int64, types.int64), emit

    return update


_add, _exchange = _atomic("add"), _atomic("xchg")


@intrinsic
def _peek(_: Any, pool: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.load_atomic(_word(builder, *values), "acquire", 8)

    return types.int64(types.int64, types.int64), emit


@intrinsic
def _run_task(_: Any, function: Any, task: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        builder.call(builder.inttoptr(values[0], _TASK.as_pointer()), values[1:])
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic
def _yield_core(_: Any) -> Any:
    return types.int32(), lambda context, builder, *_: emit_call(builder, "sched_yield", I32)


_read = types.ExternalFunction("read", types.int64(types.int32, types.int64, types.int64))
_write = types.ExternalFunction("write", types.int64(types.int32, types.int64, types.int64))


@helper
def _work(pool: int, thread: int) -> int:
    """Empties this thread's own range, which keeps its reads sequential, and then the others'."""
    state, done = ints(pool), 0
    for turn in range(state[_THREADS]):
        queue = _QUEUES + (thread + turn) % state[_THREADS] * _QUEUE_WORDS
        while _peek(pool, queue) > 0:
            left = _add(pool, queue, -1)
            if left > 0:  # a claim keeps the job from ending, so its words are safe to read
                _run_task(state[_FUNCTION], state[queue + 1] - left, pool + 8 * _ARGUMENTS)
                done += 1
    if done:
        _add(pool, _DONE, done)
    return done


@helper
def _launch(pool: int, tasks: int) -> None:
    state = ints(pool)
    threads = state[_THREADS]
    if tasks == 1 or threads == 1:
        for task in range(tasks):
            _run_task(state[_FUNCTION], task, pool + 8 * _ARGUMENTS)
        return
    state[_DONE] = 0
    for thread in range(threads):
        queue = _QUEUES + thread * _QUEUE_WORDS
        state[queue + 1] = tasks * (thread + 1) // threads
        _exchange(pool, queue, state[queue + 1] - tasks * thread // threads)
    if _peek(pool, _SLEEPERS):  # one byte, of any value, wakes one worker
        _write(state[_WRITE_END], pool, _exchange(pool, _SLEEPERS, 0))
    _work(pool, 0)
    spins = 0
    while _peek(pool, _DONE) < tasks:
        spins += 1
        if spins > 20_000:
            _yield_core()


@kernel
def _serve(pool: int, thread: int) -> None:
    spare_word = pool + 8 * (_QUEUES + thread * _QUEUE_WORDS + 2)
    while True:
        _add(pool, _SLEEPERS, 1)
        if _read(ints(pool)[_READ_END], spare_word, 1) == 0:
            return
        idle = 0
        while idle < _YIELDS_BEFORE_SLEEP:
            idle = 0 if _work(pool, thread) else idle + 1
            _yield_core()


def parallel(function: Callable[..., None]) -> Any:
    """Turns `function(task, *arguments)` into `run(pool, tasks, arguments)`, for compiled code."""
    task_function = helper(function)

    @intrinsic
    def run(typing_context: Any, pool: Any, tasks: Any, arguments: Any) -> Any:
        kinds = [types.unliteral(kind) for kind in arguments]
        assert len(kinds) <= _QUEUES - _ARGUMENTS
        task_function.compile((types.int64, *kinds))
        compiled = task_function.overloads[(types.int64, *kinds)]
        launch = types.Dispatcher(_launch)
        launch_signature = launch.get_call_type(typing_context, (types.int64, types.int64), {})

        def emit_entry(context: Any, module: Any) -> Any:
            entry = ir.Function(module, _TASK, module.get_unique_name(function.__name__))
            entry.linkage = "internal"
            builder = ir.IRBuilder(entry.append_basic_block())
            values = [entry.args[0]]
            for index, kind in enumerate(kinds):
                word = _word(builder, entry.args[1], I64(index))
                values.append(builder.load(builder.bitcast(word, context.get_value_type(kind).as_pointer())))
            callee = context.declare_function(module, compiled.fndesc)
            context.call_conv.call_function(builder, callee, types.none, compiled.signature.args, values)
            builder.ret_void()
            return entry

        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            context.add_linking_libs([compiled.library])
            entry = builder.ptrtoint(emit_entry(context, builder.module), I64)
            for index, value in enumerate([entry, *cgutils.unpack_tuple(builder, values[2])]):
                word = _word(builder, values[0], I64(_FUNCTION + index))
                builder.store(value, builder.bitcast(word, value.type.as_pointer()))
            return context.get_function(launch, launch_signature)(builder, values[:2])

        return types.none(types.int64, types.int64, types.Tuple(kinds)), emit

    return run


class ThreadPool:
    """`threads` counts the caller. One thread at a time may run kernels on a pool."""

    def __init__(self, threads: int) -> None:
        words = np.zeros(_QUEUES + threads * _QUEUE_WORDS + 8, np.int64)
        self._state = words[-words.ctypes.data % 64 // 8 :]
        read_end, write_end = os.pipe()
        self._state[:3] = threads, read_end, write_end
        self.address: int = self._state.ctypes.data
        compile_entry(_serve)
        workers = [
            threading.Thread(target=_serve, args=(self.address, thread), name="raydec-kernels", daemon=True)
            for thread in range(1, threads)
        ]
        for worker in workers:
            worker.start()
        weakref.finalize(self, _stop, workers, self._state)


def _stop(workers: list[threading.Thread], state: np.ndarray) -> None:
    os.close(state[_WRITE_END])
    for worker in workers:
        if worker is not threading.current_thread():
            worker.join()
    os.close(state[_READ_END])
