"""Keeps the target's hidden states for learned drafters, in tables that have one row per KV cache slot.

The states are tapped from a few layers, like vLLM's auxiliary hidden states. Since they are stored by slot, a prefix
cache hit has them too, and a drafter that has restarted, timed out or been skipped can read what it missed.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from raydec.worker.sampler import upload
from raydec.worker.shared_table import SharedTable
from raydec_kernels import PAGE_SIZE

_MAX_PENDING_ROWS = 256  # this many rows are written out even if no drafter is about to read


class ProjectedStates(NamedTuple):
    """One drafter's projection of the tapped hidden states, and the table that holds its results."""

    project: Callable[[Tensor], Tensor]  # from [T, taps, H] to [T, the table's width]
    table: SharedTable


class HiddenStateStore:
    """Collects the tapped hidden states of each step, and projects them into each drafter's table.

    The projection is put off until a drafter is about to read, so steps that draft nothing seldom pay for it.
    """

    def __init__(self, projections: Mapping[str, ProjectedStates], device: torch.device) -> None:
        self.projections = projections  # by the drafter's name
        self._device = device
        self._pending_slots: list[int] = []
        self._pending_states: list[Tensor] = []

    def add(self, slot_mapping: list[int], tapped: Tensor) -> None:
        """Takes one step's hidden states, [T, taps, H]. Padding rows past the slot mapping are ignored."""
        self._pending_slots += slot_mapping
        self._pending_states.append(tapped[: len(slot_mapping)].clone())  # the next graph replay overwrites `tapped`
        if len(self._pending_slots) >= _MAX_PENDING_ROWS:
            self._flush()

    @torch.inference_mode()
    def publish(self) -> None:
        """Writes out the pending rows and waits for the device, after which any process can read every row."""
        if self._pending_slots:
            self._flush()
        if self._device.type == "cuda":
            torch.cuda.current_stream().synchronize()

    def _flush(self) -> None:
        # A rejected draft's slot is written again by a later step, so only the last row for each slot counts.
        row_by_slot = {slot: row for row, slot in enumerate(self._pending_slots)}
        tapped = torch.cat(self._pending_states)
        if len(row_by_slot) < len(tapped):
            tapped = tapped.index_select(0, upload(torch.tensor(list(row_by_slot.values())), self._device))
        for project, table in self.projections.values():
            slots = upload(torch.tensor(list(row_by_slot)), table.rows.device)
            table.rows.index_copy_(0, slots, project(tapped).to(table.rows))
        self._pending_slots = []
        self._pending_states = []


def slot_mapping_of(pages: list[int], positions: range) -> list[int]:
    """Returns the KV cache slot of each position of a sequence that has these pages."""
    return [pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE for position in positions]


def read_hidden_states(rows: Tensor, slots: list[int], device: torch.device) -> Tensor:
    """Returns the given slots' rows of a table of hidden states, as float32 on `device`."""
    return rows.index_select(0, upload(torch.tensor(slots), rows.device)).to(device, torch.float32)
