"""Helpers for the tests that compare the CPU kernels with the reference implementation."""

import math

import pytest
import torch

from raydec_kernels import WeightMatrix, load_kernels
from raydec_kernels.quantized import FP8, INT8, QuantizedMatrix

CPU = load_kernels("cpu", threads=3)
REFERENCE = load_kernels("reference", threads=1)
on_both_backends = pytest.mark.parametrize("kernels", [CPU, REFERENCE], ids=["CpuKernels", "ReferenceKernels"])


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-5, atol=2e-5)


def strided_randn(*shape):
    """Returns random values in a non-contiguous view. The gaps hold NaN, so ignoring the strides fails a test."""
    view = torch.full((*shape, 2), math.nan)[..., 0]
    return view.copy_(torch.randn(shape))


def random_weights(*shape, dtype=torch.bfloat16):
    return (torch.randn(shape) / shape[-1] ** 0.5).to(dtype)


def random_quantized(kind, scale_dtype, with_zero_points, out_features=75, in_features=120, group_size=24):
    has_8_bits = kind in (FP8, INT8)
    codes = torch.randint(256, (out_features, in_features if has_8_bits else in_features // 2), dtype=torch.uint8)
    if kind == FP8:
        codes[codes & 127 == 127] = 0  # these codes are NaN in E4M3
    scales_shape = (out_features, in_features // group_size)
    scales = torch.randint(123, 128, scales_shape) if scale_dtype == torch.uint8 else torch.randn(scales_shape)
    zero_points = torch.randint(16, scales_shape, dtype=torch.uint8) if with_zero_points else None
    row_scales = torch.rand(out_features) / (1000 if has_8_bits else 40)
    return QuantizedMatrix(kind, codes, scales.to(scale_dtype), row_scales, zero_points)


def pack_one(kernels, matrix, up=None, bias=None):
    return kernels.pack([WeightMatrix(matrix, up, bias)])
