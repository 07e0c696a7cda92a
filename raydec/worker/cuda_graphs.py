"""Runs a function of a batch on a GPU: the indices go up in one copy, and a small batch replays a CUDA graph."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from raydec.core.scheduling.graph_buckets import BUCKETS, bucket_of
from raydec.core.scheduling.step_plan import Segment
from raydec.models.batch import ForwardBatch
from raydec_kernels import AttentionMetadata

T = TypeVar("T")
CaptureFunction = Callable[
    [Callable[[], Any]], Callable[[], Any]
]  # records work without running it, and returns its replay


def cuda_graphs() -> CaptureFunction:
    pool = torch.cuda.graph_pool_handle()  # shared, since a step's results are used before the next is replayed

    def capture(work: Callable[[], T]) -> Callable[[], T]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):  # NCCL's watchdog polls meanwhile
            results = work()

        def replay() -> T:
            graph.replay()
            return results

        return replay

    return capture


class _Shape(NamedTuple):
    """Where a padded batch's indices lie in one buffer.

    Rows past the real ones belong to no sequence, and sequences past the real ones have no rows. The page table comes
    last and lies on its side, so only the start of the buffer need be copied.
    """

    tokens: int
    sequences: int
    ring_pages: int

    def _ends(self) -> list[int]:
        return [
            *accumulate([self.tokens] * 7 + [self.sequences + 1] + [self.sequences * n for n in (3, self.ring_pages)])
        ]

    def size(self, table_width: int) -> int:
        return self._ends()[-1] + self.sequences * table_width

    def view(self, buffer: Any, segments: list[Segment]) -> ForwardBatch:
        """Of a tensor, or of an array, which is quicker to fill."""
        ends = self._ends()
        parts = (buffer[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True))
        tokens, padding_rows, sampled, positions, places, slots, ring_slots, starts, spans, rings, table = parts
        paged = AttentionMetadata(positions, places, slots, starts, table.reshape(-1, self.sequences).T)
        ring = AttentionMetadata(
            positions, positions, ring_slots, starts, rings.reshape(self.sequences, self.ring_pages)
        )
        return ForwardBatch(
            segments, tokens, sampled, paged, ring if self.ring_pages else None, spans.reshape(-1, 3), padding_rows
        )

    def pad(self, real: ForwardBatch, pinned: bool) -> Tensor:
        buffer = torch.zeros(self.size(real.paged.page_table.shape[1]), dtype=torch.int64, pin_memory=pinned)
        padded: Any = self.view(buffer.numpy(), real.segments)
        padded.paged.query_start_loc[:] = count = len(real.tokens)
        padded.padding_rows[:count] = np.arange(count)
        pairs = [(padded.tokens, real.tokens), (padded.sampled, real.sampled), (padded.spans, real.spans)]
        pairs += [
            (getattr(padded.paged, name), getattr(real.paged, name))
            for name in ("cache_positions", "positions", "query_start_loc")
        ]
        for ours, theirs in ((padded.paged, real.paged), (padded.ring, real.ring)):
            if ours and theirs:
                ours.slot_mapping[count:] = -1
                pairs += [(ours.slot_mapping, theirs.slot_mapping), (ours.page_table, theirs.page_table)]
        for target, source in pairs:
            if source is not None:
                target[: source.shape[0]] = source.numpy()
        return buffer


class GraphRunner(Generic[T]):
    """`work` takes a batch, and any tensors that have a row for each of its tokens. Its results may be padded."""

    def __init__(
        self,
        work: Callable[..., T],
        device: torch.device,
        capture: CaptureFunction | None,
        streams: int,
        table_width: int,
    ) -> None:
        self._work, self._device, self._capture = work, device, capture
        self._streams, self._table_width = streams, table_width
        self.graphs: dict[int, tuple[list[Tensor], Callable[[], T]]] = {}

    def __call__(self, real: ForwardBatch, *rows: Tensor) -> T:
        count, pinned = len(real.tokens), self._device.type == "cuda"
        ring_pages = real.ring.page_table.shape[1] if real.ring else 0
        if self._capture is None or count > BUCKETS[-1]:
            shape = _Shape(count, len(real.segments), ring_pages)
            buffer = shape.pad(real, pinned).to(self._device, non_blocking=True)
            return self._work(shape.view(buffer, real.segments)._replace(padding_rows=None), *rows)
        shape = _Shape(tokens := bucket_of(count), min(tokens, self._streams), ring_pages)
        buffers, replay = self.graphs.get(tokens) or (self._new_buffers(shape, rows), None)
        for buffer, given in zip(buffers, (shape.pad(real, pinned), *rows), strict=True):
            buffer[: given.shape[0]].copy_(given, non_blocking=True)
        if replay:
            return replay()
        batch = shape.view(buffers[0], [])
        if tokens == 1 or tokens - 1 in BUCKETS:  # nothing is ever padded to this one
            batch = batch._replace(padding_rows=None)
        results = self._work(batch, *buffers[1:])  # which compiles, as a capture must not
        self.graphs[tokens] = buffers, self._capture(lambda: self._work(batch, *buffers[1:]))
        return results

    def _new_buffers(self, shape: _Shape, rows: tuple[Tensor, ...]) -> list[Tensor]:
        indices = torch.zeros(shape.size(self._table_width), dtype=torch.int64, device=self._device)
        return [indices, *(each.new_zeros(shape.tokens, *each.shape[1:]) for each in rows)]
