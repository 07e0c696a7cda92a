"""Every family's shards, on threads joined by the real collectives."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from raydec.core.plan import Segment
from raydec.core.settings import EngineSettings
from raydec.engine.assemble import build_kernels, build_runner
from raydec.engine.prepare import prepare
from raydec.models.sharding import Shard
from raydec.worker.collectives import GlooGroup, join_store, open_store
from tests.checkpoints import FAMILIES

TOKENS = list(range(5, 45))


def sharded_logits(folder, size, chunk):
    blueprint, _ = prepare(EngineSettings(model=folder, kv_cache_tokens=64, threads=1))
    store = open_store("127.0.0.1")

    def rank(index):
        shard = Shard(index, size)
        group = GlooGroup(join_store("127.0.0.1", store.port), shard, "127.0.0.1") if size > 1 else None
        runner = build_runner(blueprint, blueprint.target, build_kernels(blueprint), shard, group)
        pieces = [(TOKENS[at : at + chunk], at) for at in range(0, len(TOKENS), chunk)]
        return torch.cat(
            [runner.logits([Segment("a", *piece, [0, 1, 2], len(piece[0]))])[0] for piece in pieces]
        ), group

    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(rank, range(size)))[0][0]  # noqa: RUF015  # every rank must finish


@pytest.mark.parametrize("size", [2, 4, 8])
@pytest.mark.parametrize("family", FAMILIES)
def test_shards_add_up_to_the_whole_whatever_the_chunks(tiny, family, size):
    sharded = sharded_logits(tiny(family), size, 40)
    torch.testing.assert_close(sharded, sharded_logits(tiny(family), 1, 40), rtol=1e-4, atol=1e-4)
    assert torch.equal(sharded, sharded_logits(tiny(family), size, 7))
