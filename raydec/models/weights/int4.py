"""Quantises a float matrix to INT4 while it loads."""

import math

import torch
from torch import Tensor

from raydec.models.weights.tensor_slice import ON_LOAD_GROUP
from raydec_kernels.quantized import INT4, Quantized, join

_BLOCK_ELEMENTS = 1 << 17  # stays in a core's cache over the passes below


def _quantize_rows(rows: Tensor, group: int) -> Quantized:
    """A group's largest weight takes the code -8. Least squares then fits the scale to the codes."""
    groups = rows.float().reshape(len(rows), -1, group)
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    step = torch.where(high > -low, high, low) / -8
    codes = (groups / torch.where(step == 0, 1.0, step)).round_().clamp_(-8, 7)
    scales = (groups * codes).sum(-1) / codes.square().sum(-1).clamp_(min=1)
    pairs = codes.view(len(rows), -1, 2)
    packed = torch.add(pairs[..., 0], pairs[..., 1], alpha=16).add_(8 + 16 * 8).to(torch.uint8)
    return Quantized(INT4, packed, scales.bfloat16(), scales.new_ones(len(rows)))


def quantize(matrix: Tensor) -> Tensor | Quantized:
    """One whose rows aren't a multiple of 8 long is left as it is."""
    inputs = matrix.shape[1]
    if inputs % 8:
        return matrix
    group = math.gcd(ON_LOAD_GROUP, inputs)
    return join([_quantize_rows(rows, group) for rows in matrix.split(max(_BLOCK_ELEMENTS // inputs, 1))])
