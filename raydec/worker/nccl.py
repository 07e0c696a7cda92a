"""How ranks on GPUs exchange tensors. NCCL's transfers are ordered on the CUDA stream, so a graph can capture them."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from raydec.models.sharding import Shard
from raydec.worker.collectives import shard_widths

# Long enough for a peer that is compiling kernels. The replica detects a hung step much sooner by itself.
_TIMEOUT = timedelta(minutes=10)
_TAG = 0  # messages between two ranks are matched by their order alone
# The two ranks of a link between pipeline stages.
_SENDER = 0
_RECEIVER = 1


def _connect_nccl(store: dist.Store, rank: int, size: int) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = _TIMEOUT
    return dist.ProcessGroupNCCL(store, rank, size, options)


class NcclGroup:
    """The decoder's `ProcessGroup` on GPUs: a communicator for the rank's stage, and a link to each adjacent stage.

    `connect` makes a communicator from a store, a rank and a world size. Tests pass one that uses gloo.
    """

    def __init__(
        self,
        store: dist.Store,
        shard: Shard,
        device: torch.device,
        connect: Callable[[dist.Store, int, int], Any] = _connect_nccl,
    ) -> None:
        def join(name: str, rank: int, size: int) -> Any:
            return connect(dist.PrefixStore(name, store), rank, size)

        self._shard = shard
        self._device = device
        self._tp_group = None
        self._link_from_previous = None
        self._link_to_next = None
        if shard.tp_size > 1:
            self._tp_group = join(f"stage {shard.pp_rank}", shard.tp_rank, shard.tp_size)
        if not shard.is_first_stage:
            self._link_from_previous = join(f"link {shard.pp_rank} {shard.tp_rank}", _RECEIVER, 2)
        if not shard.is_last_stage:
            self._link_to_next = join(f"link {shard.pp_rank + 1} {shard.tp_rank}", _SENDER, 2)

    def _all_gather(self, local: Tensor) -> list[Tensor]:
        """Returns the tensor of every rank in the stage, in rank order."""
        group = self._tp_group
        if group is None:
            return [local]
        gathered = local.new_empty(self._shard.tp_size * len(local), local.shape[1])
        all_gather = getattr(group, "all_gather_single", None) or group._allgather_base  # its name before torch 2.13
        all_gather(gathered, local.contiguous()).wait()
        return list(gathered.chunk(self._shard.tp_size))

    def sum(self, partial: Tensor) -> Tensor:
        """Sums over the stage's ranks in rank order. NCCL's own all-reduce would break batch invariance."""
        first, *others = self._all_gather(partial)
        return sum(others, first)

    def gather(self, columns: Tensor, width: int) -> Tensor:
        """Returns all `width` columns on the stage's first rank. The other ranks get their own columns back."""
        widths = shard_widths(self._shard, width)
        parts = self._all_gather(pad(columns, (0, max(widths) - columns.shape[1])))  # all parts must be one size
        if self._shard.tp_rank:
            return columns
        return torch.cat([part[:, :part_width] for part, part_width in zip(parts, widths, strict=True)], dim=1)

    def receive(self, rows: int, width: int) -> Tensor:
        """Receives the residual stream from the previous pipeline stage."""
        assert self._link_from_previous is not None
        residual = torch.empty(rows, width, device=self._device)
        self._link_from_previous.recv([residual], _SENDER, _TAG).wait()
        return residual

    def send(self, residual: Tensor) -> None:
        """Sends the residual stream to the next pipeline stage. `wait` blocks only the CUDA stream, not the host."""
        assert self._link_to_next is not None
        self._link_to_next.send([residual], _RECEIVER, _TAG).wait()
