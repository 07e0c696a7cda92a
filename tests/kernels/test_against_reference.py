"""Compares the CPU kernels with the reference implementation, and checks both for batch invariance.

The sizes are chosen not to fill whole tiles or vectors.
"""

import math
from typing import NamedTuple

import pytest
import torch

from raydec.models import cache_config
from raydec_kernels import PAGE_SIZE, ExpertRouter, WeightMatrix
from raydec_kernels.check_cases import random_matrix
from raydec_kernels.checks import KernelMismatch, check
from raydec_kernels.interface import GATE_FUNCTIONS
from raydec_kernels.quantized import FP4, FP8, INT4, INT8
from tests.kernels.comparison import (
    CPU,
    REFERENCE,
    assert_close,
    on_both_backends,
    pack_one,
    random_quantized,
    random_weights,
    strided_randn,
)

FLOAT_DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def test_the_scheduler_and_the_kernels_agree_on_the_page_size():
    assert cache_config.PAGE_SIZE == PAGE_SIZE


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [(lambda x, y: y * 1.1, "are off by"), (lambda x, y: y + 1e-6 * len(x) / 19, "round differently")],
    ids=["inaccurate", "batch-dependent"],
)
def test_the_built_in_check_catches_a_faulty_kernel(monkeypatch, corrupt, message):
    correct_matmul = CPU.matmul
    monkeypatch.setattr(CPU, "matmul", lambda x, weight: corrupt(x, correct_matmul(x, weight)))
    with pytest.raises(KernelMismatch, match=f"{message} .* in: matmul"):
        check(CPU, "matmul")


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("swiglu", [False, True])
@pytest.mark.parametrize(
    ("num_rows", "out_features", "in_features"), [(1, 1, 1), (3, 33, 7), (13, 64, 130), (101, 47, 4099)]
)
def test_matmul(num_rows, out_features, in_features, swiglu, dtype):
    x = strided_randn(num_rows, in_features)
    matrix = random_weights(out_features, in_features, dtype=dtype)
    up = random_weights(out_features, in_features, dtype=dtype) if swiglu else None
    for bias in (None, torch.randn(2 * out_features if swiglu else out_features)):
        assert_close(*(k.matmul(x, pack_one(k, matrix, up, bias)) for k in (CPU, REFERENCE)))


def test_bfloat16_weights_stay_two_bytes_each():
    assert pack_one(CPU, random_weights(64, 100)).nbytes == 64 * 100 * 2


@on_both_backends
def test_matmul_is_batch_invariant(kernels):
    x = torch.randn(41, 259)
    weight = pack_one(kernels, random_weights(75, 259), up=random_weights(75, 259))
    full_batch = kernels.matmul(x, weight)
    for num_rows in range(1, 20):
        assert torch.equal(kernels.matmul(x[5 : 5 + num_rows], weight), full_batch[5 : 5 + num_rows])


def test_wrong_dtypes_shapes_and_token_ids_raise_instead_of_reading_out_of_bounds():
    weight = pack_one(CPU, random_weights(8, 8))
    with pytest.raises(TypeError, match="float32"):
        CPU.matmul(torch.ones(1, 8, dtype=torch.bfloat16), weight)
    with pytest.raises(ValueError, match="rows of 8"):
        CPU.matmul(torch.ones(1, 9), weight)
    with pytest.raises(IndexError):
        CPU.embed(torch.tensor([8]), weight, 1.0)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_embed(dtype):
    table = random_weights(77, 19, dtype=dtype)
    table[3] *= 1e-5  # subnormal in float16
    tokens = torch.randperm(77)
    assert torch.equal(*(k.embed(tokens, pack_one(k, table), 12.0) for k in (CPU, REFERENCE)))


@pytest.mark.parametrize(("num_rows", "hidden_size"), [(1, 5), (35, 100)])
@pytest.mark.parametrize("with_delta", [False, True])
def test_add_rms_norm(num_rows, hidden_size, with_delta):
    residual = strided_randn(num_rows, hidden_size)
    expected_residual = residual.clone()
    norm_weight = torch.randn(hidden_size)
    delta = strided_randn(num_rows, hidden_size) if with_delta else None
    normed = CPU.add_rms_norm(residual, delta, 0.22, norm_weight, 1e-5)
    assert_close(normed, REFERENCE.add_rms_norm(expected_residual, delta, 0.22, norm_weight, 1e-5))
    assert_close(residual, expected_residual)


@pytest.mark.parametrize("function", GATE_FUNCTIONS)
@pytest.mark.parametrize("num_gates", [1, 3, 21])
def test_gate(function, num_gates):
    x = strided_randn(5, 21)
    logits = 15 * strided_randn(5, num_gates)
    assert_close(CPU.gate(x, logits, function), REFERENCE.gate(x, logits, function))


def test_batched_matmul():
    x = strided_randn(3, 29, 4099)
    matrices = [WeightMatrix(matrix, bias=torch.randn(33)) for matrix in random_weights(3, 33, 4099)]
    assert_close(*(k.matmul(x, k.pack(matrices, 3)) for k in (CPU, REFERENCE)))


@pytest.mark.parametrize(
    "quantization",
    [
        (INT4, torch.bfloat16, False),
        (INT4, torch.float32, True),
        (FP4, torch.float8_e4m3fn, False),
        (FP4, torch.uint8, False),
        (FP8, torch.float32, False),
        (INT8, torch.bfloat16, False),
    ],
    ids=["int4", "int4 with zero points", "nvfp4", "mxfp4", "fp8", "int8"],
)
@pytest.mark.parametrize("swiglu", [False, True])
def test_quantized_matmul_stays_quantized_and_is_batch_invariant(quantization, swiglu):
    num_projections = 2 if swiglu else 1
    x = strided_randn(41, 120)
    matrix = random_quantized(*quantization)
    up = random_quantized(*quantization) if swiglu else None
    bias = torch.randn(75 * num_projections)
    weight = pack_one(CPU, matrix, up, bias)
    full_batch = CPU.matmul(x, weight)
    assert_close(full_batch, REFERENCE.matmul(x, pack_one(REFERENCE, matrix, up, bias)))
    assert full_batch.std() > 0.1
    assert weight.nbytes <= matrix.nbytes * num_projections * 96 / 75  # 75 outputs are padded to at most 96
    for num_rows in range(1, 20):
        assert torch.equal(CPU.matmul(x[5 : 5 + num_rows], weight), full_batch[5 : 5 + num_rows])


@pytest.mark.parametrize("weight_format", ["int4", "int8", "nvfp4", "fp8"])
def test_a_quantized_matrix_that_is_packed_in_whole_tiles(weight_format):
    matrix, up = (random_matrix(weight_format, 40, 512) for _ in range(2))  # the last 8 outputs fill no tile
    x = torch.randn(3, 512)
    assert_close(CPU.matmul(x, pack_one(CPU, matrix, up)), REFERENCE.matmul(x, pack_one(REFERENCE, matrix, up)))


def test_matrices_of_different_formats_cannot_be_packed_together():
    with pytest.raises(ValueError, match="differ in shape or in format"):
        pack_one(CPU, random_quantized(INT4, torch.bfloat16, False), up=random_weights(75, 120))


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(("num_groups", "topk_groups", "softcap"), [(1, 1, 0.0), (4, 2, 0.0), (1, 1, 1.5)])
def test_sigmoid_routing(normalize, num_groups, topk_groups, softcap):
    x = torch.randn(50, 45)
    router_matrix = random_weights(20, 45)
    correction_bias = torch.randn(20) / 4

    def route(kernels):
        router = ExpertRouter(
            pack_one(kernels, router_matrix),
            top_k=3,
            normalize=normalize,
            correction_bias=correction_bias,
            num_groups=num_groups,
            topk_groups=topk_groups,
            scale=2.5,
            softcap=softcap,
        )
        return kernels.route(x, router)

    topk_ids, topk_weights = route(CPU)
    expected_ids, expected_weights = route(REFERENCE)
    assert torch.equal(topk_ids, expected_ids)
    assert_close(topk_weights, expected_weights)


class MoeTestWeights(NamedTuple):
    router: torch.Tensor
    gate: torch.Tensor
    up: torch.Tensor
    down: torch.Tensor


class MoeTestResult(NamedTuple):
    output: torch.Tensor
    topk_ids: torch.Tensor
    num_active: int


def random_moe_weights():
    """Returns 7 experts, with a hidden size of 45 and an intermediate size of 21."""
    return MoeTestWeights(
        router=random_weights(7, 45),
        gate=random_weights(7, 21, 45),
        up=random_weights(7, 21, 45),
        down=random_weights(7, 45, 21),
    )


def run_moe(kernels, x, weights, normalize=True, local_experts=range(7), clamp=None):
    """Routes `x` to 3 experts and runs the local ones. Their biases are arbitrary slices of their weights."""
    router, gate, up, down = weights
    num_active = torch.zeros(1, dtype=torch.int64)
    topk_ids, topk_weights = kernels.route(x, ExpertRouter(pack_one(kernels, router), top_k=3, normalize=normalize))
    gate_ups = [WeightMatrix(gate[e], up[e], bias=gate[e, :2, :21].flatten()) for e in local_experts]
    downs = [WeightMatrix(down[e], bias=down[e, :, 0]) for e in local_experts]
    packed = kernels.pack(gate_ups, len(local_experts), clamp), kernels.pack(downs, len(local_experts))
    output = kernels.experts(x, topk_ids, topk_weights, *packed, local_experts, num_active)
    return MoeTestResult(output, topk_ids, int(num_active))


@on_both_backends
def test_expert_parallel_outputs_add_up_to_the_whole_layer(kernels):
    x = torch.randn(2, 45)
    weights = random_moe_weights()
    clamp = (1.7, 0.8)
    ranks = [run_moe(kernels, x, weights, local_experts=range(e, e + 1), clamp=clamp) for e in range(7)]
    whole = run_moe(REFERENCE, x, weights, clamp=clamp)
    assert_close(sum(rank.output for rank in ranks), whole.output)
    assert {rank.num_active for rank in ranks} == {whole.num_active}


@pytest.mark.parametrize("num_rows", [1, 2, 50])
@pytest.mark.parametrize("normalize", [False, True])
def test_experts(num_rows, normalize):
    x = strided_randn(num_rows, 45).abs_().round_()
    weights = random_moe_weights()
    weights.router.mul_(64).round_().div_(64)  # so that the logits are exact in any order of summation
    weights.router[4] = -1  # expert 4 gets no tokens
    weights.router[6] = weights.router[1]  # experts 1 and 6 always tie
    actual = run_moe(CPU, x, weights, normalize)
    expected = run_moe(REFERENCE, x, weights, normalize)
    assert torch.equal(actual.topk_ids, expected.topk_ids)
    assert actual.num_active == expected.num_active == len(actual.topk_ids.unique()) <= 6
    assert_close(actual.output, expected.output)


@on_both_backends
def test_experts_are_batch_invariant(kernels):
    x = torch.randn(40, 45)
    weights = random_moe_weights()
    full_batch = run_moe(kernels, x, weights).output
    for num_rows in (1, 2, 9):
        assert torch.equal(run_moe(kernels, x[7 : 7 + num_rows], weights).output, full_batch[7 : 7 + num_rows])


FILTERS = [  # temperature, top-k, top-p, min-p
    (0, 0, 1, 0),
    (1, 0, 1, 0),
    (0.7, 5, 1, 0),
    (1.3, 0, 0.8, 0),
    (1, 0, 1, 0.1),
    (2, 40, 0.9, 0.05),
    # The extremes of each.
    (1, 1, 1, 0),
    (1, 0, 1e-9, 0),
    (1, 0, 0, 0),
    (1, 0, 1, 1),
    (1e-5, 0, 1, 0),
    (1, 10**6, 1, 0),
]


@pytest.mark.parametrize("vocab_size", [7, 1003, 49155])
def test_probabilities_and_sampling(vocab_size):
    logits = 3 * strided_randn(len(FILTERS), vocab_size)
    logits[:, 2] = -math.inf
    filters = torch.tensor(FILTERS)
    probabilities = CPU.probabilities(logits, filters)
    expected = REFERENCE.probabilities(logits, filters)
    assert_close(probabilities, expected)
    assert torch.equal(probabilities > 1e-30, expected > 1e-30)  # exactly the same tokens pass the filters
    for _ in range(5):
        noise_keys = torch.randint(-(2**63), 2**63 - 1, (len(FILTERS),))
        tokens, margins = CPU.sample(probabilities, noise_keys)
        expected_tokens, expected_margins = REFERENCE.sample(probabilities, noise_keys)
        assert torch.equal(tokens, expected_tokens)
        assert_close(margins, expected_margins)


@on_both_backends
def test_filters_match_an_example_worked_by_hand(kernels):
    logits = torch.tensor([[0.1, 0.4, 0.2, 0.3]]).log().expand(4, 4)
    filters = torch.tensor([(0, 0, 1, 0), (1, 2, 1, 0), (1, 0, 0.75, 0), (1, 0, 1, 0.6)])
    expected = [[0, 1, 0, 0], [0, 4 / 7, 0, 3 / 7], [0, 4 / 9, 2 / 9, 3 / 9], [0, 4 / 7, 0, 3 / 7]]
    assert_close(kernels.probabilities(logits, filters), torch.tensor(expected))
