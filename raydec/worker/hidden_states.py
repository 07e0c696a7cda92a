"""Keeps the target's hidden states for learned drafters, in tables that have one row per KV cache slot.

The states are tapped from a few layers, like vLLM's auxiliary hidden states. Since they are stored by slot, a prefix
cache hit has them too, and a drafter that has restarted, timed out or been skipped can read what it missed.

Usually each drafter has a table of its own projection of the taps. Where drafters may be replaced, or learn, one table
holds the taps themselves, and each drafter projects what it reads.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from raydec.models.process_group import ProcessGroup
from raydec.models.sharding import Shard
from raydec.worker.shared_table import Opener, SharedTable
from raydec.worker.transfers import upload
from raydec_kernels import PAGE_SIZE

ALL_TAPS = "*"  # the name of the table of unprojected taps, which no drafter can have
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
        self._is_shared = False  # with another process

    def openers(self) -> dict[str, Opener]:
        """Returns, per drafter, a function that maps its table in another process on this host."""
        self._is_shared = True
        return {name: projected.table.opener() for name, projected in self.projections.items()}

    def add(self, slot_mapping: list[int], tapped: Tensor) -> None:
        """Takes one step's hidden states, [T, taps, H]. Padding rows past the slot mapping are ignored."""
        self._pending_slots += slot_mapping
        self._pending_states.append(tapped[: len(slot_mapping)])
        if len(self._pending_slots) >= _MAX_PENDING_ROWS:
            self.flush()

    def copy_pending(self) -> None:
        """Call this before each forward pass, which may overwrite the tensor that was last added."""
        if self._pending_states:
            self._pending_states[-1] = self._pending_states[-1].clone()

    def publish(self) -> None:
        """Writes out the pending rows. If another process reads them, it also waits for the device."""
        self.flush()
        if self._is_shared and self._device.type == "cuda":
            torch.cuda.current_stream().synchronize()

    @torch.inference_mode()
    def flush(self) -> None:
        """Writes out the pending rows, ahead of any later work that this process queues."""
        if not self._pending_slots:
            return
        # A rejected draft's slot is written again by a later step, so only the last row for each slot counts.
        row_by_slot = {slot: row for row, slot in enumerate(self._pending_slots)}
        tapped = torch.cat(self._pending_states) if len(self._pending_states) > 1 else self._pending_states[0]
        if len(row_by_slot) < len(tapped):
            tapped = tapped.index_select(0, upload(torch.tensor(list(row_by_slot.values())), self._device))
        for project, table in self.projections.values():
            slots = upload(torch.tensor(list(row_by_slot)), table.rows.device)
            table.rows.index_copy_(0, slots, project(tapped).to(table.rows))
        self._pending_slots = []
        self._pending_states = []


def slot_mapping_of(pages: Sequence[int], positions: range) -> list[int]:
    """Returns the KV cache slot of each position of a sequence that has these pages."""
    return [pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE for position in positions]


def read_hidden_states(rows: Tensor, slots: list[int], device: torch.device) -> Tensor:
    """Returns the given slots' rows of a table of hidden states, as float32 on `device`."""
    return rows.index_select(0, upload(torch.tensor(slots), rows.device)).to(device, torch.float32)


class HiddenStateReader:
    """Gives one shard of a learned drafter whole rows of hidden states, [rows, `width`], passed through `norm`.

    If the table `is_split`, each shard has its own columns of it. Otherwise the first has all, and the others none.
    `project` is given if the table holds `num_taps` unprojected states of `tap_width` values each.
    """

    def __init__(
        self,
        *,
        width: int,
        norm: Callable[[Tensor], Tensor],
        device: torch.device,
        shard: Shard,
        group: ProcessGroup | None,
        is_split: bool,
        project: Callable[[Tensor], Tensor] | None = None,
        num_taps: int = 0,
        tap_width: int = 0,
    ) -> None:
        self._project = project
        self._num_taps = num_taps
        self._width = width
        self._norm = norm
        self._device = device
        self._group = group
        self._is_split = is_split
        self._has_table = is_split or shard.tp_rank == 0
        # This one page serves the warm-up, which may come before the target has allocated the table.
        table_width = num_taps * tap_width or (len(shard.local_range(width)) if is_split else width)
        self._table = torch.zeros(PAGE_SIZE, table_width, device=device)
        self._flush: Callable[[], None] = lambda: None

    def attach(self, table: Tensor, store: HiddenStateStore | None = None) -> None:
        """Reads from `table` from now on. `store` is the one that writes it, if that is in this process."""
        self._table = table
        if store:
            self._flush = store.flush

    def read(self, slots: list[int]) -> Tensor:
        self._flush()
        if self._has_table:
            rows = read_hidden_states(self._table, slots, self._device)
            if self._project:
                rows = self._project(rows.view(len(slots), self._num_taps, -1)).float()
        else:
            rows = torch.zeros(len(slots), self._width, device=self._device)
        if self._group:
            rows = self._group.gather(rows, self._width, to_all=True) if self._is_split else self._group.sum(rows)
        return self._norm(rows)
