"""Reads the slices that a rank will need, in threads and ahead of their use, within a fixed budget of memory."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Self

from raydec.models.weights.checkpoint import Checkpoint
from raydec.models.weights.tensor_slice import TensorSlice
from raydec.models.weights.weight_map import WeightMap
from raydec_kernels.quantized import Matrix

_NUM_THREADS = 8  # they mostly wait for the disk
_BUDGET_BYTES = 256 << 20  # of slices that are read, or being read, and not yet taken
_MIN_BYTES = 64 << 10  # a smaller slice is read when it is asked for

_Read = tuple[TensorSlice, int | None]  # a slice, and which of its experts


def _reads_in_order(weight_map: WeightMap) -> Iterator[_Read]:
    """The order in which a layer's slices are packed: as its map lists them, but each expert's gate with its up."""
    for key, slices in weight_map.items():
        if key != "expert_up":
            together = slices + weight_map["expert_up"] if key == "expert_gate" else slices
            yield from ((tensor, expert) for expert in slices[0].experts or [None] for tensor in together)


class SliceReader:
    """Stands in for `Checkpoint.read` inside a `with` block. A slice that is asked for out of order is read at once."""

    def __init__(self, checkpoint: Checkpoint, weight_maps: Iterable[WeightMap]) -> None:
        self._checkpoint = checkpoint
        self._bytes_of = cache(checkpoint.stored_bytes)
        self._threads = ThreadPoolExecutor(_NUM_THREADS, "raydec-read")
        reads = (read for weight_map in weight_maps for read in _reads_in_order(weight_map))
        self._upcoming = (read for read in reads if self._bytes_of(read[0]) >= _MIN_BYTES)
        self._next = next(self._upcoming, None)
        self._started: dict[_Read, Future[Matrix]] = {}
        self._started_bytes = 0
        self._taken_early: set[_Read] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _start_reads(self) -> None:
        while self._next:
            nbytes = self._bytes_of(self._next[0])
            if self._started and self._started_bytes + nbytes > _BUDGET_BYTES:
                return
            if self._next not in self._taken_early and self._next not in self._started:
                self._started[self._next] = self._threads.submit(self._checkpoint.read, *self._next)
                self._started_bytes += nbytes
            self._next = next(self._upcoming, None)

    def read(self, tensor: TensorSlice, expert: int | None = None) -> Matrix:
        self._start_reads()
        future = self._started.pop((tensor, expert), None)
        if future is None:
            self._taken_early.add((tensor, expert))
            return self._checkpoint.read(tensor, expert)
        self._started_bytes -= self._bytes_of(tensor)
        self._start_reads()
        return future.result()
