"""Runs steps on a GPU: a batch's indices go up in one copy, and a small step replays a CUDA graph."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from raydec.core.buckets import BUCKETS, bucket_of
from raydec.core.plan import Segment
from raydec.models.batch import Batch
from raydec.models.capacity import Capacity, pages_for
from raydec.models.decoder import Decoder
from raydec.worker.runner import Passed, Runner
from raydec_kernels import Ragged

Step = Callable[[], Passed]
Capture = Callable[[Step], Step]  # records a step without running it, and returns what replays it


def cuda_graphs() -> Capture:
    pool = torch.cuda.graph_pool_handle()  # shared, since a step's results are used before the next is replayed

    def capture(step: Step) -> Step:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):  # NCCL's watchdog polls meanwhile
            results = step()

        def replay() -> Passed:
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

    def size(self, table_width: int) -> int:
        return sum(self._sections(table_width))

    def _sections(self, table_width: int) -> list[int]:
        return (
            [self.tokens] * 7 + [self.sequences + 1] + [self.sequences * n for n in (3, self.ring_pages, table_width)]
        )

    def view(self, buffer: Tensor, segments: list[Segment]) -> Batch:
        width = (len(buffer) - self.size(0)) // self.sequences
        tokens, stand_ins, sampled, positions, places, slots, ring_slots, starts, spans, rings, table = buffer.split(
            self._sections(width)
        )
        paged = Ragged(positions, places, slots, starts, table.view(width, -1).T)
        ring = (
            Ragged(positions, positions, ring_slots, starts, rings.view(self.sequences, -1))
            if self.ring_pages
            else None
        )
        return Batch(segments, tokens, sampled, paged, ring, spans.view(-1, 3), stand_ins)

    def pad(self, real: Batch, pinned: bool) -> Tensor:
        buffer = torch.zeros(self.size(real.paged.page_table.shape[1]), dtype=torch.int64, pin_memory=pinned)
        padded, count = self.view(buffer, real.segments), len(real.tokens)
        pairs = [(padded.tokens, real.tokens), (padded.sampled, real.sampled), (padded.spans, real.spans)]
        pairs += [(padded.stand_ins, torch.arange(count)), (padded.paged.places, real.paged.places)]
        pairs += [(padded.paged.positions, real.paged.positions), (padded.paged.starts.fill_(count), real.paged.starts)]
        for ours, theirs in ((padded.paged, real.paged), (padded.ring, real.ring)):
            if ours and theirs:
                pairs += [(ours.slots.fill_(-1), theirs.slots), (ours.page_table, theirs.page_table)]
        for target, source in pairs:
            if target is not None and source is not None:
                target[: len(source)] = source
        return buffer


class DeviceRunner(Runner):
    def __init__(self, model: Decoder, capacity: Capacity, max_length: int, capture: Capture | None) -> None:
        super().__init__(model, capacity)
        self._capture = None if capacity.residency else capture  # its pages are chosen by the host, layer by layer
        self._device, self._max_length = model.kernels.device, max_length
        self._graphs: dict[int, tuple[Tensor, Step]] = {}

    def warm_up(self, most_tokens: int) -> None:
        """Compiles for every size of step, largest first, and captures those that have a graph. Every rank does so."""
        sizes = {bucket for bucket in BUCKETS if bucket <= bucket_of(most_tokens)} | {most_tokens}
        for tokens in [*sorted(sizes, reverse=True), most_tokens]:  # a capture frees what the largest step took
            # Several streams, since a sequence may not be this long.
            most = min(self.capacity.step_tokens, self._max_length)
            lengths = [min(most, tokens - done) for done in range(0, tokens, most)][: self.capacity.streams]
            self.run([Segment("warm-up", [0] * n, 0, [0] * pages_for(n), min(n, 32)) for n in lengths])

    def _forward(self, real: Batch) -> Passed:
        count, pinned = len(real.tokens), self._device.type == "cuda"
        if self._capture is None or count > BUCKETS[-1]:
            shape = _Shape(count, len(real.segments), self.ring_pages)
            buffer = shape.pad(real, pinned).to(self._device, non_blocking=True)
            return super()._forward(shape.view(buffer, real.segments)._replace(stand_ins=None))
        shape = _Shape(tokens := bucket_of(count), min(tokens, self.capacity.streams), self.ring_pages)
        indices = shape.pad(real, pinned)
        if tokens in self._graphs:
            buffer, replay = self._graphs[tokens]
            buffer[: len(indices)].copy_(indices, non_blocking=True)
            return replay()
        buffer = torch.zeros(shape.size(pages_for(self._max_length)), dtype=torch.int64, device=self._device)
        buffer[: len(indices)].copy_(indices, non_blocking=True)
        batch = shape.view(buffer, [])
        if tokens == 1 or tokens - 1 in BUCKETS:  # nothing is ever padded to this one
            batch = batch._replace(stand_ins=None)
        results = Runner._forward(self, batch)  # which compiles, as a capture must not
        self._graphs[tokens] = buffer, self._capture(lambda: Runner._forward(self, batch))
        return results
