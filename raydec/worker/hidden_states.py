"""The target's tapped states, kept beside its KV cache: a row for each place in a page.

So a prefix hit has them too, and a drafter that is new, late or skipped can read what it has missed.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from raydec.worker.sampler import upload
from raydec.worker.shared_table import SharedTable
from raydec_kernels import PAGE_SIZE

_MOST_WAITING = 256  # rows


class ProjectedStates(NamedTuple):
    """What one drafter keeps of the taps."""

    project: Callable[[Tensor], Tensor]  # from [T, taps, H] to [T, width]
    table: SharedTable


class HiddenStateStore:
    """Rows wait until a drafter is about to read, so steps that draft nothing seldom pay for the projection."""

    def __init__(self, readers: Mapping[str, ProjectedStates], device: torch.device) -> None:
        self.readers, self._device = readers, device
        self._slots: list[int] = []
        self._waiting: list[Tensor] = []

    def add(self, slots: list[int], tapped: Tensor) -> None:
        self._slots += slots
        self._waiting.append(tapped[: len(slots)].clone())  # a graph's next replay overwrites it
        if len(self._slots) >= _MOST_WAITING:
            self._write()

    def _write(self) -> None:
        latest = {slot: row for row, slot in enumerate(self._slots)}  # a rejected draft's place is written again
        tapped = torch.cat(self._waiting)
        if len(latest) < len(tapped):
            tapped = tapped.index_select(0, upload(torch.tensor(list(latest.values())), self._device))
        for project, table in self.readers.values():
            rows = table.rows
            rows.index_copy_(0, upload(torch.tensor(list(latest)), rows.device), project(tapped).to(rows))
        self._slots, self._waiting = [], []

    @torch.inference_mode()
    def publish(self) -> None:
        """Afterwards any process can read every row."""
        if self._slots:
            self._write()
        if self._device.type == "cuda":
            torch.cuda.current_stream().synchronize()


def slots_of(pages: list[int], positions: range) -> list[int]:
    return [pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE for position in positions]


def read_states(rows: Tensor, slots: list[int], device: torch.device) -> Tensor:
    return rows.index_select(0, upload(torch.tensor(slots), rows.device)).to(device, torch.float32)
