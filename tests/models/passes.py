"""Runs a prompt through the model in a folder: with our forward pass on any TP/PP layout, and with transformers'."""

from concurrent.futures import ThreadPoolExecutor

import torch

from raydec.core.scheduling.step_plan import Segment
from raydec.core.settings import EngineSettings
from raydec.engine.startup.model_runner import build_kernels, build_runner
from raydec.engine.startup.resolve import resolve_config
from raydec.worker.collectives import GlooGroup, join_rendezvous_store, open_rendezvous_store
from tests.checkpoints import VOCAB, oracle

TOKENS = torch.randint(3, VOCAB, (150,), generator=torch.Generator().manual_seed(0)).tolist()  # no special tokens
_LOOPBACK = "127.0.0.1"


def our_logits(folder, tokens=TOKENS, chunk=150, **settings):
    """Our logits [tokens, vocabulary], from a prefill in chunks of `chunk` tokens."""
    return our_pass(folder, tokens, chunk, **settings)[0]


def our_pass(folder, tokens=TOKENS, chunk=150, **settings):
    """Returns rank 0's logits and model runner. Each rank is a thread, and they communicate by the real collectives."""
    engine_settings = EngineSettings(
        model=str(folder), kv_cache_tokens=256, max_running=1, state_snapshots=0, **settings
    )
    num_ranks = engine_settings.num_ranks
    resolved = resolve_config(engine_settings)[0]
    store = open_rendezvous_store(_LOOPBACK)

    def run_rank(shard):
        group = GlooGroup(join_rendezvous_store(_LOOPBACK, store.port), shard, _LOOPBACK) if num_ranks > 1 else None
        runner = build_runner(resolved, resolved.target, build_kernels(resolved, num_ranks), shard, group)
        pages = list(reversed(range(16)))  # out of order, so that a kernel must follow the page table
        logits = []
        for start in range(0, len(tokens), chunk):
            chunk_tokens = tokens[start : start + chunk]
            segment = Segment("a", chunk_tokens, start, pages, num_sampled=len(chunk_tokens))
            logits.append(runner.run([segment])[0])
        return logits, runner

    with ThreadPoolExecutor(num_ranks) as threads:
        results = list(threads.map(run_rank, resolved.shards))
    logits, runner = results[0]
    return torch.cat(logits), runner


@torch.no_grad()
def their_logits(folder, family=None, tokens=TOKENS):
    """transformers' logits [tokens, vocabulary]. Only a multimodal model needs `family`."""
    logits = oracle(folder, family)(torch.tensor([tokens])).logits[0]
    assert logits.std() > 0.5  # logits near zero would match within the tolerance whatever we computed
    return logits


def assert_same_logits(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=3e-4)
