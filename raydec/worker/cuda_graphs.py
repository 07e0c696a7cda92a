"""Runs a forward pass on a GPU, replaying a CUDA graph if the batch is small enough to have one."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from raydec.core.scheduling.graph_buckets import GRAPH_BUCKETS, round_up_to_bucket
from raydec.models.batch import ForwardBatch
from raydec.worker.batch_buffer import BatchBufferFormat

T = TypeVar("T")

# Records the GPU work of a function without running it, and returns a function that replays that work.
CaptureFunction = Callable[[Callable[[], Any]], Callable[[], Any]]


def new_capture_function() -> CaptureFunction:
    """Returns a function that captures CUDA graphs.

    The graphs share one memory pool, so a replay's outputs must be used before any of them is replayed again.
    """
    memory_pool = torch.cuda.graph_pool_handle()

    def capture(function: Callable[[], T]) -> Callable[[], T]:
        graph = torch.cuda.CUDAGraph()
        # In the default error mode, the CUDA calls of NCCL's watchdog thread would fail the capture.
        with torch.cuda.graph(graph, pool=memory_pool, capture_error_mode="thread_local"):
            outputs = function()

        def replay() -> T:
            graph.replay()
            return outputs

        return replay

    return capture


class GraphRunner(Generic[T]):
    """Wraps a forward function, and keeps a CUDA graph of it for each bucket of token counts that it has seen.

    `forward` takes a batch, then any further tensors that have one row per token. Its outputs may have padding rows.
    A graph has room for `max_sequences` of `table_width` pages each. With no `capture`, every batch runs eagerly.
    """

    def __init__(
        self,
        forward: Callable[..., T],
        device: torch.device,
        capture: CaptureFunction | None,
        max_sequences: int,
        table_width: int,
    ) -> None:
        self.graphs: dict[int, tuple[list[Tensor], Callable[[], T]]] = {}  # by bucket: static inputs, and the replay
        self._forward = forward
        self._device = device
        self._pin_memory = device.type == "cuda"
        self._capture = capture
        self._max_sequences = max_sequences
        self._table_width = table_width

    def __call__(self, batch: ForwardBatch, *token_inputs: Tensor) -> T:
        """Runs a batch whose index tensors are on the host. The first batch of a bucket captures its graph."""
        num_tokens = len(batch.tokens)
        ring_pages = batch.ring.page_table.shape[1] if batch.ring else 0
        if self._capture is None or num_tokens > GRAPH_BUCKETS[-1]:
            return self._run_eagerly(batch, token_inputs, ring_pages)

        bucket = round_up_to_bucket(num_tokens)
        buffer_format = BatchBufferFormat(bucket, min(bucket, self._max_sequences), ring_pages)
        inputs = (buffer_format.pack(batch, self._pin_memory), *token_inputs)
        if bucket in self.graphs:
            static_inputs, replay = self.graphs[bucket]
            _copy_inputs(static_inputs, inputs)
            return replay()

        static_inputs = self._allocate_static_inputs(buffer_format, token_inputs)
        _copy_inputs(static_inputs, inputs)
        static_batch = buffer_format.view(static_inputs[0], [])
        if bucket == 1 or bucket - 1 in GRAPH_BUCKETS:  # no smaller batch is rounded up to this bucket
            static_batch = static_batch._replace(routing_source_rows=None)

        def run() -> T:
            return self._forward(static_batch, *static_inputs[1:])

        outputs = run()  # this compiles any new kernels, which must not happen during a capture
        self.graphs[bucket] = (static_inputs, self._capture(run))
        return outputs

    def _run_eagerly(self, batch: ForwardBatch, token_inputs: tuple[Tensor, ...], ring_pages: int) -> T:
        buffer_format = BatchBufferFormat(len(batch.tokens), len(batch.segments), ring_pages)
        buffer = buffer_format.pack(batch, self._pin_memory).to(self._device, non_blocking=True)
        device_batch = buffer_format.view(buffer, batch.segments)._replace(routing_source_rows=None)
        return self._forward(device_batch, *token_inputs)

    def _allocate_static_inputs(
        self, buffer_format: BatchBufferFormat, token_inputs: tuple[Tensor, ...]
    ) -> list[Tensor]:
        """Allocates the device tensors that a graph reads: the batch's buffer, then one per further input."""
        buffer = torch.zeros(buffer_format.size(self._table_width), dtype=torch.int64, device=self._device)
        return [buffer, *(each.new_zeros(buffer_format.num_tokens, *each.shape[1:]) for each in token_inputs)]


def _copy_inputs(static_inputs: list[Tensor], inputs: tuple[Tensor, ...]) -> None:
    for destination, source in zip(static_inputs, inputs, strict=True):
        destination[: source.shape[0]].copy_(source, non_blocking=True)
