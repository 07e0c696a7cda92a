"""One forward pass of a folder's model: ours on any layout, and transformers'."""

from concurrent.futures import ThreadPoolExecutor

import torch

from raydec.core.scheduling.step_plan import Segment
from raydec.core.settings import EngineSettings
from raydec.engine.startup.build import build_kernels, build_runner
from raydec.engine.startup.resolve import resolve_config
from raydec.worker.collectives import GlooGroup, join_store, open_store
from tests.checkpoints import VOCAB, oracle

TOKENS = torch.randint(3, VOCAB, (150,), generator=torch.Generator().manual_seed(0)).tolist()


def our_logits(folder, tokens=TOKENS, chunk=150, **settings):
    return our_pass(folder, tokens, chunk, **settings)[0]


def our_pass(folder, tokens=TOKENS, chunk=150, **settings):
    """Rank 0's logits and runner. The ranks are threads, joined by the real collectives."""
    chosen = EngineSettings(model=str(folder), kv_cache_tokens=256, max_running=1, state_snapshots=0, **settings)
    resolved, store = resolve_config(chosen)[0], open_store("127.0.0.1")

    def rank(shard):
        group = GlooGroup(join_store("127.0.0.1", store.port), shard, "127.0.0.1") if chosen.ranks > 1 else None
        runner = build_runner(resolved, resolved.target, build_kernels(resolved, chosen.ranks), shard, group)
        pieces = [(tokens[at : at + chunk], at) for at in range(0, len(tokens), chunk)]
        pages = list(reversed(range(16)))
        return [runner.run([Segment("a", *piece, pages, len(piece[0]))])[0] for piece in pieces], runner

    with ThreadPoolExecutor(chosen.ranks) as threads:
        (logits, runner), *_ = threads.map(rank, resolved.shards)
    return torch.cat(logits), runner


@torch.no_grad()
def their_logits(folder, family=None, tokens=TOKENS):
    logits = oracle(folder, family)(torch.tensor([tokens])).logits[0]
    assert logits.std() > 0.5
    return logits


def assert_same_logits(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=3e-4)
