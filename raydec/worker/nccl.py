"""What ranks on GPUs exchange. Its transfers are ordered on the stream, so a CUDA graph can hold them."""

from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from raydec.models.sharding import Shard

# For a peer that is compiling. One that hangs later is found sooner by the replica, which watches each step.
_TIMEOUT = timedelta(minutes=10)


def _nccl(store: dist.Store, rank: int, size: int) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = _TIMEOUT
    return dist.ProcessGroupNCCL(store, rank, size, options)


class NcclGroup:
    def __init__(
        self,
        store: dist.Store,
        shard: Shard,
        device: torch.device,
        connect: Callable[[dist.Store, int, int], Any] = _nccl,
    ) -> None:
        def group(name: str, rank: int, size: int) -> Any:
            return connect(dist.PrefixStore(name, store), rank, size)

        self._shard, self._device = shard, device
        self._stage = group(f"stage {shard.pp_rank}", shard.tp_rank, shard.tp_size) if shard.tp_size > 1 else None
        self._before = None if shard.is_first_stage else group(f"link {shard.pp_rank} {shard.tp_rank}", 1, 2)
        self._after = None if shard.is_last_stage else group(f"link {shard.pp_rank + 1} {shard.tp_rank}", 0, 2)

    def _everyones(self, own: Tensor) -> list[Tensor]:
        if self._stage is None:
            return [own]
        parts = own.new_empty(self._shard.tp_size * len(own), own.shape[1])
        gather = getattr(self._stage, "all_gather_single", None) or self._stage._allgather_base  # before torch 2.13
        gather(parts, own.contiguous()).wait()
        return list(parts.chunk(self._shard.tp_size))

    def sum(self, partial: Tensor) -> Tensor:
        first, *others = self._everyones(partial)
        return sum(others, first)

    def gather(self, columns: Tensor, width: int) -> Tensor:
        widths = [len(replace(self._shard, tp_rank=rank).part(width)) for rank in range(self._shard.tp_size)]
        parts = self._everyones(pad(columns, (0, max(widths) - columns.shape[1])))
        if self._shard.tp_rank:
            return columns
        return torch.cat([part[:, :own] for part, own in zip(parts, widths, strict=True)], dim=1)

    def receive(self, rows: int, width: int) -> Tensor:
        assert self._before is not None
        residual = torch.empty(rows, width, device=self._device)
        self._before.recv([residual], 0, 0).wait()
        return residual

    def send(self, residual: Tensor) -> None:
        assert self._after is not None
        self._after.send([residual], 1, 0).wait()  # the stream waits, and the host goes on
