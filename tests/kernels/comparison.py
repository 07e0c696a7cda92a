"""Helpers for the tests that compare the CPU kernels with the reference implementation."""

import math

import pytest
import torch

from raydec_kernels import WeightMatrix, load_kernels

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


def pack_one(kernels, matrix, up=None, bias=None):
    return kernels.pack([WeightMatrix(matrix, up, bias)])
