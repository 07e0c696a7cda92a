"""The runner for an EAGLE-3 or MTP drafter on the CPU kernels, which replays a recording of each small pass.

Such a network has one layer, so an eager pass spends several times as long in Python as in its kernels.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raydec.core.speculation.draft_command import DraftCommand, DraftRows
from raydec.models.batch import ForwardBatch, attention_indices, ring_tables
from raydec.models.learned.networks import ChainNetwork, DraftNetwork
from raydec.worker.cpu_model_runner import StaticMetadata
from raydec.worker.draft_runner import DraftOutput, DraftRunner, ring_segments

_MAX_RECORDED_ROWS = 8


def can_record_drafter(network: DraftNetwork) -> bool:
    return isinstance(network, ChainNetwork) and hasattr(network.kernels, "capture") and network.group is None


class _RecordedRows:
    """A recording of a function of a batch and its hidden states, for one number of rows."""

    def __init__(self, runner: DraftRunner, function: Callable[[ForwardBatch, Tensor], Any], num_rows: int) -> None:
        self._ring_pages = runner.ring_pages
        self._tokens = np.zeros(num_rows, np.int64)
        self._states = torch.zeros(num_rows, len(runner.network.final_norm))
        self._ring = StaticMetadata(num_rows, torch.zeros(num_rows, runner.ring_pages, dtype=torch.int64))
        self._ring_table = self._ring.page_table.numpy()
        self._first_pages: list[int] = []  # of the rings that `_ring_table` holds
        tokens = torch.from_numpy(self._tokens)
        ring = self._ring.view()
        batch = ForwardBatch([], tokens, logits_indices=tokens[:0], paged=ring, ring=ring, state_spans=None)
        kernels: Any = runner.network.kernels
        self._replay = kernels.capture(partial(function, batch, self._states))

    def __call__(self, rows: list[DraftRows], states: Tensor) -> Any:
        segments = ring_segments(rows)
        tables = ring_tables(segments, self._ring_pages)
        first_pages = [table.start for table in tables]
        if first_pages != self._first_pages:
            self._ring_table[: len(rows)] = tables
            self._first_pages = first_pages
        self._tokens[:] = [token for each in rows for token in each.tokens]
        self._ring.fill(attention_indices(segments, tables, [0] * len(rows)))
        self._states.copy_(states)
        return self._replay()


class CpuChainRunner(DraftRunner):
    """A replay gives the same bits as an eager pass. Its outputs are overwritten by the next one with as many rows."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        counts = range(1, _MAX_RECORDED_ROWS + 1)
        self._context_passes = {count: _RecordedRows(self, self._store_context, count) for count in counts}
        self._draft_passes = {count: _RecordedRows(self, self._forward_with_head, count) for count in counts}

    def _forward_with_head(self, batch: ForwardBatch, states: Tensor) -> tuple[DraftOutput, Tensor]:
        hidden, _, next_states = self._forward(batch, states)
        assert next_states is not None
        return DraftOutput(hidden, self.head.logits(hidden)), next_states

    def store_context(self, command: DraftCommand) -> None:
        if recorded := self._context_passes.get(len(command.hidden_slots)):
            recorded(command.rows, self.hidden_states.read(command.hidden_slots))
        else:
            super().store_context(command)

    def draft(self, command: DraftCommand, target_samples: Tensor | None = None) -> DraftOutput:
        recorded = self._draft_passes.get(len(command.rows))
        if recorded is None:
            return super().draft(command)
        output: DraftOutput
        output, self._next_states = recorded(command.rows, self._chain_states(command))
        return output
