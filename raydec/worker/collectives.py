"""What ranks exchange within a stage and between stages, over torch.distributed."""

import itertools
import socket
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any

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


def min_across_ranks(store: dist.Store, rank: int, size: int) -> Callable[[int], int]:
    """A function that every rank calls in turn, and that gives the least of their values once all have."""
    turns = itertools.count()

    def least(value: int) -> int:
        turn = next(turns)
        store.set(f"least {turn} {rank}", str(value))
        return min(int(store.get(f"least {turn} {each}")) for each in range(size))

    return least


class GlooGroup:
    """Ranks are numbered as `all_shards` lists them, from the last stage to the first."""

    def __init__(self, store: dist.Store, shard: Shard, host: str) -> None:
        options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=host)]
        options._timeout = _TIMEOUT
        self._shard, self._leader = shard, (shard.pp_size - 1 - shard.pp_rank) * shard.tp_size
        self._own = self._leader + shard.tp_rank
        self._stage = range(self._leader, self._leader + shard.tp_size)
        self._group: Any = dist.ProcessGroupGloo(store, self._own, shard.tp_size * shard.pp_size, options)
        self._sending: deque[Any] = deque()

    def sum(self, partial: Tensor) -> Tensor:
        """Gathers, then adds in rank order: an all-reduce's order depends on an element's place in the batch."""
        parts = {rank: partial if rank == self._own else torch.empty_like(partial) for rank in self._stage}
        peers = [rank for rank in self._stage if rank != self._own]
        transfers = [self._group.recv([parts[peer]], peer, 0) for peer in peers]
        for transfer in transfers + [self._group.send([partial], peer, 0) for peer in peers]:
            transfer.wait()
        first, *others = parts.values()
        return sum(others, first)

    def gather(self, columns: Tensor, width: int) -> Tensor:
        if self._own != self._leader:
            self._group.send([columns], self._leader, 0).wait()
            return columns
        shares = [replace(self._shard, tp_rank=rank).part(width) for rank in range(1, self._shard.tp_size)]
        parts = [columns.new_empty(len(columns), len(share)) for share in shares]
        for transfer in [self._group.recv([part], peer, 0) for part, peer in zip(parts, self._stage[1:], strict=True)]:
            transfer.wait()
        return torch.cat([columns, *parts], dim=1) if parts else columns

    def receive(self, rows: int, width: int) -> Tensor:
        residual = torch.empty(rows, width)
        self._group.recv([residual], self._own + self._shard.tp_size, 0).wait()
        return residual

    def send(self, residual: Tensor) -> None:
        self._sending.append(self._group.send([residual], self._own - self._shard.tp_size, 0))
        if len(self._sending) > self._shard.pp_size:  # no more batches than that are in flight, so it has arrived
            self._sending.popleft().wait()
