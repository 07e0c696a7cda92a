"""Each CPU kernel against its torch twin, on sizes that miss the tiles, and both for batch invariance."""

import math

import pytest
import torch

from raydec.models import capacity
from raydec_kernels import PAGE_SIZE, ExpertRouter, WeightMatrix
from raydec_kernels.interface import GATES
from raydec_kernels.quantized import FP4, FP8, INT4, Quantized
from tests.kernels.comparison import CPU, TWIN, assert_close, both, matrix, strided


def pack(kernels, *piece):
    return kernels.pack([WeightMatrix(*piece)])


def test_the_scheduler_counts_in_the_kernels_pages():
    assert capacity.PAGE_SIZE == PAGE_SIZE


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 1), (3, 33, 7), (13, 64, 130), (101, 47, 4099)])
def test_matmul(rows, outputs, inputs, gated, dtype):
    x, first = strided(rows, inputs), matrix(outputs, inputs, dtype=dtype)
    up = matrix(outputs, inputs, dtype=dtype) if gated else None
    for bias in (None, torch.randn(outputs * (1 + gated))):
        assert_close(*(k.matmul(x, pack(k, first, up, bias)) for k in (CPU, TWIN)))


def test_bfloat16_weights_stay_two_bytes_each():
    assert pack(CPU, matrix(64, 100)).nbytes == 64 * 100 * 2


@both
def test_matmul_rows_ignore_their_neighbours(kernels):
    x, weight = torch.randn(41, 259), pack(kernels, matrix(75, 259), matrix(75, 259))
    whole = kernels.matmul(x, weight)
    for count in range(1, 20):
        assert torch.equal(kernels.matmul(x[5 : 5 + count], weight), whole[5 : 5 + count])


def test_wrong_arguments_are_refused_before_any_address_is_taken():
    weight = pack(CPU, matrix(8, 8))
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
    assert torch.equal(*(k.embed(tokens, pack(k, table), 12.0) for k in (CPU, TWIN)))


@pytest.mark.parametrize(("rows", "size"), [(1, 5), (35, 100)])
@pytest.mark.parametrize("with_delta", [False, True])
def test_add_norm(rows, size, with_delta):
    ours, gain = strided(rows, size), torch.randn(size)
    theirs, delta = ours.clone(), strided(rows, size) if with_delta else None
    assert_close(CPU.add_rms_norm(ours, delta, 0.22, gain, 1e-5), TWIN.add_rms_norm(theirs, delta, 0.22, gain, 1e-5))
    assert_close(ours, theirs)


@pytest.mark.parametrize("function", GATES)
@pytest.mark.parametrize("gates", [1, 3, 21])
def test_gate(function, gates):
    x, logits = strided(5, 21), 15 * strided(5, gates)
    assert_close(CPU.gate(x, logits, function), TWIN.gate(x, logits, function))


def test_each_piece_has_rows_of_its_own():
    x, pieces = strided(3, 29, 4099), [WeightMatrix(each, None, torch.randn(33)) for each in matrix(3, 33, 4099)]
    assert_close(*(k.matmul(x, k.pack(pieces, 3)) for k in (CPU, TWIN)))


def quantized(kind, scale_type, with_zeros, outputs=75, inputs=120, group=24):
    codes = torch.randint(256, (outputs, inputs if kind == FP8 else inputs // 2), dtype=torch.uint8)
    codes[(codes & 127 == 127) & (kind == FP8)] = 0  # NaN in E4M3
    grid = (outputs, inputs // group)
    scales = (torch.randint(123, 128, grid) if scale_type == torch.uint8 else torch.randn(grid)).to(scale_type)
    zeros = torch.randint(16, grid, dtype=torch.uint8) if with_zeros else None
    return Quantized(kind, codes, scales, torch.rand(outputs) / (1000 if kind == FP8 else 40), zeros)


@pytest.mark.parametrize(
    "form",
    [
        (INT4, torch.bfloat16, False),
        (INT4, torch.float32, True),
        (FP4, torch.float8_e4m3fn, False),
        (FP4, torch.uint8, False),
        (FP8, torch.float32, False),
    ],
    ids=str,
)
@pytest.mark.parametrize("gated", [False, True])
def test_quantized_matmul_stays_packed_and_ignores_its_neighbours(form, gated):
    x, piece = (
        strided(41, 120),
        WeightMatrix(quantized(*form), quantized(*form) if gated else None, torch.randn(75 << gated)),
    )
    weight = pack(CPU, *piece)
    whole = CPU.matmul(x, weight)
    assert_close(whole, TWIN.matmul(x, pack(TWIN, *piece)))
    assert whole.std() > 0.1
    assert weight.nbytes <= (piece.matrix.nbytes << gated) * 96 / 75
    for count in range(1, 20):
        assert torch.equal(CPU.matmul(x[5 : 5 + count], weight), whole[5 : 5 + count])


def test_pieces_of_different_forms_are_refused():
    with pytest.raises(ValueError, match="differ in shape or in format"):
        pack(CPU, quantized(INT4, torch.bfloat16, False), matrix(75, 120))


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(("groups", "top_groups", "softcap"), [(1, 1, 0.0), (4, 2, 0.0), (1, 1, 1.5)])
def test_sigmoid_routing(normalize, groups, top_groups, softcap):
    x, weights, corrections = torch.randn(50, 45), matrix(20, 45), torch.randn(20) / 4
    (ours, shares), (theirs, their_shares) = (
        k.route(x, ExpertRouter(pack(k, weights), 3, normalize, corrections, groups, top_groups, 2.5, softcap))
        for k in (CPU, TWIN)
    )
    assert torch.equal(ours, theirs)
    assert_close(shares, their_shares)


def run_experts(kernels, x, router, gate, up, down, normalize=True, held=range(7), clamp=None):
    touched = torch.zeros(1, dtype=torch.int64)
    chosen, shares = kernels.route(x, ExpertRouter(pack(kernels, router), 3, normalize))
    gate_up = kernels.pack([WeightMatrix(gate[e], up[e], gate[e, :2, :21].flatten()) for e in held], len(held), clamp)
    down = kernels.pack([WeightMatrix(down[e], None, down[e, :, 0]) for e in held], len(held))
    return kernels.experts(x, chosen, shares, gate_up, down, held, touched), chosen, int(touched)


@both
def test_ranks_with_whole_experts_add_up(kernels):
    x, weights, clamp = torch.randn(2, 45), expert_weights(), (1.7, 0.8)
    parts = [run_experts(kernels, x, *weights, held=range(e, e + 1), clamp=clamp) for e in range(7)]
    whole, _, touched = run_experts(TWIN, x, *weights, clamp=clamp)
    assert_close(sum(out for out, *_ in parts), whole)
    assert {count for *_, count in parts} == {touched}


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
        (tokens, leads), (their_tokens, their_leads) = CPU.sample(ours, keys), TWIN.sample(ours, keys)
        assert torch.equal(tokens, their_tokens)
        assert_close(leads, their_leads)


@both
def test_filters_keep_the_tokens_that_they_should(kernels):
    logits = torch.tensor([[0.1, 0.4, 0.2, 0.3]]).log().expand(4, 4)
    filters = torch.tensor([(0, 0, 1, 0), (1, 2, 1, 0), (1, 0, 0.75, 0), (1, 0, 1, 0.6)])
    expected = [[0, 1, 0, 0], [0, 4 / 7, 0, 3 / 7], [0, 4 / 9, 2 / 9, 3 / 9], [0, 4 / 7, 0, 3 / 7]]
    assert_close(kernels.probabilities(logits, filters), torch.tensor(expected))
