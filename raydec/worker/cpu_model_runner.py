"""The model runner for the CPU kernels, which replays a recording of the forward pass for each small batch."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from raydec.models.batch import ForwardBatch
from raydec.models.cache_config import CacheConfig, pages_for
from raydec.models.decoder import Decoder
from raydec.worker.model_runner import ForwardOutput, ModelRunner
from raydec_kernels import AttentionMetadata

_MAX_RECORDED_TOKENS = 16  # in a larger batch, Python takes too small a share of the time to matter
_SPAN_WIDTH = 3  # see `ForwardBatch.state_spans`


def can_record(model: Decoder, cache_config: CacheConfig) -> bool:
    """Returns whether a pass makes the same calls whatever its tokens. Collectives and resident pages need Python."""
    return hasattr(model.kernels, "capture") and model.group is None and cache_config.residency is None


class _StaticMetadata:
    """The arrays behind a recording's `AttentionMetadata`. They have room for one sequence per token."""

    def __init__(self, num_tokens: int, table_width: int) -> None:
        self._positions, self._cache_positions, self._slot_mapping = np.zeros((3, num_tokens), np.int64)
        self._query_start_loc = np.zeros(num_tokens + 1, np.int64)
        self._page_table = np.zeros((num_tokens, table_width), np.int64)

    def view(self) -> AttentionMetadata:
        arrays = (self._positions, self._cache_positions, self._slot_mapping, self._query_start_loc, self._page_table)
        return AttentionMetadata(*map(torch.from_numpy, arrays))

    def fill(self, metadata: AttentionMetadata) -> None:
        """Copies a batch's metadata in. The sequences past its last have no tokens."""
        num_sequences, table_width = metadata.page_table.shape
        self._positions[:] = metadata.positions.numpy()
        self._cache_positions[:] = metadata.cache_positions.numpy()
        self._slot_mapping[:] = metadata.slot_mapping.numpy()
        self._query_start_loc[:] = len(self._positions)
        self._query_start_loc[: num_sequences + 1] = metadata.query_start_loc.numpy()
        self._page_table[:num_sequences, :table_width] = metadata.page_table.numpy()


class _RecordedPass(NamedTuple):
    """A recording for one number of tokens, and the arrays that it reads."""

    replay: Callable[[], ForwardOutput]
    tokens: np.ndarray
    paged: _StaticMetadata
    ring: _StaticMetadata | None
    state_spans: np.ndarray


def _replay_if_small(
    passes: dict[int, _RecordedPass],
    table_width: int,
    run_eagerly: Callable[[ForwardBatch], ForwardOutput],
    batch: ForwardBatch,
) -> ForwardOutput:
    recorded = passes.get(batch.tokens.numel())
    if recorded is None or batch.paged.page_table.shape[1] > table_width:
        return run_eagerly(batch)
    recorded.tokens[:] = batch.tokens.numpy()
    recorded.paged.fill(batch.paged)
    if recorded.ring and batch.ring:
        recorded.ring.fill(batch.ring)
    if batch.state_spans is not None:
        recorded.state_spans[: len(batch.segments)] = batch.state_spans.numpy()
    return recorded.replay()._replace(logits_indices=batch.logits_indices)


class CpuModelRunner(ModelRunner):
    """Records the forward pass once for each small number of tokens. A replay gives the same bits as an eager pass.

    All are recorded here, since a step that had to record first would mislead the gate's cost model.
    `max_length` is the longest sequence. A replay's outputs are overwritten by the next one with as many tokens.
    """

    def __init__(self, model: Decoder, cache_config: CacheConfig, max_length: int) -> None:
        super().__init__(model, cache_config)
        table_width = pages_for(max_length)
        passes = {count: self._record(count, table_width) for count in range(1, _MAX_RECORDED_TOKENS + 1)}
        # A bound method would be a reference cycle, which would keep the weights in memory until the next collection.
        self.forward = partial(_replay_if_small, passes, table_width, self.forward)

    def _record(self, num_tokens: int, table_width: int) -> _RecordedPass:
        tokens = np.zeros(num_tokens, np.int64)
        paged = _StaticMetadata(num_tokens, table_width)
        ring = _StaticMetadata(num_tokens, self.ring_pages) if self.ring_pages else None
        state_spans = np.zeros((num_tokens, _SPAN_WIDTH), np.int64)
        batch = ForwardBatch(
            segments=[],
            tokens=torch.from_numpy(tokens),
            logits_indices=torch.empty(0),
            paged=paged.view(),
            ring=ring.view() if ring else None,
            state_spans=torch.from_numpy(state_spans),
        )
        kernels: Any = self.model.kernels
        return _RecordedPass(kernels.capture(partial(self.forward, batch)), tokens, paged, ring, state_spans)
