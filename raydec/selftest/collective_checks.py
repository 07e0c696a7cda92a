"""What ranks exchange: sums in rank order whatever the batch, and all of it inside a CUDA graph."""

import os
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from raydec.models.decoder import ProcessGroup
from raydec.models.sharding import Shard, all_shards
from raydec.selftest.clock import captured, seconds_of
from raydec.selftest.findings import Check, Figures
from raydec.worker.collectives import GlooGroup, join_store
from raydec.worker.nccl import NcclGroup

HOST = "127.0.0.1"
_WIDTH = 7168


def _take_device(on_gpu: bool, rank: int, size: int) -> torch.device:
    if not on_gpu:
        return torch.device("cpu")
    if size > torch.cuda.device_count():  # NCCL lets ranks share a GPU only if it takes them for different hosts
        os.environ.update(NCCL_HOSTID=f"rank {rank}", NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")
    torch.cuda.set_device(device := torch.device("cuda", rank % torch.cuda.device_count()))
    return device


def _expect(what: str, exchange: Callable[[], Tensor], own: Tensor, expected: Tensor) -> None:
    results = [exchange().clone()]
    if own.is_cuda:
        replay = captured(exchange)
        own.mul_(2)
        results.append(replay() / 2)
        own.div_(2)
    if not all(torch.equal(result, expected) for result in results):
        raise AssertionError(f"{what} is wrong")


def as_rank(on_gpu: bool, rank: int, size: int, port: int) -> Iterator[Check]:
    device = _take_device(on_gpu, rank, size)
    first, *others = parts = torch.randn(size, 8, _WIDTH, generator=torch.Generator().manual_seed(0)).to(device)
    own = parts[rank].clone()

    def join(shard: Shard) -> ProcessGroup:
        store = torch.distributed.PrefixStore(f"{shard.pp_size} stages", join_store(HOST, port))
        return NcclGroup(store, shard, device) if on_gpu else GlooGroup(store, shard, HOST)

    tensor_ranks, stage = join(Shard(rank, size)), all_shards(1, size, False)[rank]
    pipeline = join(stage)

    def pass_on() -> Tensor:
        total = own.clone() if stage.is_first_stage else own + pipeline.receive(*own.shape)
        if not stage.is_last_stage:
            pipeline.send(total)
        return total

    def exchange() -> Figures:
        total, side_by_side = sum(others, first), own if rank else torch.cat(list(parts), dim=1)
        _expect("a sum", lambda: tensor_ranks.sum(own) * 1, own, total)
        _expect("a sum by rows", lambda: torch.cat([tensor_ranks.sum(row) for row in own.split(1)]), own, total)
        _expect("a gather", lambda: tensor_ranks.gather(own, size * _WIDTH) * 1, own, side_by_side)
        _expect("what stages pass on", pass_on, own, sum(list(parts[rank:-1].flip(0)), parts[-1]))
        if size == 1 or (on_gpu and size > torch.cuda.device_count()):
            return {"timed": "no, since there is one rank or they share a GPU"}
        return {"microseconds for 8 tokens": 1e6 * seconds_of(lambda: tensor_ranks.sum(own), device)}

    yield f"collectives: rank {rank} of {size}", exchange
