"""Calls compiled kernels, or records the calls, and owns the threads and the scratch memory that they use."""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from raydec_kernels.cpu.jit import ENTRY_POINTS, compile_entry_point
from raydec_kernels.cpu.memory import CACHE_LINE_BYTES
from raydec_kernels.cpu.replay import Recording
from raydec_kernels.cpu.threads import ThreadPool

T = TypeVar("T")


class Launcher:
    """The base of `CpuKernels`, whose operations allocate outputs with `_empty` and run kernels with `_call`."""

    def __init__(self, num_threads: int) -> None:
        self._pool = ThreadPool(num_threads)
        self._pool_ptr = self._pool.address
        self._num_threads = num_threads
        self._scratch_memory = torch.empty(0, dtype=torch.uint8)
        self._empty: Callable[..., Tensor] = torch.empty
        self._call: Callable[..., Any] = operator.call

    def _scratch(self, *sizes: int) -> list[int]:
        """Returns an address of uninitialised memory for each size in bytes. They are valid until the next call."""
        offsets = [0]
        for size in sizes:
            offsets.append(offsets[-1] + size + -size % CACHE_LINE_BYTES)
        nbytes = offsets.pop()
        if nbytes > self._scratch_memory.numel():
            self._scratch_memory = self._empty(nbytes, dtype=torch.uint8)
        base_ptr = self._scratch_memory.data_ptr()
        return [base_ptr + offset for offset in offsets]

    def park(self) -> None:
        """Frees the other cores at once, for a process that runs next. A later kernel wakes the threads again."""
        self._pool.park()

    def compile(self) -> None:
        for entry_point in ENTRY_POINTS:
            compile_entry_point(entry_point)

    def capture(self, function: Callable[[], T]) -> Callable[[], T]:
        """Records `function` without running its kernels, and returns a function that replays it.

        Every replay reads the same tensors, and overwrites and returns the same outputs. What `function` does must
        depend only on its tensors' shapes, and not on their values.
        """
        recording = Recording(keep_alive=(self._pool, function))
        eager_state = (self._empty, self._call, self._scratch_memory)
        self._empty = recording.empty
        self._call = recording.add_call
        self._scratch_memory = torch.empty(0, dtype=torch.uint8)
        try:
            with torch.inference_mode(), recording:
                outputs = function()
        finally:
            self._empty, self._call, self._scratch_memory = eager_state

        def replay() -> T:
            recording.replay()
            return outputs

        return replay
