"""The model runner for the CPU kernels, which replays a recording of the forward pass for each small batch."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from raydec.core.scheduling.step_plan import Segment
from raydec.models.batch import (
    STATE_SPAN_WIDTH,
    AttentionIndices,
    ForwardBatch,
    attention_indices,
    logit_rows,
    ring_tables,
    state_spans_of,
)
from raydec.models.cache_config import CacheConfig
from raydec.models.decoder import Decoder
from raydec.worker.model_runner import ForwardOutput, ModelRunner, forward_with_head
from raydec_kernels import AttentionMetadata

_MAX_RECORDED_TOKENS = 16  # in a larger batch, Python takes too small a share of the time to matter
_MAX_ROWS_WITH_HEAD = 1  # a larger batch may not need the logits of all its rows


def can_record(model: Decoder, cache_config: CacheConfig) -> bool:
    """Returns whether a pass makes the same calls whatever its tokens. Collectives and resident pages need Python."""
    return hasattr(model.kernels, "capture") and model.group is None and cache_config.residency is None


class StaticMetadata:
    """The arrays behind a recording's `AttentionMetadata`. Each token may be a sequence of its own."""

    def __init__(self, num_tokens: int, page_table: torch.Tensor) -> None:
        self._positions, self._cache_positions, self._slot_mapping = np.zeros((3, num_tokens), np.int64)
        self.page_table = page_table[:num_tokens]
        self._query_start_loc = np.zeros(len(self.page_table) + 1, np.int64)

    def view(self) -> AttentionMetadata:
        arrays = (self._positions, self._cache_positions, self._slot_mapping, self._query_start_loc)
        positions, cache_positions, slot_mapping, query_start_loc = map(torch.from_numpy, arrays)
        return AttentionMetadata(positions, cache_positions, slot_mapping, query_start_loc, self.page_table)

    def fill(self, indices: AttentionIndices) -> None:
        """Copies a batch's indices in. The sequences past its last have no tokens."""
        self._positions[:] = indices.positions
        self._cache_positions[:] = indices.cache_positions
        self._slot_mapping[:] = indices.slot_mapping
        self._query_start_loc[:] = len(self._positions)
        self._query_start_loc[: len(indices.query_start_loc)] = indices.query_start_loc


class _RecordedPass(NamedTuple):
    """A recording for one number of tokens, and the arrays that it reads."""

    replay: Callable[[], ForwardOutput]
    tokens: np.ndarray
    logits_indices: np.ndarray
    paged: StaticMetadata
    ring: StaticMetadata | None
    state_spans: np.ndarray


class CpuModelRunner(ModelRunner):
    """Records the forward pass once for each small number of tokens. A replay gives the same bits as an eager pass.

    All are recorded here, since a step that had to record first would mislead the gate's cost model.
    `max_length` is the longest sequence. A replay's outputs are overwritten by the next one with as many tokens.
    """

    def __init__(self, model: Decoder, cache_config: CacheConfig, max_length: int) -> None:
        super().__init__(model, cache_config, max_length)
        self._passes = {count: self._record(count) for count in range(1, _MAX_RECORDED_TOKENS + 1)}

    def _run_forward(self, segments: list[Segment]) -> ForwardOutput:
        """Writes a small batch straight into a recording's arrays, since torch calls are slow from a cold cache."""
        tokens = [token for segment in segments for token in segment.tokens]
        recorded = self._passes.get(len(tokens))
        if recorded is None:
            return super()._run_forward(segments)
        recorded.tokens[:] = tokens
        num_evicted = [segment.num_evicted for segment in segments]
        recorded.paged.fill(attention_indices(segments, [segment.pages for segment in segments], num_evicted))
        if recorded.ring:
            tables = ring_tables(segments, self.ring_pages)
            recorded.ring.fill(attention_indices(segments, tables, [0] * len(segments)))
            recorded.ring.page_table.numpy()[: len(segments)] = tables
        if self._recurrent:
            recorded.state_spans[: len(segments)] = state_spans_of(segments)
        rows = logit_rows(segments)
        recorded.logits_indices[: len(rows)] = rows
        return recorded.replay()

    def _record(self, num_tokens: int) -> _RecordedPass:
        tokens, logits_indices = np.zeros((2, num_tokens), np.int64)
        paged = StaticMetadata(num_tokens, self.page_tables.table)
        ring = None
        if self.ring_pages:
            ring = StaticMetadata(num_tokens, torch.zeros(len(paged.page_table), self.ring_pages, dtype=torch.int64))
        state_spans = np.zeros((len(paged.page_table), STATE_SPAN_WIDTH), np.int64)
        batch = ForwardBatch(
            segments=[],
            tokens=torch.from_numpy(tokens),
            logits_indices=torch.from_numpy(logits_indices),
            paged=paged.view(),
            ring=ring.view() if ring else None,
            state_spans=torch.from_numpy(state_spans),
        )
        kernels: Any = self.model.kernels
        replay = kernels.capture(partial(forward_with_head, self.model, self.forward, _MAX_ROWS_WITH_HEAD, batch))
        return _RecordedPass(replay, tokens, logits_indices, paged, ring, state_spans)
