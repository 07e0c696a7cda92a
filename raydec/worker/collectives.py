"""Sums across tensor-parallel ranks, over torch.distributed."""

import socket
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from raydec.models.sharding import Shard

_TIMEOUT = timedelta(minutes=30)  # ranks may finish loading far apart; the replica watches for hangs


def open_store(host: str) -> dist.TCPStore:
    """Rank 0's meeting point. Left to itself, a TCPStore would listen on every interface."""
    listener = socket.create_server((host, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        host, port, is_master=True, timeout=_TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def join_store(host: str, port: int) -> dist.TCPStore:
    return dist.TCPStore(host, port, timeout=_TIMEOUT)


class GlooGroup:
    def __init__(self, store: dist.Store, shard: Shard, host: str) -> None:
        options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=host)]
        options._timeout = _TIMEOUT
        self._group = dist.ProcessGroupGloo(store, shard.rank, shard.size, options)
        self._shard = shard
        self._peers = [rank for rank in range(shard.size) if rank != shard.rank]

    def sum(self, partial: Tensor) -> Tensor:
        """Gathers, then adds in rank order: an all-reduce's order depends on an element's place in the batch."""
        parts = [partial if rank == self._shard.rank else torch.empty_like(partial) for rank in range(self._shard.size)]
        transfers = [self._group.recv([parts[peer]], peer, 0) for peer in self._peers]  # type: ignore[attr-defined]
        transfers += [self._group.send([partial], peer, 0) for peer in self._peers]  # type: ignore[attr-defined]
        for transfer in transfers:
            transfer.wait()
        return sum(parts[1:], parts[0])
