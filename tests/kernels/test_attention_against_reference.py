"""Attention and the delta rule against their torch twins, and both for batch invariance."""

import itertools
import math

import pytest
import torch

from raydec.core.scheduling.step_plan import Segment
from raydec.models.batch import build_attention_metadata
from raydec_kernels import DeltaRule, DeltaState
from tests.kernels.comparison import CPU, TWIN, assert_close, both


def run_attention(kernels, qkv, steps, kv_heads, size, gains, rotated=None, pages=16, window=0, sinks=None, **kind):
    """Feeds each sequence of `qkv` in the given steps, over scattered pages whose unused slots hold NaN."""
    table = torch.randperm(len(qkv) * pages, generator=torch.Generator().manual_seed(1)).view(-1, pages).tolist()
    cache = kernels.new_cache(len(qkv) * pages, kv_heads, size, **kind)
    cache.keys.fill_(math.nan)
    cache.values.fill_(math.nan)
    angles = torch.arange(256)[:, None] * 0.7 ** torch.arange((rotated or size) // 2)
    rotations = torch.cat([angles.cos(), angles.sin()], dim=1)
    done, results = [0] * len(qkv), [[] for _ in qkv]
    for counts in steps:
        active = [s for s, count in enumerate(counts) if count]
        segments = [Segment("", [0] * counts[s], done[s], [], 0) for s in active]
        batch = build_attention_metadata(segments, [table[s] for s in active], [0] * len(active))
        rows = torch.cat([qkv[s][done[s] : done[s] + counts[s]] for s in active])
        queries = kernels.rope_store(rows, batch, rotations, gains, 1e-6, cache)
        out = kernels.attend(queries, batch, cache, size**-0.5, window, sinks)
        for s, rows in zip(active, out.split([counts[s] for s in active]), strict=True):
            results[s].append(rows)
            done[s] += counts[s]
    return torch.cat([torch.cat(rows) for rows in results])


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(1, 1, 6), (9, 3, 64), (14, 2, 88), (4, 4, 128)])
@pytest.mark.parametrize("normed", [False, True])
def test_attention(heads, kv_heads, size, normed):
    qkv = [torch.randn(length, (heads + 2 * kv_heads) * size) for length in (150, 65, 1)]
    gains = torch.randn(2, size) if normed else None
    steps = [(140, 64, 0), (10, 1, 1)]
    assert_close(*(run_attention(k, qkv, steps, kv_heads, size, gains) for k in (CPU, TWIN)))


@both
def test_attention_rows_ignore_chunking_and_neighbours(kernels):
    qkv, gains = [3 * torch.randn(length, 10 * 24) for length in (200, 70)], torch.randn(2, 24)
    whole = run_attention(kernels, qkv, [(200, 70)], 2, 24, gains)
    for steps in ([(1, 0)] * 200 + [(0, 1)] * 70, [(61, 3), (5, 60), (63, 7), (71, 0)]):
        assert torch.equal(run_attention(kernels, qkv, steps, 2, 24, gains), whole)


@pytest.mark.parametrize(
    "kind",
    [
        {"window": 1},
        {"window": 37, "sinks": torch.linspace(-3, 3, 6)},
        {"window": 100},
        {"rotated": 8, "latent": True},
        {"rotated": 2, "fp8": True},
        {"rotated": 2, "fp8": True, "latent": True, "window": 70},
    ],
    ids=lambda kind: "-".join(kind),
)
def test_windows_sinks_latents_and_fp8(kind):
    qkv = [torch.randn(200, (8 if kind.get("latent") else 10) * 24)]
    whole = run_attention(CPU, qkv, [(200,)], 2, 24, None, **kind)
    assert_close(whole, run_attention(TWIN, qkv, [(200,)], 2, 24, None, **kind))
    ring = math.ceil((kind.get("window", 200) - 1 + 25) / 16)
    for steps in ([(1,)] * 200, [(25,)] * 8, [(3,), (22,), (15,)] * 5):
        assert torch.equal(run_attention(CPU, qkv, steps, 2, 24, None, pages=ring, **kind), whole)


@both
@pytest.mark.parametrize("latent", [False, True])
def test_an_fp8_cache_rounds_as_torch_does_and_saturates(kernels, latent):
    exact = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    sizes = torch.cat([exact, (exact[1:] + exact[:-1]) / 2, torch.tensor([460, 1e9, 1e-9])])
    keys, cache = torch.stack([sizes, -sizes]).view(16, 32), kernels.new_cache(1, 1, 32, True, latent)
    batch = build_attention_metadata([Segment("", [0] * 16, 0, [], 0)], [[0]], [0])
    kernels.rope_store(keys.repeat(1, 3 - latent), batch, torch.tensor([[1.0, 0.0]] * 16), None, 0.0, cache)
    assert cache.keys.nbytes == keys.numel()
    assert torch.equal(
        kernels.page_keys(cache, torch.tensor([0]))[0, 0], keys.clamp(-448, 448).to(cache.keys.dtype).float()
    )


def run_delta(kernels, x, rule, steps):
    """A step is (rows that stay, wrong rows after them, how far the matrices lag behind)."""
    state = DeltaState(torch.full((2, 4, 6, 19), math.nan), torch.full((2, 14, x.shape[1]), math.nan))
    outputs, absorbed = [], 0
    for (count, wrong, lag), end in zip(steps, itertools.accumulate(step[0] for step in steps), strict=True):
        rows = torch.cat([x[end - count : end], torch.randn(wrong + 2, x.shape[1])])
        segments = [Segment("", [0] * (count + wrong), end - count, [], 0), Segment("", [0, 0], 0, [], 0)]
        spans = torch.tensor([(1, absorbed, absorbed := max(end - lag, absorbed)), (0, 0, 2)])
        outputs.append(
            kernels.gated_delta(rows, build_attention_metadata(segments, [[0]] * 2, [0, 0]), spans, rule, state)[:count]
        )
    return torch.cat(outputs)


@both
def test_the_delta_rule_ignores_chunking_and_undoes_wrong_rows(kernels):
    channels = 2 * 2 * 6 + 4 * 19
    x, rule = torch.randn(60, channels + 8), DeltaRule(2, torch.randn(4, channels), torch.rand(4) / 4, torch.randn(4))
    whole = run_delta(kernels, x, rule, [(60, 0, 0)])
    assert_close(whole, run_delta(TWIN, x, rule, [(60, 0, 0)]))
    for steps in ([(1, 0, 0)] * 60, [(3, 5, 2)] * 20, [(1, 2, 1), (28, 4, 7), (1, 0, 0)] * 2):
        assert torch.equal(run_delta(kernels, x, rule, steps), whole)
