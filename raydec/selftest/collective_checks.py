"""Sums across ranks: in rank order whatever the batch, and inside a CUDA graph."""

from collections.abc import Iterator

import torch

from raydec.models.decoder import Group
from raydec.models.sharding import Shard
from raydec.selftest.clock import seconds_of
from raydec.selftest.findings import Check, Figures
from raydec.worker.collectives import GlooGroup, join_store
from raydec.worker.nccl import NcclGroup

HOST = "127.0.0.1"


def as_rank(on_gpu: bool, rank: int, size: int, port: int) -> Iterator[Check]:
    device, store = torch.device("cuda", rank) if on_gpu else torch.device("cpu"), join_store(HOST, port)
    if on_gpu:
        torch.cuda.set_device(device)
    group: Group = NcclGroup(store, Shard(rank, size), device) if on_gpu else GlooGroup(store, Shard(rank, size), HOST)
    first, *others = parts = torch.randn(size, 8, 7168, generator=torch.Generator().manual_seed(0)).to(device)

    def add_up() -> Figures:
        own, expected = parts[rank].clone(), sum(others, first)
        results = [group.sum(own).clone(), torch.cat([group.sum(row) for row in own.split(1)])]
        if captured := on_gpu and size > 1:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                doubled = group.sum(own)
            own.mul_(2)
            graph.replay()
            results.append(doubled / 2)
        if not all(torch.equal(result, expected) for result in results):
            raise AssertionError("a sum is not the one in rank order")
        return {
            "microseconds for 8 tokens": 1e6 * seconds_of(lambda: group.sum(own), device, captured),
            "captured": captured,
        }

    yield f"collectives: rank {rank} of {size}", add_up
