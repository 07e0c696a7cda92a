"""What the tests of kernels against their torch twins share."""

import math

import pytest
import torch

from raydec_kernels import load_kernels

CPU, TWIN = load_kernels("cpu", 3), load_kernels("reference", 1)
both = pytest.mark.parametrize("kernels", [CPU, TWIN], ids=["cpu", "reference"])


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-5, atol=2e-5)


def strided(*shape):
    """Random values in a view whose gaps hold NaN."""
    view = torch.full((*shape, 2), math.nan)[..., 0]
    return view.copy_(torch.randn(shape))


def matrix(*shape, dtype=torch.bfloat16):
    return (torch.randn(shape) / shape[-1] ** 0.5).to(dtype)
