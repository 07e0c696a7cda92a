"""Each CPU kernel against its torch twin, on sizes that miss the tiles, and both for batch invariance."""

import itertools
import math

import pytest
import torch

from raydec_kernels import PAGE_SIZE, Ragged, load_kernels

CPU, TWIN = load_kernels("cpu", 3), load_kernels("reference", 1)
both = pytest.mark.parametrize("kernels", [CPU, TWIN], ids=["cpu", "reference"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-5, atol=2e-5)


def strided(*shape):
    """Random values in a view whose gaps hold NaN."""
    view = torch.full((*shape, 2), math.nan)[..., 0]
    return view.copy_(torch.randn(shape))


def matrix(*shape, dtype=torch.bfloat16):
    return (torch.randn(shape) / shape[-1] ** 0.5).to(dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 1), (3, 33, 7), (13, 64, 130), (101, 47, 4099)])
def test_matmul(rows, outputs, inputs, gated, dtype):
    x, first = strided(rows, inputs), matrix(outputs, inputs, dtype=dtype)
    up = matrix(outputs, inputs, dtype=dtype) if gated else None
    for bias in (None, torch.randn(outputs * (1 + gated))):
        assert_close(*(k.matmul(x, k.pack(first, up, bias)) for k in (CPU, TWIN)))


def test_bfloat16_weights_stay_two_bytes_each():
    assert CPU.pack(matrix(64, 100)).data.nbytes == 64 * 100 * 2


@both
def test_matmul_rows_ignore_their_neighbours(kernels):
    x, weight = torch.randn(41, 259), kernels.pack(matrix(75, 259), matrix(75, 259))
    whole = kernels.matmul(x, weight)
    for count in range(1, 20):
        assert torch.equal(kernels.matmul(x[5 : 5 + count], weight), whole[5 : 5 + count])


def test_wrong_arguments_are_refused_before_any_address_is_taken():
    weight = CPU.pack(matrix(8, 8))
    with pytest.raises(TypeError, match="float32"):
        CPU.matmul(torch.ones(1, 8, dtype=torch.bfloat16), weight)
    with pytest.raises(ValueError, match="rows of 8"):
        CPU.matmul(torch.ones(1, 9), weight)
    with pytest.raises(IndexError):
        CPU.embed(torch.tensor([8]), weight, 1.0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_embed(dtype):
    table, tokens = matrix(77, 19, dtype=dtype), torch.randperm(77)
    table[3] *= 1e-5  # subnormal in float16
    assert torch.equal(*(k.embed(tokens, k.pack(table), 12.0) for k in (CPU, TWIN)))


@pytest.mark.parametrize(("rows", "size"), [(1, 5), (35, 100)])
@pytest.mark.parametrize("with_delta", [False, True])
def test_add_norm(rows, size, with_delta):
    ours, gain = strided(rows, size), torch.randn(size)
    theirs, delta = ours.clone(), strided(rows, size) if with_delta else None
    assert_close(CPU.add_norm(ours, delta, 0.22, gain, 1e-5), TWIN.add_norm(theirs, delta, 0.22, gain, 1e-5))
    assert_close(ours, theirs)


def run_experts(kernels, x, router, gate, up, down, normalize=True):
    touched = torch.zeros(1, dtype=torch.int64)
    chosen, shares = kernels.route(x, kernels.pack(router), 3, normalize)
    out = kernels.experts(x, chosen, shares, kernels.pack(gate, up), kernels.pack(down), touched)
    return out, chosen, int(touched)


def expert_weights():
    return matrix(7, 45), matrix(7, 21, 45), matrix(7, 21, 45), matrix(7, 45, 21)


@pytest.mark.parametrize("rows", [1, 2, 50])
@pytest.mark.parametrize("normalize", [False, True])
def test_experts(rows, normalize):
    x, weights = strided(rows, 45).abs_().round_(), expert_weights()
    weights[0].mul_(64).round_().div_(64)  # sums are then exact in any order
    weights[0][4] = -1  # expert 4 gets no tokens
    weights[0][6] = weights[0][1]  # experts 1 and 6 always tie
    (ours, chosen, touched), (theirs, their_choice, their_count) = (
        run_experts(k, x, *weights, normalize) for k in (CPU, TWIN)
    )
    assert torch.equal(chosen, their_choice)
    assert touched == their_count == len(chosen.unique()) <= 6
    assert_close(ours, theirs)


@both
def test_expert_rows_ignore_their_neighbours(kernels):
    x, weights = torch.randn(40, 45), expert_weights()
    whole = run_experts(kernels, x, *weights)[0]
    for count in (1, 2, 9):
        assert torch.equal(run_experts(kernels, x[7 : 7 + count], *weights)[0], whole[7 : 7 + count])


def run_attention(kernels, qkv, steps, kv_heads, size, gains):
    """Feeds each sequence of `qkv` in the given steps, over scattered pages whose unused slots hold NaN."""
    table = torch.randperm(len(qkv) * 16, generator=torch.Generator().manual_seed(1)).view(len(qkv), 16)
    cache = kernels.new_cache(table.numel(), kv_heads, size)
    cache.keys.fill_(math.nan)
    cache.values.fill_(math.nan)
    angles = torch.arange(256)[:, None] * 0.7 ** torch.arange(size // 2)
    rotations = torch.cat([angles.cos(), angles.sin()], dim=1)
    done, results = [0] * len(qkv), [[] for _ in qkv]
    for counts in steps:
        spans = [(s, torch.arange(done[s], done[s] + count)) for s, count in enumerate(counts) if count]
        batch = Ragged(
            torch.cat([at for _, at in spans]),
            torch.cat([table[s, at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for s, at in spans]),
            torch.tensor([0, *itertools.accumulate(len(at) for _, at in spans)]),
            table[[s for s, _ in spans]],
        )
        queries = kernels.rope_store(torch.cat([qkv[s][at] for s, at in spans]), batch, rotations, gains, 1e-6, cache)
        out = kernels.attend(queries, batch, cache, size**-0.5)
        for (s, at), rows in zip(spans, out.split([len(at) for _, at in spans]), strict=True):
            results[s].append(rows)
            done[s] += len(at)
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


FILTERS = [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 5, 1, 0), (1.3, 0, 0.8, 0), (1, 0, 1, 0.1), (2, 40, 0.9, 0.05),
           (1, 1, 1, 0), (1, 0, 1e-9, 0), (1, 0, 0, 0), (1, 0, 1, 1), (1e-5, 0, 1, 0), (1, 10**6, 1, 0)]  # fmt: skip


@pytest.mark.parametrize("vocab", [7, 1003, 49155])
def test_probabilities_and_draws(vocab):
    logits, filters = 3 * strided(len(FILTERS), vocab), torch.tensor(FILTERS)
    logits[:, 2] = -math.inf
    ours, theirs = CPU.probabilities(logits, filters), TWIN.probabilities(logits, filters)
    assert_close(ours, theirs)
    assert torch.equal(ours > 1e-30, theirs > 1e-30)
    for _ in range(5):
        keys = torch.randint(-(2**63), 2**63 - 1, (len(FILTERS),))
        (tokens, leads), (their_tokens, their_leads) = CPU.draw(ours, keys), TWIN.draw(ours, keys)
        assert torch.equal(tokens, their_tokens)
        assert_close(leads, their_leads)


@both
def test_filters_keep_the_tokens_that_they_should(kernels):
    logits = torch.tensor([[0.1, 0.4, 0.2, 0.3]]).log().expand(4, 4)
    filters = torch.tensor([(0, 0, 1, 0), (1, 2, 1, 0), (1, 0, 0.75, 0), (1, 0, 1, 0.6)])
    expected = [[0, 1, 0, 0], [0, 4 / 7, 0, 3 / 7], [0, 4 / 9, 2 / 9, 3 / 9], [0, 4 / 7, 0, 3 / 7]]
    assert_close(kernels.probabilities(logits, filters), torch.tensor(expected))
