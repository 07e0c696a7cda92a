"""One rank's part of the prefix cache's tier in host memory. `HostTier` decides what it holds."""

from functools import cached_property

import torch
from torch import Tensor

from raydec.core.scheduling.step_plan import HostCopies
from raydec.worker.transfers import upload

_MAX_STAGED_BYTES = 64 << 20  # bounds the device memory that a copy passes through


class HostCache:
    """Copies rows of `tensors`, which all have one row per page or per state slot, to host memory and back.

    A slot holds that row of every tensor as plain bytes, so a prefix comes back with the same bits.
    """

    def __init__(self, tensors: list[Tensor], num_slots: int) -> None:
        self._tensors = [tensor.view(len(tensor), -1).view(torch.uint8) for tensor in tensors]
        self._widths = [tensor.shape[1] for tensor in self._tensors]
        self._num_slots = num_slots

    @cached_property
    def _slots(self) -> Tensor:
        """It isn't pinned, so that it takes memory only as it fills."""
        return torch.empty(self._num_slots, sum(self._widths), dtype=torch.uint8)

    def copy(self, copies: HostCopies) -> None:
        if not self._tensors:  # this pipeline stage has no layer of that kind
            return
        for rows, slots in self._batches(copies.saves):
            staged = torch.cat([tensor.index_select(0, rows) for tensor in self._tensors], dim=1)
            self._slots.index_copy_(0, slots, staged.cpu())
        for rows, slots in self._batches(copies.loads):
            staged = self._slots.index_select(0, slots).to(rows.device)
            for tensor, part in zip(self._tensors, staged.split(self._widths, dim=1), strict=True):
                tensor.index_copy_(0, rows, part)

    def _batches(self, pairs: list[tuple[int, int]]) -> list[tuple[Tensor, Tensor]]:
        """Returns the device's rows, on the device, with the slots for them."""
        if not pairs:
            return []
        batches = torch.tensor(pairs).split(max(_MAX_STAGED_BYTES // sum(self._widths), 1))
        return [(upload(batch[:, 0].contiguous(), self._tensors[0].device), batch[:, 1]) for batch in batches]
