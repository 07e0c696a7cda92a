"""Compares CPU attention and the gated delta rule with the reference, and checks both for batch invariance."""

import math

import pytest
import torch

from raydec.core.scheduling.step_plan import Segment
from raydec.models.batch import build_attention_metadata
from raydec_kernels import PAGE_SIZE, DeltaRule, DeltaState
from tests.kernels.comparison import CPU, REFERENCE, assert_close, on_both_backends


def metadata_for(position_ranges, page_tables):
    """Describes a batch that has one sequence for each range of positions."""
    segments = [Segment("", [0] * len(positions), positions.start, [], 0) for positions in position_ranges]
    return build_attention_metadata(segments, page_tables, [0] * len(segments))


def run_attention(
    kernels,
    qkv,
    steps,
    num_kv_heads,
    head_dim,
    qk_norm_weights=None,
    rotary_dim=None,
    pages_per_sequence=16,
    window=0,
    sinks=None,
    **cache_options,
):
    """Runs RoPE and attention over the sequences in `qkv`, and returns all their outputs, sequence by sequence.

    Each step lists how many tokens of each sequence are in that batch. Pages are scattered, and unused slots hold NaN.
    """
    num_pages = len(qkv) * pages_per_sequence
    page_table = torch.randperm(num_pages, generator=torch.Generator().manual_seed(1)).view(len(qkv), -1).tolist()
    cache = kernels.new_cache(num_pages, num_kv_heads, head_dim, **cache_options)
    cache.keys.fill_(math.nan)
    cache.values.fill_(math.nan)
    angles = torch.arange(256)[:, None] * 0.7 ** torch.arange((rotary_dim or head_dim) // 2)
    cos_sin_cache = torch.cat([angles.cos(), angles.sin()], dim=1)
    num_cached = [0] * len(qkv)
    outputs = [[] for _ in qkv]
    for token_counts in steps:
        batch = {s: range(num_cached[s], num_cached[s] + count) for s, count in enumerate(token_counts) if count}
        metadata = metadata_for(batch.values(), [page_table[s] for s in batch])
        rows = torch.cat([qkv[s][positions.start : positions.stop] for s, positions in batch.items()])
        queries = kernels.rope_store(rows, metadata, cos_sin_cache, qk_norm_weights, 1e-6, cache)
        out = kernels.attend(queries, metadata, cache, head_dim**-0.5, window, sinks)
        for s, output in zip(batch, out.split([token_counts[s] for s in batch]), strict=True):
            outputs[s].append(output)
            num_cached[s] += token_counts[s]
    return torch.cat([torch.cat(chunks) for chunks in outputs])


@pytest.mark.parametrize(("num_heads", "num_kv_heads", "head_dim"), [(1, 1, 6), (9, 3, 64), (14, 2, 88), (4, 4, 128)])
@pytest.mark.parametrize("qk_norm", [False, True])
def test_attention(num_heads, num_kv_heads, head_dim, qk_norm):
    qkv = [torch.randn(length, (num_heads + 2 * num_kv_heads) * head_dim) for length in (150, 65, 1)]
    qk_norm_weights = torch.randn(2, head_dim) if qk_norm else None
    steps = [(140, 64, 0), (10, 1, 1)]
    assert_close(*(run_attention(k, qkv, steps, num_kv_heads, head_dim, qk_norm_weights) for k in (CPU, REFERENCE)))


@on_both_backends
def test_attention_does_not_depend_on_chunking_or_on_other_sequences(kernels):
    qkv = [3 * torch.randn(length, 10 * 24) for length in (200, 70)]
    options = {"num_kv_heads": 2, "head_dim": 24, "qk_norm_weights": torch.randn(2, 24)}
    in_one_step = run_attention(kernels, qkv, [(200, 70)], **options)
    for steps in ([(1, 0)] * 200 + [(0, 1)] * 70, [(61, 3), (5, 60), (63, 7), (71, 0)]):
        assert torch.equal(run_attention(kernels, qkv, steps, **options), in_one_step)


@pytest.mark.parametrize(
    "variant",
    [
        {"window": 1},
        {"window": 37, "sinks": torch.linspace(-3, 3, 6)},
        {"window": 100},
        {"rotary_dim": 8, "latent": True},
        {"rotary_dim": 2, "dtype": "fp8"},
        {"rotary_dim": 2, "dtype": "fp8", "latent": True, "window": 70},
        {"rotary_dim": 2, "dtype": "bf16"},
        {"rotary_dim": 2, "dtype": "bf16", "latent": True},
    ],
    ids=lambda variant: "-".join(value if key == "dtype" else key for key, value in variant.items()),
)
def test_sliding_windows_sinks_mla_and_smaller_caches(variant):
    qkv = [torch.randn(200, (8 if variant.get("latent") else 10) * 24)]
    options = {"num_kv_heads": 2, "head_dim": 24} | variant
    in_one_step = run_attention(CPU, qkv, [(200,)], **options)
    assert_close(in_one_step, run_attention(REFERENCE, qkv, [(200,)], **options))
    # The smallest ring buffer that holds the window and the largest step, of 25 tokens.
    ring_pages = math.ceil((variant.get("window", 200) - 1 + 25) / PAGE_SIZE)
    for steps in ([(1,)] * 200, [(25,)] * 8, [(3,), (22,), (15,)] * 5):
        assert torch.equal(run_attention(CPU, qkv, steps, pages_per_sequence=ring_pages, **options), in_one_step)


@on_both_backends
@pytest.mark.parametrize("latent", [False, True])
def test_an_fp8_cache_rounds_as_torch_does_and_saturates(kernels, latent):
    representable = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (representable[1:] + representable[:-1]) / 2
    out_of_range = torch.tensor([460, 1e9, 1e-9])
    magnitudes = torch.cat([representable, ties, out_of_range])
    keys = torch.stack([magnitudes, -magnitudes]).view(16, 32)
    cache = kernels.new_cache(num_pages=1, num_kv_heads=1, head_dim=32, dtype="fp8", latent=latent)
    qkv = keys.repeat(1, 2 if latent else 3)
    no_rotation = torch.tensor([[1.0, 0.0]] * 16)
    kernels.rope_store(qkv, metadata_for([range(16)], [[0]]), no_rotation, None, 0.0, cache)
    assert cache.keys.nbytes == keys.numel()
    cached = kernels.page_keys(cache, torch.tensor([0]))[0, 0]
    assert torch.equal(cached, keys.clamp(-448, 448).to(cache.keys.dtype).float())


@on_both_backends
def test_a_bf16_cache_rounds_as_torch_does(kernels):
    representable = torch.randn(256).bfloat16().float()
    ties = (representable.view(torch.int32) + 0x8000).view(torch.float32)
    keys = torch.cat([ties, 1e4 * torch.randn(256)]).view(16, 32)
    cache = kernels.new_cache(num_pages=1, num_kv_heads=1, head_dim=32, dtype="bf16")
    no_rotation = torch.tensor([[1.0, 0.0]] * 16)
    kernels.rope_store(keys.repeat(1, 3), metadata_for([range(16)], [[0]]), no_rotation, None, 0.0, cache)
    assert cache.keys.nbytes == 2 * keys.numel()
    assert torch.equal(kernels.page_keys(cache, torch.tensor([0]))[0, 0], keys.bfloat16().float())


def run_gated_delta(kernels, x, rule, steps):
    """Feeds `x` to the gated delta rule, and returns its outputs. Every batch also holds a second, short sequence.

    Each step is (tokens of `x`, rejected drafts after them, how many of the latest tokens stay uncommitted).
    """
    state = DeltaState(torch.full((2, 4, 6, 19), math.nan), torch.full((2, 14, x.shape[1]), math.nan))
    outputs = []
    start = 0
    num_committed = 0
    for num_tokens, num_rejected, num_uncommitted in steps:
        end = start + num_tokens
        commit_until = max(end - num_uncommitted, num_committed)
        rows = torch.cat([x[start:end], torch.randn(num_rejected + 2, x.shape[1])])
        metadata = metadata_for([range(start, end + num_rejected), range(2)], [[0], [0]])
        state_updates = torch.tensor([(1, num_committed, commit_until), (0, 0, 2)])
        outputs.append(kernels.gated_delta(rows, metadata, state_updates, rule, state)[:num_tokens])
        start = end
        num_committed = commit_until
    return torch.cat(outputs)


@on_both_backends
def test_the_delta_rule_does_not_depend_on_chunking_or_on_rejected_drafts(kernels):
    conv_dim = 2 * 2 * 6 + 4 * 19  # 2 key heads of size 6, and 4 value heads of size 19
    x = torch.randn(60, conv_dim + 2 * 4)
    rule = DeltaRule(
        num_key_heads=2, conv_weight=torch.randn(4, conv_dim), decay_rates=torch.rand(4) / 4, dt_bias=torch.randn(4)
    )
    in_one_step = run_gated_delta(kernels, x, rule, [(60, 0, 0)])
    assert_close(in_one_step, run_gated_delta(REFERENCE, x, rule, [(60, 0, 0)]))
    for steps in ([(1, 0, 0)] * 60, [(3, 5, 2)] * 20, [(1, 2, 1), (28, 4, 7), (1, 0, 0)] * 2):
        assert torch.equal(run_gated_delta(kernels, x, rule, steps), in_one_step)
