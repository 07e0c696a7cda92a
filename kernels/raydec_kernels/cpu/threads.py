"""A work-stealing thread pool that compiled code drives without the GIL.

OpenMP is a poor fit for a server that shares its cores between processes. Its barriers wait for threads that another
process has descheduled, and its idle threads spin on the cores that the drafter needs next. Here, the caller waits
only for tasks that a worker has actually claimed, and an idle worker yields its core and soon goes to sleep.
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

from raydec_kernels.cpu.jit import compile_entry_point, helper, kernel
from raydec_kernels.cpu.memory import CACHE_LINE_BYTES, I32, I64, I64_BYTES, as_i64, emit_call, emit_offset

# The pool's state is an array of int64 words, and these are indices into it. Words that different threads write are
# on different cache lines.
_NUM_THREADS = 0
_PIPE_READ_FD = 1  # a sleeping worker is blocked in a read of this pipe
_PIPE_WRITE_FD = 2
_NUM_SLEEPING = 8
_IS_PARKED = 9  # idle workers go to sleep at once, until the next launch
_NUM_DONE = 16  # finished tasks of the current launch
_TASK_FUNCTION = 24  # the address of a function of type _TASK_TYPE
_TASK_ARGUMENTS = 25  # one word per argument
_QUEUES = 64  # one queue per thread: [tasks left, end of its range of tasks, a buffer for reading the pipe]
_WORDS_PER_QUEUE = 16

# An idle worker yields this many times before it sleeps. That outlasts the Python code between two kernels, but not a
# drafter's forward pass.
_YIELDS_BEFORE_SLEEP = 1500
_SPINS_BEFORE_YIELD = 20_000  # the caller polls this many times for the last tasks before it starts yielding its core
_TASK_TYPE = ir.FunctionType(ir.VoidType(), [I64, I64])  # void (task index, address of the arguments)


def _emit_word_pointer(builder: Any, base: Any, index: Any) -> Any:
    return builder.inttoptr(emit_offset(builder, base, index, I64_BYTES), I64.as_pointer())


def _atomic_update(operation: str) -> Any:
    """Returns an intrinsic `update(pool_ptr, index, value)`, which changes a word and returns its previous value."""

    @intrinsic
    def update(_: Any, pool_ptr: Any, index: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            return builder.atomic_rmw(operation, _emit_word_pointer(builder, *values[:2]), values[2], "seq_cst")

        return types.int64(types.int64, types.int64, types.int64), emit

    return update


_fetch_add = _atomic_update("add")
_exchange = _atomic_update("xchg")


@intrinsic
def _atomic_load(_: Any, pool_ptr: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.load_atomic(_emit_word_pointer(builder, *values), "acquire", I64_BYTES)

    return types.int64(types.int64, types.int64), emit


@intrinsic
def _call_task(_: Any, function_ptr: Any, task: Any, arguments_ptr: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        builder.call(builder.inttoptr(values[0], _TASK_TYPE.as_pointer()), values[1:])
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic
def _sched_yield(_: Any) -> Any:
    return types.int32(), lambda context, builder, *_: emit_call(builder, "sched_yield", I32)


# read(2) and write(2), from the C library.
_read = types.ExternalFunction("read", types.int64(types.int32, types.int64, types.int64))
_write = types.ExternalFunction("write", types.int64(types.int32, types.int64, types.int64))


@helper
def _run_available_tasks(pool_ptr: int, thread: int) -> int:
    """Runs tasks until none is left to claim, and returns how many it ran.

    A thread empties its own queue first, which keeps its memory reads sequential, and then steals from the others.
    """
    state = as_i64(pool_ptr)
    num_done = 0
    for turn in range(state[_NUM_THREADS]):
        queue = _QUEUES + (thread + turn) % state[_NUM_THREADS] * _WORDS_PER_QUEUE
        while _atomic_load(pool_ptr, queue) > 0:
            num_left = _fetch_add(pool_ptr, queue, -1)
            # The launch can't end while this thread holds a claimed task, so the function and arguments are valid.
            if num_left > 0:
                _call_task(state[_TASK_FUNCTION], state[queue + 1] - num_left, pool_ptr + I64_BYTES * _TASK_ARGUMENTS)
                num_done += 1
    if num_done:
        _fetch_add(pool_ptr, _NUM_DONE, num_done)
    return num_done


@helper
def _launch(pool_ptr: int, num_tasks: int) -> None:
    """Divides the tasks among the queues, wakes the workers, joins in as thread 0, and waits for the last task."""
    state = as_i64(pool_ptr)
    num_threads = state[_NUM_THREADS]
    if num_tasks == 1 or num_threads == 1:
        for task in range(num_tasks):
            _call_task(state[_TASK_FUNCTION], task, pool_ptr + I64_BYTES * _TASK_ARGUMENTS)
        return
    state[_NUM_DONE] = 0
    if state[_IS_PARKED]:
        state[_IS_PARKED] = 0
    for thread in range(num_threads):
        queue = _QUEUES + thread * _WORDS_PER_QUEUE
        state[queue + 1] = num_tasks * (thread + 1) // num_threads
        _exchange(pool_ptr, queue, state[queue + 1] - num_tasks * thread // num_threads)
    if _atomic_load(pool_ptr, _NUM_SLEEPING):
        # Each byte wakes one worker. Their values don't matter, so they are taken from the pool's own memory.
        _write(state[_PIPE_WRITE_FD], pool_ptr, _exchange(pool_ptr, _NUM_SLEEPING, 0))
    _run_available_tasks(pool_ptr, 0)
    num_spins = 0
    while _atomic_load(pool_ptr, _NUM_DONE) < num_tasks:
        num_spins += 1
        if num_spins > _SPINS_BEFORE_YIELD:
            _sched_yield()


@kernel
def _worker_loop(pool_ptr: int, thread: int) -> None:
    """Sleeps until woken, works until idle for a while, and repeats. It returns when the pipe is closed."""
    read_buffer_ptr = pool_ptr + I64_BYTES * (_QUEUES + thread * _WORDS_PER_QUEUE + 2)
    while True:
        _fetch_add(pool_ptr, _NUM_SLEEPING, 1)
        if _read(as_i64(pool_ptr)[_PIPE_READ_FD], read_buffer_ptr, 1) == 0:
            return
        idle_yields = 0
        while idle_yields < _YIELDS_BEFORE_SLEEP and not _atomic_load(pool_ptr, _IS_PARKED):
            idle_yields = 0 if _run_available_tasks(pool_ptr, thread) else idle_yields + 1
            _sched_yield()


def parallel_for(function: Callable[..., None]) -> Any:
    """Turns the body of a loop into a parallel loop that compiled code can call.

    The function is written as `body(task, a, b)`, and called as `body(pool_ptr, num_tasks, (a, b))`. That runs it once
    for every task in `range(num_tasks)`, and returns when all have finished. The arguments must be scalars.
    """
    task_function = helper(function)

    @intrinsic
    def run(typing_context: Any, pool_ptr: Any, num_tasks: Any, arguments: Any) -> Any:
        argument_types = [types.unliteral(each) for each in arguments]
        assert len(argument_types) <= _QUEUES - _TASK_ARGUMENTS
        task_function.compile((types.int64, *argument_types))
        compiled = task_function.overloads[(types.int64, *argument_types)]
        launch = types.Dispatcher(_launch)
        launch_signature = launch.get_call_type(typing_context, (types.int64, types.int64), {})

        def emit_trampoline(context: Any, module: Any) -> Any:
            """Defines a function of type _TASK_TYPE that loads the arguments and calls the loop's body."""
            trampoline = ir.Function(module, _TASK_TYPE, module.get_unique_name(function.__name__))
            trampoline.linkage = "internal"
            builder = ir.IRBuilder(trampoline.append_basic_block())
            task, arguments_ptr = trampoline.args
            values = [task]
            for index, argument_type in enumerate(argument_types):
                word = _emit_word_pointer(builder, arguments_ptr, index)
                values.append(builder.load(builder.bitcast(word, context.get_value_type(argument_type).as_pointer())))
            body = context.declare_function(module, compiled.fndesc)
            context.call_conv.call_function(builder, body, types.none, compiled.signature.args, values)
            builder.ret_void()
            return trampoline

        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            """Stores the trampoline's address and the arguments in the pool's state, and calls `_launch`."""
            pool_value, num_tasks_value, arguments_value = values
            context.add_linking_libs([compiled.library])
            trampoline_ptr = builder.ptrtoint(emit_trampoline(context, builder.module), I64)
            for index, value in enumerate([trampoline_ptr, *cgutils.unpack_tuple(builder, arguments_value)]):
                word = _emit_word_pointer(builder, pool_value, _TASK_FUNCTION + index)
                builder.store(value, builder.bitcast(word, value.type.as_pointer()))
            return context.get_function(launch, launch_signature)(builder, (pool_value, num_tasks_value))

        return types.none(types.int64, types.int64, types.Tuple(argument_types)), emit

    return run


class ThreadPool:
    """Owns the worker threads and their shared state. Kernels take its `address` as `pool_ptr`.

    `num_threads` includes the calling thread. Only one thread at a time may launch kernels on a pool.
    """

    def __init__(self, num_threads: int) -> None:
        spare_words = CACHE_LINE_BYTES // I64_BYTES  # so that the state can start on a cache line
        words = np.zeros(_QUEUES + num_threads * _WORDS_PER_QUEUE + spare_words, np.int64)
        self._state = words[-words.ctypes.data % CACHE_LINE_BYTES // I64_BYTES :]
        self._state[_NUM_THREADS] = num_threads
        self._state[_PIPE_READ_FD], self._state[_PIPE_WRITE_FD] = os.pipe()
        self.address: int = self._state.ctypes.data
        compile_entry_point(_worker_loop)
        workers = [
            threading.Thread(target=_worker_loop, args=(self.address, thread), name="raydec-kernels", daemon=True)
            for thread in range(1, num_threads)
        ]
        for worker in workers:
            worker.start()
        weakref.finalize(self, _shut_down, workers, self._state)

    def park(self) -> None:
        """Sends the idle workers to sleep now, which frees their cores for another process's kernels."""
        self._state[_IS_PARKED] = 1


def _shut_down(workers: list[threading.Thread], state: np.ndarray) -> None:
    os.close(state[_PIPE_WRITE_FD])  # the workers read end-of-file, and return
    for worker in workers:
        if worker is not threading.current_thread():
            worker.join()
    os.close(state[_PIPE_READ_FD])
