"""Checks the CPU kernels that round their activations to integers or to bfloat16, and the quantiser of weights."""

import math

import pytest
import torch

from raydec_kernels import load_kernels
from raydec_kernels.checks import check
from raydec_kernels.quantized import FP4, INT4, INT8, QuantizedMatrix, dequantize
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

ROUNDING_CPU = load_kernels("cpu", 3, "bf16")  # this setting rounds for every weight format that has a rounding
ROUNDING_REFERENCE = load_kernels("reference", 1, "bf16")
FORMATS = {  # kind, the scales' dtype, whether it has zero points, group size
    "int4": (INT4, torch.bfloat16, False, 32),
    "int4 with zero points": (INT4, torch.float32, True, 96),
    "int8": (INT8, torch.bfloat16, False, 32),
    "nvfp4": (FP4, torch.float8_e4m3fn, False, 16),
    "mxfp4": (FP4, torch.uint8, False, 32),
}


def random_matrix(name, in_features=192):
    if name == "bf16":
        return random_weights(75, in_features)
    *quantization, group_size = FORMATS[name]
    return random_quantized(*quantization, in_features=in_features, group_size=group_size)


@pytest.mark.parametrize("name", [*FORMATS, "bf16"])
@pytest.mark.parametrize("swiglu", [False, True])
def test_a_matmul_matches_the_reference_and_is_batch_invariant(name, swiglu):
    x = strided_randn(101, 192)  # more inputs than one task rounds
    x[7, 32:64] = 0
    parts = (random_matrix(name), random_matrix(name) if swiglu else None, torch.randn(150 if swiglu else 75))
    weight = pack_one(ROUNDING_CPU, *parts)
    full_batch = ROUNDING_CPU.matmul(x, weight)
    assert_close(full_batch, ROUNDING_REFERENCE.matmul(x, pack_one(ROUNDING_REFERENCE, *parts)))
    unrounded = CPU.matmul(x, pack_one(CPU, *parts))
    assert 1e-4 < (full_batch - unrounded).norm() / unrounded.norm() < 0.02
    for num_rows in range(1, 20):
        assert torch.equal(ROUNDING_CPU.matmul(x[5 : 5 + num_rows], weight), full_batch[5 : 5 + num_rows])


@pytest.mark.parametrize("case", ["experts", "int4 experts, by sigmoid", "int8", "nvfp4", "norm"])
def test_the_built_in_checks_pass(case):
    check(ROUNDING_CPU, case)


@pytest.mark.parametrize(
    ("kind", "code_byte", "zero_point", "value"),
    [
        (INT4, 0x00, None, -8),
        (INT4, 0xFF, None, 7),
        (INT4, 0xFF, 0, 15),
        (INT4, 0x00, 15, -15),
        (INT8, 0x00, None, -128),
        (INT8, 0xFF, None, 127),
        (FP4, 0x77, None, 6),
        (FP4, 0xFF, None, -6),
    ],
)
def test_the_largest_products_do_not_overflow(kind, code_byte, zero_point, value):
    codes = torch.full((3, 128 if kind == INT8 else 64), code_byte, dtype=torch.uint8)
    zero_points = None if zero_point is None else torch.full((3, 1), zero_point, dtype=torch.uint8)
    weight = pack_one(ROUNDING_CPU, QuantizedMatrix(kind, codes, torch.ones(3, 1), torch.ones(3), zero_points))
    signs = torch.tensor([[1.0], [-1.0]])
    assert_close(ROUNDING_CPU.matmul(signs.expand(2, 128), weight), (128.0 * value * signs).expand(2, 3))


@pytest.mark.parametrize("name", ["int4", "int8", "bf16"])
@pytest.mark.parametrize("bad_value", [math.nan, math.inf])
def test_rounding_does_not_hide_a_value_that_is_not_finite(name, bad_value):
    x = torch.randn(2, 192)
    x[1, 77] = bad_value
    out = ROUNDING_CPU.matmul(x, pack_one(ROUNDING_CPU, random_matrix(name)))
    assert out[0].isfinite().all() and not out[1].isfinite().any()


def test_groups_and_widths_that_the_instructions_cannot_take_stay_in_float32():
    for matrix in (random_quantized(INT4, torch.bfloat16, False, group_size=24), random_weights(75, 121)):
        x = torch.randn(3, matrix.shape[1])
        assert torch.equal(*(k.matmul(x, pack_one(k, matrix)) for k in (ROUNDING_CPU, CPU)))


def test_an_embedding_is_exact_when_it_is_packed_in_pairs():
    table = random_weights(77, 18)
    tokens = torch.randperm(77)
    assert torch.equal(ROUNDING_CPU.embed(tokens, pack_one(ROUNDING_CPU, table), 1.0), table[tokens].float())


def rms_error(quantized, matrix):
    return float((dequantize(quantized) - matrix).square().mean().sqrt())


@on_both_backends
@pytest.mark.parametrize(("kind", "max_bytes", "max_error"), [(INT4, 0.57, 0.082), (INT8, 1.07, 0.0055)])
def test_quantized_weights_are_as_accurate_as_their_bits_allow(kernels, kind, max_bytes, max_error):
    """Without the search for a scale, INT4's error on these weights is 0.085."""
    matrix = torch.randn(300, 1024).bfloat16()
    matrix[0] = 0  # both kinds can represent these two rows exactly
    matrix[1] = torch.arange(-8, 8).repeat(64) / 4
    quantized = kernels.quantize(matrix, kind, 32)
    assert quantized.nbytes < max_bytes * matrix.numel()
    assert torch.equal(dequantize(quantized)[:2], matrix[:2].float())
    assert rms_error(quantized, matrix) < max_error


@pytest.mark.parametrize("kind", [INT4, INT8])
@pytest.mark.parametrize("group_size", [8, 16, 32])
def test_the_quantizer_matches_the_reference_but_for_near_ties(kind, group_size):
    matrix = strided_randn(70, 96) * torch.logspace(-8, 8, 70)[:, None]
    ours, reference = (dequantize(k.quantize(matrix, kind, group_size)) for k in (CPU, REFERENCE))
    assert (ours != reference).float().mean() < 0.01
